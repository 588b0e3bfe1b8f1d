//! The objects of one kind, as the server's JSON, with their indexes. No I/O.
//!
//! The store has one *partition* for each watch: a single one for all namespaces, or one for each namespace. It is *filled*
//! once every partition has been listed.
//!
//! Lists, watch events and our own writes all enter here, and reads never go back in time. Listeners are told of each
//! visible change once, in order, after it has become visible.
//!
//! Locks are taken in this order: `writer`, one of `list_caches`, `contents`. No user's code runs under any of them, and no
//! object is decoded into a user's type: indexers run before a change takes the lock, and listeners after.

mod body;
mod contents;
mod entry;
mod indexer;
mod intake;
mod list_cache;
mod notify;
mod owner_kinds;
mod partitions;
mod recent;
#[cfg(test)]
pub(crate) mod tests;
mod versions;

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, AtomicU16, Ordering},
};

use body::BodyCompressor;
use contents::Contents;
pub(crate) use entry::Entry;
pub use indexer::Indexer;
use indexer::Indexers;
pub(crate) use intake::Listing;
use notify::{Batch, Notifier};
pub(crate) use notify::{Change, Listener, Origin};
use parking_lot::{Mutex, RwLock};
pub(crate) use partitions::Partition;
use partitions::PartitionTable;
use remuda_rest::{DecodeError, Key};
use serde::de::DeserializeOwned;
pub use versions::RequiredVersions;
use versions::Versions;
pub(crate) use versions::{ChangeKind, KnownChange, LogicalTime, version_number};

use crate::{Selector, cache::NamespaceScope, support::Name};

/// A resync lets other tasks run after this many objects.
const RESYNC_BATCH: usize = 128;

#[derive(Default)]
pub(crate) struct Store {
    /// Puts the changes in order. The contents change only under it, apart from the building of an index.
    writer: Mutex<Writer>,
    contents: RwLock<Contents>,
    /// Whether every partition is readable. It changes under the writer lock.
    filled: AtomicBool,
    notifier: Notifier,
    packer: Mutex<BodyCompressor>,
    tag_keys: entry::SharedTagKeys,
    /// The partitions in order, if they never change. Looking one up here takes no lock.
    fixed_partitions: Option<Vec<Partition>>,
    /// No other lock is taken under it.
    partition_table: RwLock<PartitionTable>,
    filtered: bool,
    shows_managed_fields: bool,
    sweep_number: AtomicU16,
    /// The entries that are kept decoded. No other lock is taken under it.
    pinned: Mutex<Vec<Weak<Entry>>>,
    list_caches: list_cache::ListCaches,
    pub owner_kinds: owner_kinds::OwnerKinds,
}

#[derive(Default)]
struct Writer {
    versions: Versions,
    /// In the order of the indexes in the contents.
    indexers: Indexers,
    recent: recent::RecentChanges,
}

impl Store {
    /// `filtered` says that objects can leave without being deleted. `shows_managed_fields` says whether objects are
    /// decoded with their `managedFields`. The JSON has them either way.
    pub fn new(namespaces: &NamespaceScope, filtered: bool, shows_managed_fields: bool) -> Self {
        let fixed_partitions = match namespaces {
            NamespaceScope::All => Some(vec![Partition::ALL]),
            NamespaceScope::Fixed(names) => Some(names.iter().map(|name| Partition::of(name, 0)).collect()),
            NamespaceScope::Listed(_) | NamespaceScope::Labelled(_) => None,
        };
        let store = Self { fixed_partitions, filtered, shows_managed_fields, ..Self::default() };
        if let Some(fixed) = &store.fixed_partitions {
            fixed.iter().for_each(|partition| store.versions().add(partition));
            store.partition_table.write().add(fixed);
        }
        store
    }

    pub fn is_filtered(&self) -> bool {
        self.filtered
    }

    pub fn is_filled(&self) -> bool {
        self.filled.load(Ordering::Acquire)
    }

