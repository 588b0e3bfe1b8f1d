//! The traits through which apply reads an informer's cache instead of listing from the API server. `remuda-generic`
//! implements them for its caches and controllers.

use std::{any::Any, sync::Arc};

use futures::future::BoxFuture;
use kube::core::{GroupVersionKind, Selector};
use remuda_rest::{Key, RawObject, ResourceType};

/// The error of a failed cache read.
pub type CacheFailure = Box<dyn std::error::Error + Send + Sync>;

/// Something that has a cache of one kind, such as a controller.
#[doc(alias = "InformerGetter")]
pub trait CacheSource {
    /// The cache.
    fn object_cache(&self) -> Arc<dyn ObjectCache>;
}

impl<T: CacheSource + ?Sized> CacheSource for Arc<T> {
    fn object_cache(&self) -> Arc<dyn ObjectCache> {
        T::object_cache(self)
    }
}

impl<T: CacheSource + ?Sized> CacheSource for &T {
    fn object_cache(&self) -> Arc<dyn ObjectCache> {
        T::object_cache(self)
    }
}

/// A cache of one kind. It must show each of apply's own writes by the time that the write returns.
pub trait ObjectCache: Any + Send + Sync {
    /// The kind that the cache holds.
    fn resource_type(&self) -> &ResourceType;

    /// The namespaces that the cache watches; `None` for all. Apply searches others only if it puts a child there.
    fn namespaces(&self) -> Option<&[String]>;

    /// This cache, narrowed to a fixed list of namespaces for one search. `None` means to use the cache as it is.
    #[doc(hidden)]
    fn view(self: Arc<Self>, reach: &dyn Fn() -> SearchScope) -> Option<Arc<dyn ObjectCache>> {
        let _ = reach;
        None
    }

    /// False if a selector may hide objects, or the cache holds only metadata. Apply then asks the server.
    fn is_complete(&self) -> bool;

    /// The label selector, if nothing else keeps the cache from being complete. Apply trusts the cache for each set
    /// whose members all match the selector.
    fn label_selector(&self) -> Option<&Selector> {
        None
    }

    /// False while the server is known not to serve the kind.
    fn is_served(&self) -> bool {
        true
    }

    /// The other API versions in which any cached object's [`OWNER_GVK_ANNOTATION`](crate::OWNER_GVK_ANNOTATION) names
    /// the kind of `owner`. With `None`, apply tries those that are usual beside the version of `owner`.
    fn other_owner_versions(&self, owner: &GroupVersionKind) -> Option<Vec<String>> {
        let _ = owner;
        None
    }

    /// The objects whose [`HASH_LABEL`](crate::HASH_LABEL) is `hash`. Fails while the cache is unfilled.
    fn members(&self, hash: &str) -> Result<Vec<Arc<dyn CachedObject>>, CacheFailure>;

    /// One object. Fails while the cache is unfilled.
    fn get(&self, key: &Key) -> Result<Option<Arc<dyn CachedObject>>, CacheFailure>;
}

/// The namespaces that one search for a set's members must cover.
pub struct SearchScope {
    /// The namespaces that have a child of the kind, that the owner's annotation lists, or that the set is confined to.
    pub namespaces: Vec<String>,
    /// The set should have no member in any other namespace.
    pub is_confined: bool,
    /// The set's owner is being deleted or is gone, so no later pass will find a member that this search misses.
    pub is_final: bool,
}

/// Starts caches that show the writes of an [`Apply`](crate::Apply).
pub trait CacheProvider: Send + Sync {
    /// Starts a cache that shows the members of every set. It runs until the result is dropped.
    fn provide(&self, resource: &ResourceType) -> Option<Box<dyn CacheSource + Send + Sync>>;
}

/// Supplies caches for kinds that the [`Apply`](crate::Apply) was given no cache for. Unlike a user's cache factory, a
/// lender is asked again for each search, may decline, and does not make apply accept undeclared kinds.
pub trait CacheLender: Send + Sync {
    /// A cache for one search, or `None` to have the kind listed. `is_needed` means that the caller relies on its
    /// events.
    fn lend<'a>(
        &'a self,
        resource: &'a ResourceType,
        is_needed: bool,
    ) -> BoxFuture<'a, Option<Arc<dyn ObjectCache>>>;
}

/// One version of an object in a cache.
pub trait CachedObject: Send + Sync {
    /// The object's namespace and name.
    fn key(&self) -> &Key;

    /// The object's UID.
    fn uid(&self) -> &str;

    /// The object's resourceVersion.
    fn resource_version(&self) -> &str;

    /// The object's JSON. This may be costly, so apply calls it only when it has to compare.
    fn json(&self) -> Result<RawObject, CacheFailure>;
}
