//! What apply needs of a cache.

use std::{any::Any, sync::Arc};

use futures::future::BoxFuture;
use kube::core::{GroupVersionKind, Selector};
use remuda_rest::{Key, RawObject, ResourceType};

/// Why a cache could not answer.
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

/// A cache of one kind. It must show apply's own writes by the time that they return.
pub trait ObjectCache: Any + Send + Sync {
    /// The kind that it holds.
    fn resource_type(&self) -> &ResourceType;

    /// The namespaces that it watches; `None` for all. Apply searches no further, unless a child is put there.
    fn namespaces(&self) -> Option<&[String]>;

    /// What one search should read in its place, if its namespaces change, or are filled one by one.
    #[doc(hidden)]
    fn view(self: Arc<Self>, reach: &dyn Fn() -> SearchScope) -> Option<Arc<dyn ObjectCache>> {
        let _ = reach;
        None
    }

    /// False when a selector may hide objects, or it holds only metadata. Apply then asks the server.
    fn is_complete(&self) -> bool;

    /// The label selector, if nothing else keeps the cache from being complete. Apply trusts the cache for each set whose
    /// members it selects.
    fn label_selector(&self) -> Option<&Selector> {
        None
    }

    /// False while the server is known not to serve the kind.
    fn is_served(&self) -> bool {
        true
    }

    /// The other API versions in which any cached object's [`OWNER_GVK_ANNOTATION`](crate::OWNER_GVK_ANNOTATION) names the
    /// kind of `owner`. With `None`, apply tries those that are usual beside the version of `owner`.
    fn other_owner_versions(&self, owner: &GroupVersionKind) -> Option<Vec<String>> {
        let _ = owner;
        None
    }

    /// The objects whose [`HASH_LABEL`](crate::HASH_LABEL) is `hash`. Fails while the cache is unfilled.
    fn members(&self, hash: &str) -> Result<Vec<Arc<dyn CachedObject>>, CacheFailure>;

    /// One object. Fails while the cache is unfilled.
    fn get(&self, key: &Key) -> Result<Option<Arc<dyn CachedObject>>, CacheFailure>;
}

/// Where one search needs an answer.
pub struct SearchScope {
    /// Where the kind is desired or noted, or the set is confined to.
    pub namespaces: Vec<String>,
    /// The set is to have no member elsewhere.
    pub is_confined: bool,
    /// No later pass will find what this one misses.
    pub is_last_look: bool,
}

/// Starts caches that show the writes of an [`Apply`](crate::Apply).
pub trait CacheProvider: Send + Sync {
    /// A cache that shows the members of every set, and that runs until the result is dropped.
    fn provide(&self, resource: &ResourceType) -> Option<Box<dyn CacheSource + Send + Sync>>;
}

/// Has caches for some of the kinds that are not given one.
pub trait CacheLender: Send + Sync {
    /// The cache for one search. With `None`, the kind is listed. If it `is_needed`, the caller awaits its changes.
    fn lend<'a>(
        &'a self,
        resource: &'a ResourceType,
        is_needed: bool,
    ) -> BoxFuture<'a, Option<Arc<dyn ObjectCache>>>;
}

/// One version of an object.
pub trait CachedObject: Send + Sync {
    /// Its namespace and name.
    fn key(&self) -> &Key;

    /// Its UID.
    fn uid(&self) -> &str;

    /// Its resourceVersion.
    fn resource_version(&self) -> &str;

    /// The server's JSON. May be costly, so apply asks only when it has to compare.
    fn json(&self) -> Result<RawObject, CacheFailure>;
}
