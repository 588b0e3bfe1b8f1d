//! [`Kind`], and the mapping from a kind's scope to the namespaced or the cluster-scoped traits.

use std::sync::Arc;

use kube::{
    Resource,
    core::{ClusterResourceScope, DynamicResourceScope, NamespaceResourceScope},
};
use remuda_rest::Scope;

use crate::{
    CacheInterface, ClientInterface, ControllerInterface, ControllerMeta, CreateClient,
    NonNamespacedCacheInterface, NonNamespacedClientInterface, NonNamespacedControllerInterface, Object,
    StatusClient, UpdateClient, api::Cache,
};

/// An [`Object`] whose kind and scope are known at compile time.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Kubernetes kind",
    note = "use a type from `k8s-openapi`, or the one that `#[derive(CustomResource)]` generates (not its spec)"
)]
pub trait Kind: Object + Resource<DynamicType = (), Scope: Family + Scope> {}

#[diagnostic::do_not_recommend]
impl<K: Object + Resource<DynamicType = (), Scope: Family + Scope>> Kind for K {}

/// The controller of `K`: a [`ControllerInterface`], or for a cluster-scoped kind a [`NonNamespacedControllerInterface`].
pub type ControllerOf<K> = Arc<<<K as Resource>::Scope as Family>::Controller<K>>;

/// The client of `K`. A [`ControllerOf`] coerces to it.
pub type ClientOf<K> = Arc<<<K as Resource>::Scope as Family>::Client<K>>;

/// The client of a kind that can only be created, such as a review.
pub type CreateClientOf<K> = Arc<dyn CreateClient<K>>;

/// The cache of `K`.
#[doc(alias = "Lister", alias = "GenericLister")]
pub type CacheOf<K> = Arc<<<K as Resource>::Scope as Family>::Cache<K>>;

/// The traits that go with a scope. Dynamic objects use the namespaced ones, with an empty namespace where a name is
/// cluster-scoped.
#[doc(hidden)]
pub trait Family {
    /// The controller trait.
    type Controller<K: Object>: ControllerMeta<K>
        + UpdateClient<K>
        + StatusClient<K>
        + ?Sized
        + Send
        + Sync
        + 'static;
    /// The client trait.
    type Client<K: Object>: ?Sized + Send + Sync + 'static;
    /// The cache trait.
    type Cache<K: Object>: ?Sized + Send + Sync + 'static;
    /// The mock of the controller and the client.
    #[cfg(feature = "mock")]
    type MockController<K: Object>;
    /// The mock of the cache.
    #[cfg(feature = "mock")]
    type MockCache<K: Object>;

    /// Keeps the one of the controller's two traits that fits the scope.
    fn controller<K: Object>(
        controller: impl ControllerInterface<K> + NonNamespacedControllerInterface<K> + 'static,
    ) -> Arc<Self::Controller<K>>;
    /// The same for a cache.
    fn cache<K: Object>(cache: Cache<K>) -> Arc<Self::Cache<K>>;
}

macro_rules! family {
    ($scope:ty $(, $prefix:ident)?) => { pastey::paste! {
        impl Family for $scope {
            type Controller<K: Object> = dyn [<$($prefix)? ControllerInterface>]<K>;
            type Client<K: Object> = dyn [<$($prefix)? ClientInterface>]<K>;
            type Cache<K: Object> = dyn [<$($prefix)? CacheInterface>]<K>;
            #[cfg(feature = "mock")]
            type MockController<K: Object> = super::mock::[<Mock $($prefix)? Controller>]<K>;
            #[cfg(feature = "mock")]
            type MockCache<K: Object> = super::mock::[<Mock $($prefix)? Cache>]<K>;

            fn controller<K: Object>(
                controller: impl ControllerInterface<K> + NonNamespacedControllerInterface<K> + 'static,
            ) -> Arc<Self::Controller<K>> {
                Arc::new(controller)
            }

            fn cache<K: Object>(cache: Cache<K>) -> Arc<Self::Cache<K>> {
                Arc::new(cache)
            }
        }
    }};
}

family!(NamespaceResourceScope);
family!(DynamicResourceScope);
family!(ClusterResourceScope, NonNamespaced);
