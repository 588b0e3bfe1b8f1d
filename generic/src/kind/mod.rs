//! The typed face of a kind: its scope picks a family of traits, and one [`Controller`] implements them all.

mod controller;

use std::sync::Arc;

pub use controller::Controller;
pub(crate) use controller::Handlers;
use kube::{
    Resource,
    core::{ClusterResourceScope, DynamicResourceScope, NamespaceResourceScope},
};
use remuda_rest::Scope;

use crate::{
    CacheInterface, ClientInterface, ControllerInterface, Informer, NonNamespacedCacheInterface,
    NonNamespacedClientInterface, NonNamespacedControllerInterface, Object, cache::Cache,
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

/// The cache of `K`.
#[doc(alias = "Lister", alias = "GenericLister")]
pub type CacheOf<K> = Arc<<<K as Resource>::Scope as Family>::Cache<K>>;

/// The traits that go with a scope. Dynamic objects use the namespaced ones, with an empty namespace where a name is
/// cluster-scoped.
#[doc(hidden)]
pub trait Family {
    /// The controller trait.
    type Controller<K: Object>: ?Sized + Send + Sync + 'static;
    /// The client trait.
    type Client<K: Object>: ?Sized + Send + Sync + 'static;
    /// The cache trait.
    type Cache<K: Object>: ?Sized + Send + Sync + 'static;

    #[doc(hidden)]
    fn controller<K: Object>(controller: Controller<K>) -> Arc<Self::Controller<K>>;
    #[doc(hidden)]
    fn cache<K: Object>(cache: Cache<K>) -> Arc<Self::Cache<K>>;
}

macro_rules! family {
    ($scope:ty $(, $prefix:ident)?) => { pastey::paste! {
        impl Family for $scope {
            type Controller<K: Object> = dyn [<$($prefix)? ControllerInterface>]<K>;
            type Client<K: Object> = dyn [<$($prefix)? ClientInterface>]<K>;
            type Cache<K: Object> = dyn [<$($prefix)? CacheInterface>]<K>;

            fn controller<K: Object>(controller: Controller<K>) -> Arc<Self::Controller<K>> {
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

impl<K: Object> Informer<K> {
    /// Reads the cache.
    pub fn lister(&self) -> CacheOf<K>
    where
        K::Scope: Family,
    {
        K::Scope::cache(Cache::new(self.shared.clone()))
    }
}