    pub fn len(&self) -> usize {
        self.contents.read().len()
    }

    pub fn get<'a>(&self, name: impl Into<Name<'a>>) -> Option<Arc<Entry>> {
        self.contents.read().get(name.into()).cloned()
    }

    /// Calls `read` at a moment when the listeners have heard of every visible change to `key`. It runs under the
    /// writer lock, so no further change comes meanwhile.
    pub async fn between_changes<T>(&self, key: &Key, read: impl FnOnce() -> T) -> T {
        loop {
            {
                let _writer = self.writer.lock();
                if !self.notifier.is_pending(key) {
                    return read();
                }
            }
            self.delivered().await;
        }
    }

    /// Waits until the listeners have heard of every change that is visible now. Await it after each change.
    pub async fn delivered(&self) {
        // A change is visible a moment before it is queued. Both happen under this lock.
        drop(self.writer.lock());
        self.notifier.delivered().await;
    }

    /// The selected objects, in key order.
    pub fn select(&self, namespace: Option<&str>, selector: &Selector) -> Vec<Arc<Entry>> {
        let contents = self.contents.read();
        if !contents.lacks_index_for(selector) {
            return contents.select(namespace, selector);
        }
        drop(contents);
        // A label's index changes no answer, so it needs no writer lock.
        let mut contents = self.contents.write();
        contents.index_for(selector);
        contents.select(namespace, selector)
    }

    pub fn all(&self) -> Vec<Arc<Entry>> {
        self.select(None, &Selector::everything())
    }

    /// The objects under `value`, then those that the indexer could not decode. `None` if there is no such index.
    pub fn indexed(&self, name: &str, value: &str) -> Option<[Vec<Arc<Entry>>; 2]> {
        self.contents.read().indexed(name, value)
    }

    /// Decodes for a reader, and keeps the object decoded while it is read again and again.
    pub fn read<K: DeserializeOwned + Send + Sync + 'static>(
        &self,
        entry: &Arc<Entry>,
    ) -> Result<Arc<K>, DecodeError> {
        entry.read(self.sweep_number.load(Ordering::Relaxed), || {
            self.pinned.lock().push(Arc::downgrade(entry))
        })
    }

    /// Frees the decoded objects that nobody has read since the last sweep, and the records of our writes that the
    /// watch has passed.
    pub fn sweep(&self) {
        let ended = self.sweep_number.fetch_add(1, Ordering::Relaxed);
        let mut pinned = std::mem::take(&mut *self.pinned.lock());
        pinned.retain(|entry| entry.upgrade().is_some_and(|entry| entry.expire_decoded(ended)));
        self.pinned.lock().append(&mut pinned);
        self.list_caches.sweep();
        self.tag_keys.sweep();
        self.writer.lock().versions.sweep();
    }

    /// Tells `listener` of each present object, and then of each change.
    pub fn listen(&self, listener: Listener) {
        let writer = self.writer.lock();
        self.notifier.add(listener, self.visible_to_listeners());
        drop(writer);
        self.notifier.deliver();
    }

    /// A change that was made before this call may still reach the listener.
    pub fn remove_listener(&self, listener: &Listener) {
        self.notifier.retain(|other| !Arc::ptr_eq(other, listener));
    }

    /// Drops the listeners and indexers, which are users' closures and may hold the store itself.
    pub fn close(&self) {
        self.notifier.retain(|_| false);
        let _dropped = std::mem::take(&mut self.writer.lock().indexers);
    }

    /// Tells the listeners of every object again, a few at a time, each in the state that it has by then.
    pub async fn resync(&self) {
        let all = self.visible_to_listeners();
        for batch in all.chunks(RESYNC_BATCH) {
            {
                let _writer = self.writer.lock();
                let current = batch.iter().filter_map(|entry| self.get(entry.key()));
                self.notifier.queue(Batch::Resync(current.collect()));
            }
            self.notifier.delivered().await;
            tokio::task::yield_now().await;
        }
    }
}
