//! Tells listeners of changes: each once, in order, after it is visible, and with no lock held.
//!
//! A writer queues its changes while it holds the writer lock, which fixes their order, and delivers them after
//! releasing the lock. One thread delivers at a time. If another thread is delivering, the writer leaves its changes to
//! that thread and awaits [`Notifier::delivered`]. So a slow listener slows the writers down, and the queue stays
//! short.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use remuda_rest::Key;
use tokio::sync::Notify;

use super::{Entry, contents::IndexChange};

/// A longer batch is assumed to concern every key, because searching it under the lock would take too long.
const LONGEST_SEARCH: usize = 16;

/// One change of one object. A recreated object makes two: a delete of the old UID, and an add of the new one.
pub(crate) struct Change {
    pub old: Option<Arc<Entry>>,
    pub new: Option<Arc<Entry>>,
    pub origin: Origin,
    pub index_changes: Vec<IndexChange>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The object was there when the cache filled, or when the listener came.
    Existing,
    Live,
    Resync,
    /// The object's namespace is no longer watched. It may well exist.
    LeftScope,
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

/// It should be quick, since the next change waits for it. It may read any cache, and add or remove listeners.
pub(crate) type Listener = Arc<dyn Fn(&Change) + Send + Sync>;

pub(super) enum Batch {
    Live(Vec<Change>),
    Existing(Vec<Arc<Entry>>),
    Resync(Vec<Arc<Entry>>),
}

/// A batch, with the listeners at the time that it was queued. A listener that is added later does not get the batch,
/// because the objects that it starts from already show these changes.
struct Delivery {
    batch: Batch,
    listeners: Arc<[Listener]>,
}

#[derive(Default)]
pub(super) struct Notifier {
    /// Taken after the writer lock, never before it. No listener is called or dropped under it.
    state: Mutex<State>,
    progressed: Notify,
}

#[derive(Default)]
struct State {
    listeners: Arc<[Listener]>,
    /// A delivery stays at the front until its last listener has returned.
    queue: VecDeque<Arc<Delivery>>,
    /// How many have left the queue.
    done: usize,
    is_delivering: bool,
}

impl Notifier {
    /// Call with the writer lock held.
    pub fn queue(&self, batch: Batch) {
        let mut state = self.state.lock();
        let listeners = state.listeners.clone();
        state.queue.push_back(Arc::new(Delivery { batch, listeners }));
    }

    /// Call with the writer lock held, so that no change falls between `existing` and the listener's first.
    pub fn add(&self, listener: Listener, existing: Vec<Arc<Entry>>) {
        let mut state = self.state.lock();
        state.listeners = state.listeners.iter().chain([&listener]).cloned().collect();
        let delivery = Delivery { batch: Batch::Existing(existing), listeners: [listener].into() };
        state.queue.push_back(Arc::new(delivery));
    }

    pub fn retain(&self, keep: impl Fn(&Listener) -> bool) {
        let mut state = self.state.lock();
        let kept = state.listeners.iter().filter(|listener| keep(listener)).cloned().collect();
        let _dropped = std::mem::replace(&mut state.listeners, kept);
        drop(state);
    }

    /// Delivers what is queued, unless that is under way. Call with no lock held.
    pub fn deliver(&self) {
        loop {
            let mut state = self.state.lock();
            let Some(delivery) = state.queue.front().filter(|_| !state.is_delivering).cloned() else {
                return;
            };
            state.is_delivering = true;
            drop(state);
            let _turn = DeliveryGuard(self);
            delivery.call_listeners();
        }
    }

    /// Waits until the listeners have heard of all that is queued now.
    pub async fn delivered(&self) {
        let awaited = {
            let state = self.state.lock();
            if state.queue.is_empty() {
                return;
            }
            state.done + state.queue.len()
        };
        loop {
            let progressed = self.progressed.notified();
            // If a listener panicked, the rest of the queue would otherwise wait for the next change.
            self.deliver();
            if self.state.lock().done >= awaited {
                return;
            }
            progressed.await;
        }
    }

    /// Whether some listener may have yet to hear of a change to `key`.
    pub fn is_pending(&self, key: &Key) -> bool {
        let concerns_key = |change: &Change| change.latest().is_some_and(|entry| entry.key() == key);
        self.state.lock().queue.iter().any(|delivery| match &delivery.batch {
            Batch::Live(changes) => changes.len() > LONGEST_SEARCH || changes.iter().any(concerns_key),
            Batch::Existing(_) => true,
            Batch::Resync(_) => false,
        })
    }
}

/// Ends a delivery when dropped, also by a panic.
struct DeliveryGuard<'a>(&'a Notifier);

impl Drop for DeliveryGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        let _ended = state.queue.pop_front();
        state.done += 1;
        state.is_delivering = false;
        drop(state);
        self.0.progressed.notify_waiters();
    }
}

impl Delivery {
    fn call_listeners(&self) {
        let tell = |change: &Change| self.listeners.iter().for_each(|listener| listener(change));
        let (entries, origin) = match &self.batch {
            Batch::Live(changes) => return changes.iter().for_each(tell),
            Batch::Existing(entries) => (entries, Origin::Existing),
            Batch::Resync(entries) => (entries, Origin::Resync),
        };
        for entry in entries {
            let old = (origin == Origin::Resync).then(|| entry.clone());
            tell(&Change { old, new: Some(entry.clone()), origin, index_changes: Vec::new() });
        }
    }
}
