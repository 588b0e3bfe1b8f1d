//! [`Cache`], which implements both cache traits on an informer's store. Each read is first tracked for the running
//! handler, then checked against the cache's readiness, and only then answered.

use std::{marker::PhantomData, sync::Arc};

use kube::core::ObjectMeta;
use remuda_apply::{CacheSource, ObjectCache};
use remuda_rest::{DecodeError, Key};

use super::{CacheInterface, IndexedCache, NonNamespacedCacheInterface};
use crate::{
    CacheError, Indexer, Object, Selector,
    cache::{CacheQuery, Entry, NamespaceState, Run, SharedInformer},
    support::Name,
};

/// The cache behind both trait families.
#[derive(Clone)]
pub struct Cache<K> {
    informer: Arc<SharedInformer>,
    skip_undecodable: bool,
    skip_unreadable: bool,
    object: PhantomData<fn() -> K>,
}

impl<K: Object> Cache<K> {
    pub(crate) fn new(informer: Arc<SharedInformer>) -> Self {
        informer.request_watch();
        Self { informer, skip_undecodable: false, skip_unreadable: false, object: PhantomData }
    }

    /// Subscribes the running handler, and calls `look` if the cache can answer for `namespace`.
    fn read<T>(
        &self,
        namespace: Option<&str>,
        topic: impl FnOnce() -> CacheQuery,
        look: impl FnOnce() -> T,
    ) -> Result<T, CacheError> {
        Run::track_read(&self.informer.read_tracker, topic, Some(&self.informer.resource));
        self.if_readable(namespace, look).inspect_err(|error| {
            let cache = self.clone();
            let namespace = namespace.map(str::to_owned);
            super::unfilled::note(&self.informer, error, move || {
                cache.if_readable(namespace.as_deref(), || ())
            });
        })
    }

    fn if_readable<T>(&self, namespace: Option<&str>, look: impl FnOnce() -> T) -> Result<T, CacheError> {
        let informer = &self.informer;
        match namespace {
            Some(namespace) if namespace.is_empty() || !informer.resource.is_namespaced() => {
                return Err(CacheError::Scope(informer.resource.clone()));
            }
            Some(namespace) if informer.store.may_be_partly_filled() => {
                return informer.read_in(namespace, look);
            }
            None if self.skips_namespaces() => informer.readable_in_part()?,
            _ => informer.readable()?,
        }
        match namespace.filter(|namespace| !informer.store.covers(namespace)) {
            Some(namespace) => Err(CacheError::NotWatched {
                resource: informer.resource.clone(),
                namespace: namespace.into(),
            }),
            None => Ok(look()),
        }
    }

    fn skips_namespaces(&self) -> bool {
        self.skip_unreadable && self.informer.store.may_be_partly_filled()
    }

    /// Drops the objects of unreadable namespaces, if this cache skips those.
    fn trusted(&self, mut entries: Vec<Arc<Entry>>) -> Vec<Arc<Entry>> {
        if self.skips_namespaces() {
            let is_readable =
                |namespace: &str| self.informer.namespace_state(namespace) == NamespaceState::Readable;
            entries.retain(|entry| entry.key().namespace().is_some_and(is_readable));
        }
        entries
    }

    fn select(&self, namespace: Option<&str>, selector: &Selector) -> Result<Vec<Arc<Entry>>, CacheError> {
        let topic = || CacheQuery::List(namespace.map(str::to_owned), selector.clone());
        self.read(namespace, topic, || self.trusted(self.informer.store.select(namespace, selector)))
    }

    fn checked<T>(&self, entry: &Entry, decoded: Result<T, DecodeError>) -> Result<Option<T>, CacheError> {
        match decoded {
            Ok(object) => Ok(Some(object)),
            Err(_) if self.skip_undecodable => Ok(None),
            Err(cause) => Err(CacheError::Undecodable {
                resource: self.informer.resource.clone(),
                key: entry.key().clone(),
                cause,
            }),
        }
    }

    fn object(&self, entry: &Arc<Entry>) -> Result<Option<Arc<K>>, CacheError> {
        self.checked(entry, self.informer.store.read(entry))
    }

    fn metadata(&self, entry: &Arc<Entry>) -> Result<Option<ObjectMeta>, CacheError> {
        self.checked(entry, entry.metadata())
    }

    fn one<T>(&self, namespace: &str, name: &str, decode: Decode<Self, T>) -> Result<Option<T>, CacheError> {
        let scoped = !namespace.is_empty() || self.informer.resource.is_namespaced();
        let topic = || CacheQuery::Object(Key::namespaced(namespace, name));
        let look = || self.informer.store.get(Name(namespace, name));
        self.read(scoped.then_some(namespace), topic, look)?.map_or(Ok(None), |entry| decode(self, &entry))
    }

