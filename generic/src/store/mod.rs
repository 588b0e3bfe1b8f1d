//! The objects of one kind, as the server's JSON, with their indexes. No I/O.
//!
//! Lists, watch events and our own writes all come in here, and reads never go back in time. Each change to what
//! readers see is told to the listeners once, in order, after it is visible.

mod body;
mod contents;
mod entry;
mod indexer;
mod intake;
mod ledger;
mod owner_kinds;
mod recent;
mod roster;
#[cfg(test)]
pub(crate) mod tests;
mod witness;

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, AtomicU16, Ordering},
};

use std::time::Duration;

use body::Packer;
pub(crate) use contents::Touched;
use contents::{Contents, Index};
pub(crate) use entry::Entry;
pub use indexer::Indexer;
use indexer::NamedIndexer;
pub(crate) use intake::Listing;
use ledger::Ledger;
pub(crate) use ledger::{Moment, ordinal};
use parking_lot::{Mutex, RwLock};
use remuda_rest::DecodeError;
use serde::de::DeserializeOwned;
pub(crate) use witness::{Fate, Witness};

use crate::{Object, Selector, object::Name};

/// One step of one object. A recreated object takes two: out with the old UID, in with the new.
pub(crate) struct Change {
    pub old: Option<Arc<Entry>>,
    pub new: Option<Arc<Entry>>,
    pub origin: Origin,
    pub touched: Vec<Touched>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The object was there when the cache filled, or when the listener came.
    Existing,
    Live,
    Resync,
}

impl Change {
    pub fn sides(&self) -> impl DoubleEndedIterator<Item = &Arc<Entry>> {
        self.old.iter().chain(&self.new)
    }

    /// The object as it is, or as it last was.
    pub fn latest(&self) -> Option<&Arc<Entry>> {
        self.sides().next_back()
    }
}

/// Called with the store's writer lock held, so it must be quick. It may read any cache.
pub(crate) type Listener = Arc<dyn Fn(&Change) + Send + Sync>;

pub(crate) struct Store {
    /// Held through each change and its telling. Indexers and listeners run under this lock alone.
    writer: Mutex<Writer>,
    contents: RwLock<Contents>,
    filled: AtomicBool,
    listeners: Mutex<Arc<[Listener]>>,
    packer: Mutex<Packer>,
    /// The namespace of each source; `None` for a single source that covers all.
    namespaces: Option<Vec<String>>,
    filtered: bool,
    period: AtomicU16,
    pinned: Mutex<Vec<Weak<Entry>>>,
    rosters: roster::Rosters,
    pub owner_kinds: owner_kinds::OwnerKinds,
}

struct Writer {
    ledger: Ledger,
    indexers: Vec<NamedIndexer>,
    recent: recent::Recent,
}

impl Store {
    /// `filtered` says that objects can leave without being deleted.
    pub fn new(namespaces: Option<Vec<String>>, filtered: bool) -> Self {
        let ledger = Ledger::new(namespaces.as_ref().map_or(1, Vec::len));
        Self {
            filled: AtomicBool::new(false),
            writer: Mutex::new(Writer { ledger, indexers: Vec::new(), recent: recent::Recent::default() }),
            contents: RwLock::default(),
            listeners: Mutex::default(),
            packer: Mutex::default(),
            namespaces,
            filtered,
            period: AtomicU16::new(0),
            pinned: Mutex::default(),
            rosters: roster::Rosters::default(),
            owner_kinds: owner_kinds::OwnerKinds::default(),
        }
    }

    pub fn namespaces(&self) -> Option<&[String]> {
        self.namespaces.as_deref()
    }

    pub fn sources(&self) -> usize {
        self.namespaces().map_or(1, <[_]>::len)
    }

    /// The source that covers `namespace`, if any does.
    pub fn source_of(&self, namespace: Option<&str>) -> Option<usize> {
        self.namespaces().map_or(Some(0), |all| all.iter().position(|watched| Some(&**watched) == namespace))
    }

