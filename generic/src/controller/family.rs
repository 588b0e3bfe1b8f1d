//! Picks the trait family from a kind's scope.

use std::sync::Arc;

use kube::{
    Resource,
    core::{ClusterResourceScope, DynamicResourceScope, NamespaceResourceScope},
};

use super::{Controller, ControllerInterface, NonNamespacedControllerInterface};
use crate::{
    CacheInterface, ClientInterface, NonNamespacedCacheInterface, NonNamespacedClientInterface, Object,
    cache::Cache,
};

/// The controller of `K`: a [`ControllerInterface`], or for a cluster-scoped kind a [`NonNamespacedControllerInterface`].
pub type ControllerOf<K> = Arc<<<K as Resource>::Scope as Family>::Controller<K>>;

/// The client of `K`. A [`ControllerOf`] coerces to it.
pub type ClientOf<K> = Arc<<<K as Resource>::Scope as Family>::Client<K>>;

/// The cache of `K`.
#[doc(alias = "Lister", alias = "GenericLister")]
pub type CacheOf<K> = Arc<<<K as Resource>::Scope as Family>::Cache<K>>;

/// The traits that go with a scope. Dynamic objects use the namespaced ones, with an empty namespace where a name is
/// cluster-scoped.
pub trait Family {
    /// The controller trait.
    type Controller<K: Object>: ?Sized + Send + Sync + 'static;
    /// The client trait.
    type Client<K: Object>: ?Sized + Send + Sync + 'static;
    /// The cache trait.
    type Cache<K: Object>: ?Sized + Send + Sync + 'static;
    /// The mock of the controller and client traits.
    #[cfg(feature = "mock")]
    type MockController<K: Object>;
    /// The mock of the cache trait.
    #[cfg(feature = "mock")]
    type MockCache<K: Object>;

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
            #[cfg(feature = "mock")]
            type MockController<K: Object> = crate::mock::[<Mock $($prefix)? Controller>]<K>;
            #[cfg(feature = "mock")]
            type MockCache<K: Object> = crate::mock::[<Mock $($prefix)? Cache>]<K>;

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
