//! What a controller does with the keys of other replicas.
//!
//! A key that has an object needs no memory, since the cache is searched when its bucket arrives. One without is
//! remembered for a while, with the news of its deletion: its owner may die or leave before it has run the key.

use std::time::Duration;

use foldhash::HashMap;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{SharedController, keys::Departed};
use crate::{
    buckets::Buckets,
    division::Division,
    run::{Cause, Departure},
    store::Change,
};

pub(super) type ForeignKeys = HashMap<Key, Foreign>;

pub(super) struct Foreign {
    since: Instant,
    departed: Option<Departed>,
    /// Whether a cache's first objects led to it, as orphans do to their parent. Nothing would bring it up again.
    was_found: bool,
}

impl SharedController {
    /// That of the factory that runs the keys, if it shares its work.
    pub(super) fn division(&self) -> Option<&Division> {
        self.context().division.get().map(|division| &**division)
    }

    pub(super) fn owns(&self, key: &Key) -> bool {
        self.division().is_none_or(|division| division.owns(key))
    }

    /// Takes a wake if the key is another replica's. False if it is ours.
    pub(super) fn note_foreign_wake(&self, key: &Key, cause: &Cause) -> bool {
        self.if_foreign(key, |foreign| {
            self.remember(foreign, key, None);
            if let Some(foreign) = foreign.get_mut(key) {
                foreign.was_found |= *cause == Cause::Backlog;
            }
        })
    }

    /// Takes a change if its key is another replica's. False if it is ours.
    pub(super) fn note_foreign_change(&self, change: &Change) -> bool {
        let Some(entry) = change.latest().filter(|entry| !self.owns(entry.key())) else { return false };
        let key = entry.key();
        let filter = self.informer.settings.filter.as_ref();
        let has_left = change.new.is_none() && filter.is_none_or(|filter| filter.passes(change));
        self.if_foreign(key, |foreign| {
            // The owner may have built on a successor already, which a late run without an object would tear down.
            foreign.remove(key);
            if let Some(state) = self.keys.lock().get_mut(key) {
                state.departed = None;
            }
            if has_left {
                let how = (!self.informer.store.is_filtered()).then_some(Departure::Deleted);
                self.remember(foreign, key, Some(Departed { last: entry.clone(), how }));
            }
        })
    }

    /// Lets go of a key that came off the queue after its bucket was closed.
    pub(super) fn turn_away(&self, key: &Key) {
        let is_foreign = self.if_foreign(key, |foreign| {
            self.queue().forget(key);
            let state = self.keys.lock().remove(key);
            if state.as_ref().is_some_and(|state| state.refers) {
                self.refer(Some(key));
            }
            self.remember(foreign, key, state.and_then(|state| state.departed));
        });
        if !is_foreign {
            self.queue().add_to_backlog(key.clone());
        }
    }

    /// Calls `change` unless the key is ours. A bucket opens before [`arrive`](Self::arrive) takes this lock, so a key
    /// is either found to be ours, or remembered in time for that call.
    fn if_foreign(&self, key: &Key, change: impl FnOnce(&mut ForeignKeys)) -> bool {
        if self.owns(key) {
            return false;
        }
        let mut foreign = self.foreign.lock();
        let is_foreign = !self.owns(key);
        if is_foreign {
            change(&mut foreign);
        }
        is_foreign
    }

    fn remember(&self, foreign: &mut ForeignKeys, key: &Key, departed: Option<Departed>) {
        if self.informer.store.get(key).is_none() && !self.informer.is_stopped() {
            let since = Instant::now();
            let foreign =
                foreign.entry(key.clone()).or_insert(Foreign { since, departed: None, was_found: false });
            foreign.since = since;
            foreign.departed = departed.or(foreign.departed.take());
        }
    }

    /// Queues each key of `buckets`, which have been opened.
    pub fn arrive(&self, buckets: &Buckets) {
        // Until then, every key is yet to be queued.
        if self.links.lock().is_none() || !self.context().working.is_open() {
            return;
        }
        let has_arrived = |key: &Key| buckets.contains(Buckets::of(key));
        let mut foreign = self.foreign.lock();
        for (key, Foreign { departed, .. }) in foreign.extract_if(|key, _| has_arrived(key)) {
            if let Some(departed) = departed {
                let mut keys = self.keys.lock();
                let state = keys.entry(key.clone()).or_default();
                state.departed.get_or_insert(departed);
                state.expect(&Cause::Deleted(self.informer.resource.clone(), key.clone()), Duration::ZERO);
            }
            self.queue().add_to_backlog(key);
        }
        drop(foreign);
        for entry in self.informer.store.all().iter().filter(|entry| has_arrived(entry.key())) {
            self.queue().add_to_backlog(entry.key().clone());
        }
    }

    /// Forgets the keys that were remembered long ago, and what those that have moved away had read.
    pub(super) fn sweep_foreign_keys(&self) {
        let Some(division) = self.division() else { return };
        // A replica without a bucket cannot tell that anybody works.
        let is_idle = division.opened().is_empty();
        let mut foreign = self.foreign.lock();
        foreign.retain(|_, key| key.since.elapsed() < division.memory || (key.was_found && is_idle));
        let room = foreign.len() * 2;
        foreign.shrink_to(room);
        drop(foreign);
        let mut keys = self.keys.lock();
        keys.retain(|key, state| {
            state.wakes.is_some() || state.departed.is_some() || state.refers || division.owns(key)
        });
    }
}