    pub fn namespace_of(&self, source: usize) -> Option<&str> {
        self.namespaces()?.get(source).map(String::as_str)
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

    /// Calls `read` at a moment when the listeners have heard of every visible change.
    pub fn between_changes<T>(&self, read: impl FnOnce() -> T) -> T {
        let _writer = self.writer.lock();
        read()
    }

    /// The selected objects, in key order.
    pub fn select(&self, namespace: Option<&str>, selector: &Selector) -> Vec<Arc<Entry>> {
        let contents = self.contents.read();
        if !contents.lacks_index_for(selector) {
            return contents.select(namespace, selector);
        }
        drop(contents);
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

    /// Indexes the present and future objects. False if the name is taken.
    pub fn add_indexer<K: Object>(&self, name: &str, indexer: Indexer<K>) -> bool {
        let mut writer = self.writer.lock();
        if writer.indexers.iter().any(|known| *known.name == *name) {
            return false;
        }
        let indexer = NamedIndexer::new(name, indexer);
        let mut index = Index::new(indexer.name.clone());
        for entry in self.all() {
            index.add(&entry, indexer.place(&entry, &mut None), &mut Vec::new());
        }
        self.contents.write().add_index(index);
        writer.indexers.push(indexer);
        true
    }

    /// Decodes for a reader, and keeps the object decoded while it is read again and again.
    pub fn read<K: DeserializeOwned + Send + Sync + 'static>(
        &self,
        entry: &Arc<Entry>,
    ) -> Result<Arc<K>, DecodeError> {
        entry.read(self.period.load(Ordering::Relaxed), || self.pinned.lock().push(Arc::downgrade(entry)))
    }

    /// Lets go of decoded objects that nobody read since the last sweep, and of marks that have served.
    pub fn sweep(&self) {
        let ended = self.period.fetch_add(1, Ordering::Relaxed);
        let mut pinned = std::mem::take(&mut *self.pinned.lock());
        pinned.retain(|entry| entry.upgrade().is_some_and(|entry| entry.cool(ended)));
        self.pinned.lock().append(&mut pinned);
        self.rosters.sweep();
        self.writer.lock().ledger.sweep();
    }

    /// Tells `listener` of each present object, and then of each change.
    pub fn listen(&self, listener: Listener) {
        let _writer = self.writer.lock();
        if self.is_filled() {
            self.tell_existing(std::slice::from_ref(&listener));
        }
        let mut listeners = self.listeners.lock();
        *listeners = listeners.iter().cloned().chain([listener]).collect();
    }

    pub fn keep_listeners(&self, keep: impl Fn(&Listener) -> bool) {
        let mut listeners = self.listeners.lock();
        let kept = listeners.iter().filter(|listener| keep(listener)).cloned().collect();
        // Dropping a listener may drop something that comes back here.
        let _dropped = std::mem::replace(&mut *listeners, kept);
        drop(listeners);
    }

    /// Drops the code that users gave us, which may hold the store itself.
    pub fn close(&self) {
        self.keep_listeners(|_| false);
        // A listener may be what stops the factory, and then holds the lock.
        let writer = self.writer.try_lock_for(Duration::from_secs(1));
        let _dropped = writer.map(|mut writer| std::mem::take(&mut writer.indexers));
    }

    /// Tells the listeners of every object again.
    pub fn resync(&self) {
        let _writer = self.writer.lock();
        for entry in self.all().into_iter().filter(|_| self.is_filled()) {
            self.tell(&Change {
                old: Some(entry.clone()),
                new: Some(entry),
                origin: Origin::Resync,
                touched: Vec::new(),
            });
        }
    }

    fn tell_existing(&self, listeners: &[Listener]) {
        for entry in self.all() {
            let change =
                Change { old: None, new: Some(entry), origin: Origin::Existing, touched: Vec::new() };
            listeners.iter().for_each(|listener| listener(&change));
        }
    }

    fn tell(&self, change: &Change) {
        let listeners = self.listeners.lock().clone();
        listeners.iter().for_each(|listener| listener(change));
    }
}
