//! [`ShardGate`]: tracks which buckets are open on this replica and which have a running key, and lets keys start
//! accordingly.
//!
//! One lock covers both. So once a bucket is closed and not busy, none of its keys is running or can start.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use remuda_rest::Key;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{
    Buckets,
    foreign_keys::{ForeignKeys, remember},
};
use crate::{
    cache::{Cause, Change, Departure},
    controller::{Departed, KeyGate, SharedController},
    support::resource_label,
};

/// An `enqueue` for another replica. In JSON it is the resource and the key, which is null for all keys.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ForwardedEnqueue(pub(crate) String, pub(crate) Option<String>);

/// The enqueues that wait to be forwarded: in order, and each once.
#[derive(Default)]
pub(super) struct Outbox {
    order: VecDeque<ForwardedEnqueue>,
    all: HashSet<ForwardedEnqueue>,
}

impl Outbox {
    pub fn pop(&mut self) -> Option<ForwardedEnqueue> {
        let next = self.order.pop_front();
        match &next {
            Some(next) => _ = self.all.remove(next),
            None => *self = Self::default(),
        }
        next
    }
}

#[derive(Default)]
pub(super) struct ShardGate {
    pub forwarded: Mutex<Outbox>,
    /// No other lock is taken under it.
    pub state: Mutex<State>,
    /// Notified when the last running key of a closed bucket ends.
    pub drained: Notify,
    /// By controller number. An inner lock is taken before that controller's `keys`, and no lock is taken under the
    /// outer one.
    pub foreign: Mutex<HashMap<u64, Arc<Mutex<ForeignKeys>>>>,
    /// How long a key of another replica is remembered if it has no object.
    pub memory: Duration,
}

#[derive(Default)]
pub(super) struct State {
    pub open: Buckets,
    /// How many keys run in each bucket that has any.
    pub running: BTreeMap<usize, usize>,
}

/// Keeps a bucket busy until it is dropped.
struct Admission<'a> {
    gate: &'a ShardGate,
    bucket: usize,
}

impl KeyGate for ShardGate {
    fn owns(&self, key: &Key) -> bool {
        let bucket = Buckets::of(key);
        self.state.lock().open.contains(bucket)
    }

    fn admit(&self, controller: &SharedController, key: &Key) -> Option<Box<dyn Send + '_>> {
        let bucket = Buckets::of(key);
        let mut state = self.state.lock();
        if !state.open.contains(bucket) {
            drop(state);
            self.turn_away(controller, key);
            return None;
        }
        *state.running.entry(bucket).or_default() += 1;
        Some(Box::new(Admission { gate: self, bucket }))
    }

    fn diverts_wake(&self, controller: &SharedController, key: &Key, cause: &Cause) -> bool {
        self.if_foreign(controller, key, |foreign| {
            remember(foreign, controller, key, None, *cause == Cause::Backlog)
        })
    }

    fn diverts_change(&self, controller: &SharedController, change: &Change) -> bool {
        let Some(entry) = change.latest().filter(|entry| !self.owns(entry.key())) else { return false };
        let (key, informer) = (entry.key(), &controller.informer);
        let has_left = change.new.is_none()
            && informer.settings.filter.as_ref().is_none_or(|filter| filter.passes(change));
        self.if_foreign(controller, key, |foreign| {
            // The owner may already have made children for a new object of this name. A late run for the old object's
            // deletion would delete them.
            foreign.remove(key);
            if let Some(state) = controller.keys.lock().get_mut(key) {
                state.departed = None;
            }
            if has_left {
                let how = (!informer.store.is_filtered()).then_some(Departure::Deleted);
                remember(foreign, controller, key, Some(Departed { last: entry.clone(), how }), false);
            }
        })
    }

    fn forward_enqueue(&self, controller: &SharedController, key: Option<&Key>) {
        let enqueue =
            ForwardedEnqueue(resource_label(&controller.informer.resource), key.map(Key::to_string));
        let mut forwarded = self.forwarded.lock();
        if forwarded.all.insert(enqueue.clone()) {
            forwarded.order.push_back(enqueue);
        }
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let mut state = self.gate.state.lock();
        let Some(running) = state.running.get_mut(&self.bucket) else { return };
        *running -= 1;
        if *running == 0 {
            state.running.remove(&self.bucket);
            if !state.open.contains(self.bucket) {
                self.gate.drained.notify_one();
            }
        }
    }
}
