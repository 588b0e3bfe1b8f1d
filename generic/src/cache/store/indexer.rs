//! Runs users' index functions on a store's objects. An indexer runs with no lock held, and its failure affects only
//! its index.

use std::{any::Any, sync::Arc};

use foldhash::HashMap;
use parking_lot::MutexGuard;

use super::{Entry, Store, Writer, contents::Index};
use crate::{
    HandlerError, Object,
    support::{guarded, report},
};

/// Maps an object to the values that it is found under. It must be quick. If it fails or panics, that is logged and
/// the object is left out of that index.
pub type Indexer<K> = Box<dyn Fn(&K) -> Result<Vec<String>, HandlerError> + Send + Sync>;

/// The values under which an object is found in one index.
pub(super) enum Placement {
    Under(Vec<String>),
    Undecodable,
}

/// The last decoded form of the object at hand, which the next indexer of the same type reuses.
type LastDecoded = Option<Arc<dyn Any + Send + Sync>>;

type PlaceFn = dyn Fn(&Entry, &mut LastDecoded) -> Placement + Send + Sync;

pub(super) struct NamedIndexer {
    name: Arc<str>,
    place: Box<PlaceFn>,
}

impl NamedIndexer {
    fn new<K: Object>(name: &str, indexer: Indexer<K>) -> Self {
        let index: Arc<str> = name.into();
        let place = move |entry: &Entry, memo: &mut LastDecoded| {
            let remembered = memo.take().and_then(|object| object.downcast().ok());
            let Ok(object) = remembered.map_or_else(|| entry.decode::<K>(), Ok) else {
                return Placement::Undecodable;
            };
            *memo = Some(object.clone());
            Placement::Under(guarded(|| indexer(&object)).unwrap_or_else(|error| {
                let key = entry.key();
                report!(WARN, format_args!("index {index}, {key}: {error}"), { %index, %key, %error, }, "the indexer failed, so the object is left out of its index");
                Vec::new()
            }))
        };
        Self { name: name.into(), place: Box::new(place) }
    }
}

/// The list is replaced as a whole at each change, so its address shows whether it has changed.
pub(super) type Indexers = Arc<Vec<Arc<NamedIndexer>>>;

/// The indexers' results for some entries, by the entry's address. The caller keeps those entries alive.
pub(super) type Placements = HashMap<*const Entry, Vec<Placement>>;

impl Store {
    /// Takes the writer lock, having run every indexer on each of `entries` that the store does not hold yet.
    ///
    /// Indexers run without the lock. An indexer may be added meanwhile, so the check is repeated after each round.
    pub(super) fn lock_to_insert(&self, entries: &[Arc<Entry>]) -> (MutexGuard<'_, Writer>, Placements) {
        let mut placements = Placements::default();
        let mut asked: Option<Indexers> = None;
        loop {
            let writer = self.writer.lock();
            if writer.indexers.is_empty() && asked.is_none() {
                return (writer, placements);
            }
            let indexers = writer.indexers.clone();
            let is_same = asked.as_ref().is_some_and(|asked| Arc::ptr_eq(asked, &indexers));
            if !is_same {
                placements.clear();
            }
            let is_placed = |entry: &Arc<Entry>| placements.contains_key(&Arc::as_ptr(entry));
            let is_held = |entry| self.contents.read().holds(entry);
            let missing: Vec<_> =
                entries.iter().filter(|entry| !is_placed(entry) && !is_held(entry)).collect();
            // Outdated indexers are dropped below, outside the lock.
            if missing.is_empty() && (is_same || asked.is_none()) {
                return (writer, placements);
            }
            drop(writer);
            for entry in missing {
                let mut memo = None;
                let placed = indexers.iter().map(|indexer| (indexer.place)(entry, &mut memo)).collect();
                placements.insert(Arc::as_ptr(entry), placed);
            }
            asked = Some(indexers);
        }
    }

    /// Indexes the present and future objects. False if the name is taken.
    ///
    /// From its first moment every change keeps the index current, so only the objects that have not changed since
    /// remain to be placed. Readers see it when that is done.
    pub fn add_indexer<K: Object>(&self, name: &str, indexer: Indexer<K>) -> bool {
        let indexer = Arc::new(NamedIndexer::new(name, indexer));
        let mut writer = self.writer.lock();
        if writer.indexers.iter().any(|known| *known.name == *name) {
            return false;
        }
        writer.indexers = Arc::new(writer.indexers.iter().chain([&indexer]).cloned().collect());
        self.contents.write().indexes.push(Index::new(indexer.name.clone()));
        drop(writer);

        for entry in self.all() {
            let placement = (indexer.place)(&entry, &mut None);
            self.contents.write().backfill(&indexer.name, &entry, placement);
        }
        if let Some(index) = self.contents.write().index_mut(&indexer.name) {
            index.is_complete = true;
        }
        true
    }

    /// False if there is no such index.
    pub fn remove_indexer(&self, name: &str) -> bool {
        let mut writer = self.writer.lock();
        let Some(position) = writer.indexers.iter().position(|known| *known.name == *name) else {
            return false;
        };
        let mut indexers = Vec::clone(&writer.indexers);
        let _indexer = indexers.remove(position);
        writer.indexers = Arc::new(indexers);
        let _index = self.contents.write().indexes.remove(position);
        drop(writer);
        true
    }
}