    fn each<T>(&self, entries: Vec<Arc<Entry>>, decode: Decode<Self, T>) -> Result<Vec<T>, CacheError> {
        let mut decoded = Vec::with_capacity(entries.len());
        for entry in entries {
            decoded.extend(decode(self, &entry)?);
        }
        Ok(decoded)
    }
}

type Decode<C, T> = fn(&C, &Arc<Entry>) -> Result<Option<T>, CacheError>;

impl<K> CacheSource for Cache<K> {
    fn object_cache(&self) -> Arc<dyn ObjectCache> {
        self.informer.clone()
    }
}

impl<K: Object> IndexedCache<K> for Cache<K> {
    fn add_boxed_indexer(&self, name: &str, indexer: Indexer<K>) -> Result<(), CacheError> {
        let repeated =
            || CacheError::RepeatedIndex { resource: self.informer.resource.clone(), index: name.into() };
        self.informer.store.add_indexer(name, indexer).then_some(()).ok_or_else(repeated)
    }

    fn get_by_index(&self, name: &str, value: &str) -> Result<Vec<Arc<K>>, CacheError> {
        let topic = || CacheQuery::Index(name.into(), value.into());
        let indexed = self.read(None, topic, || self.informer.store.indexed(name, value))?;
        let unknown =
            || CacheError::UnknownIndex { resource: self.informer.resource.clone(), index: name.into() };
        let [found, unplaced] = indexed.ok_or_else(unknown)?.map(|entries| self.trusted(entries));
        for entry in unplaced.iter().filter(|_| !self.skip_undecodable) {
            self.checked(entry, entry.decode::<K>())?;
        }
        self.each(found, Self::object)
    }

    fn owned_by(&self, uid: &str) -> Result<Vec<Arc<K>>, CacheError> {
        // A namespaced owner can own objects only in its own namespace. So if the owner is the object of this run, the
        // read need not wait for other namespaces.
        let store = &self.informer.store;
        let is_partly_filled = store.has_separate_namespaces() && !store.is_filled();
        let running = if is_partly_filled { Run::with(Run::cached).flatten() } else { None };
        let owner = running.filter(|running| running.uid() == uid);
        let home = owner.as_ref().and_then(|owner| owner.key().namespace()).filter(|home| store.covers(home));
        self.each(self.select(home, &Selector::owned_by(uid))?, Self::object)
    }
}

impl<K: Object> CacheInterface<K> for Cache<K> {
    fn get(&self, namespace: &str, name: &str) -> Result<Option<Arc<K>>, CacheError> {
        self.one(namespace, name, Self::object)
    }

    fn list(&self, namespace: Option<&str>, selector: &Selector) -> Result<Vec<Arc<K>>, CacheError> {
        if namespace.is_none() && selector.selects_everything() && !self.skips_namespaces() {
            let topic = || CacheQuery::List(None, Selector::everything());
            return self.read(None, topic, || self.informer.store.read_all(|entry| self.object(entry)))?;
        }
        self.each(self.select(namespace, selector)?, Self::object)
    }

    fn get_metadata(&self, namespace: &str, name: &str) -> Result<Option<ObjectMeta>, CacheError> {
        self.one(namespace, name, Self::metadata)
    }

    fn list_metadata(
        &self,
        namespace: Option<&str>,
        selector: &Selector,
    ) -> Result<Vec<ObjectMeta>, CacheError> {
        self.each(self.select(namespace, selector)?, Self::metadata)
    }

    fn skipping_undecodable(&self) -> Arc<dyn CacheInterface<K>> {
        Arc::new(Self { skip_undecodable: true, ..self.clone() })
    }

    fn skipping_unreadable_namespaces(&self) -> Arc<dyn CacheInterface<K>> {
        Arc::new(Self { skip_unreadable: true, ..self.clone() })
    }
}

impl<K: Object> NonNamespacedCacheInterface<K> for Cache<K> {
    fn get(&self, name: &str) -> Result<Option<Arc<K>>, CacheError> {
        CacheInterface::get(self, "", name)
    }

    fn list(&self, selector: &Selector) -> Result<Vec<Arc<K>>, CacheError> {
        CacheInterface::list(self, None, selector)
    }

    fn get_metadata(&self, name: &str) -> Result<Option<ObjectMeta>, CacheError> {
        CacheInterface::get_metadata(self, "", name)
    }

    fn list_metadata(&self, selector: &Selector) -> Result<Vec<ObjectMeta>, CacheError> {
        CacheInterface::list_metadata(self, None, selector)
    }

    fn skipping_undecodable(&self) -> Arc<dyn NonNamespacedCacheInterface<K>> {
        Arc::new(Self { skip_undecodable: true, ..self.clone() })
    }
}
