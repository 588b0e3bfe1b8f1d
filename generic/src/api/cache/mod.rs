//! The cache traits, through which handlers read cached objects as their Rust type.

mod typed;
pub(crate) mod unfilled;

use std::sync::Arc;

use kube::core::ObjectMeta;
use remuda_apply::CacheSource;
pub use typed::Cache;

use crate::{CacheError, HandlerError, Indexer, Object, Selector, cache::informer_of};

/// The calls of a cache that are the same for namespaced and cluster-scoped kinds.
pub trait IndexedCache<K: Object>: CacheSource + Send + Sync {
    /// Adds an index, before or after start. [`CacheExt::add_indexer`] takes a plain closure.
    fn add_boxed_indexer(&self, name: &str, indexer: Indexer<K>) -> Result<(), CacheError>;

    /// The objects that the indexer put under `value`.
    ///
    /// The indexer cannot be asked about an undecodable object, so while there is one every lookup fails.
    fn get_by_index(&self, name: &str, value: &str) -> Result<Vec<Arc<K>>, CacheError>;

    /// The objects with an owner reference to this UID.
    fn owned_by(&self, uid: &str) -> Result<Vec<Arc<K>>, CacheError>;
}

/// Reads the cached objects of a namespaced kind, with no request.
///
/// A cache that is not filled returns an error, and a filled one shows our own writes at once. Lists come in key order.
/// A read in a handler makes its key [run again](crate::run) when the answer would change.
pub trait CacheInterface<K: Object>: IndexedCache<K> {
    /// One object, or `None` if the cache has none of that name.
    fn get(&self, namespace: &str, name: &str) -> Result<Option<Arc<K>>, CacheError>;

    /// The selected objects in one namespace, or in all that are watched. The latter fails while any is not filled.
    #[allow(clippy::needless_lifetimes, reason = "mockall needs the name")]
    fn list<'a>(&self, namespace: Option<&'a str>, selector: &Selector) -> Result<Vec<Arc<K>>, CacheError>;

    /// Like `get`, but decodes only the metadata.
    fn get_metadata(&self, namespace: &str, name: &str) -> Result<Option<ObjectMeta>, CacheError>;

    /// Like `list`, but decodes only the metadata.
    #[allow(clippy::needless_lifetimes, reason = "mockall needs the name")]
    fn list_metadata<'a>(
        &self,
        namespace: Option<&'a str>,
        selector: &Selector,
    ) -> Result<Vec<ObjectMeta>, CacheError>;

    /// The same cache, whose reads leave out objects that do not fit `K` instead of failing.
    fn skipping_undecodable(&self) -> Arc<dyn CacheInterface<K>>;

    /// The same cache, whose reads across several namespaces leave out those that are forbidden or not yet listed,
    /// instead of failing.
    fn skipping_unreadable_namespaces(&self) -> Arc<dyn CacheInterface<K>>;
}

/// [`CacheInterface`] for a cluster-scoped kind.
pub trait NonNamespacedCacheInterface<K: Object>: IndexedCache<K> {
    /// One object, or `None` if the cache has none of that name.
    fn get(&self, name: &str) -> Result<Option<Arc<K>>, CacheError>;

    /// The selected objects.
    fn list(&self, selector: &Selector) -> Result<Vec<Arc<K>>, CacheError>;

    /// Like `get`, but decodes only the metadata.
    fn get_metadata(&self, name: &str) -> Result<Option<ObjectMeta>, CacheError>;

    /// Like `list`, but decodes only the metadata.
    fn list_metadata(&self, selector: &Selector) -> Result<Vec<ObjectMeta>, CacheError>;

    /// The same cache, whose reads leave out objects that do not fit `K` instead of failing.
    fn skipping_undecodable(&self) -> Arc<dyn NonNamespacedCacheInterface<K>>;
}

/// Conveniences for every cache.
pub trait CacheExt<K: Object>: IndexedCache<K> {
    /// Adds an [`Indexer`] under a name that must be new, before or after start.
    fn add_indexer(
        &self,
        name: &str,
        indexer: impl Fn(&K) -> Result<Vec<String>, HandlerError> + Send + Sync + 'static,
    ) -> Result<(), CacheError> {
        self.add_boxed_indexer(name, Box::new(indexer))
    }

    /// Drops an index with its indexer, and frees its name. Fails if there is no such index.
    fn remove_indexer(&self, name: &str) -> Result<(), CacheError> {
        let cache = self.object_cache();
        if let Some(informer) = informer_of(&cache).filter(|informer| informer.store.remove_indexer(name)) {
            informer.wake_readers();
            return Ok(());
        }
        Err(CacheError::UnknownIndex { resource: cache.resource_type().clone(), index: name.into() })
    }
}

impl<K: Object, C: IndexedCache<K> + ?Sized> CacheExt<K> for C {}
