//! What a controller does with the keys of other replicas.
//!
//! A key that has an object needs no memory, since the cache is searched when its bucket arrives. One without is
//! *parked* for a while, with the news of its deletion: its owner may die or leave before it has run the key.

use foldhash::HashMap;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{SharedController, keys::Departed};
use crate::{buckets::Buckets, division::Division, run::Departure, store::Change};

pub(super) type ParkedKeys = HashMap<Key, Parked>;

pub(super) struct Parked {
    since: Instant,
    departed: Option<Departed>,
}

impl SharedController {
    /// That of the factory that runs the keys, if it shares its work.
    pub(super) fn division(&self) -> Option<&Division> {
        self.informer.context.division.get().map(|division| &**division)
    }

    pub(super) fn owns(&self, key: &Key) -> bool {
        self.division().is_none_or(|division| division.owns(key))
    }

    /// Takes a wake if the key is another replica's. False if it is ours.
    pub(super) fn park(&self, key: &Key) -> bool {
        self.with_parked(key, |parked| self.remember(parked, key, None))
    }

    /// Takes a change if its key is another replica's. False if it is ours.
    pub(super) fn park_change(&self, change: &Change) -> bool {
        let Some(entry) = change.latest().filter(|entry| !self.owns(entry.key())) else { return false };
        let key = entry.key();
        let filter = self.informer.settings.filter.as_ref();
        let has_left = change.new.is_none() && filter.is_none_or(|filter| filter.passes(change));
        self.with_parked(key, |parked| {
            // The owner may have built on a successor already, which a late run without an object would tear down.
            parked.remove(key);
            if has_left {
                let how = (!self.informer.store.is_filtered()).then_some(Departure::Deleted);
                self.remember(parked, key, Some(Departed { last: entry.clone(), how }));
            }
        })
    }

    /// Lets go of a key that came off the queue after its bucket was closed.
    pub(super) fn turn_away(&self, key: &Key) {
        let is_parked = self.with_parked(key, |parked| {
            self.queue().forget(key);
            let state = self.keys.lock().remove(key);
            self.remember(parked, key, state.and_then(|state| state.departed));
        });
        if !is_parked {
            self.queue().add_to_backlog(key.clone());
        }
    }

    /// Calls `change` unless the key is ours. A bucket opens before [`arrive`](Self::arrive) takes this lock, so a key
    /// is either found to be ours, or parked in time for that call.
    fn with_parked(&self, key: &Key, change: impl FnOnce(&mut ParkedKeys)) -> bool {
        if self.owns(key) {
            return false;
        }
        let mut parked = self.parked.lock();
        let is_foreign = !self.owns(key);
        if is_foreign {
            change(&mut parked);
        }
        is_foreign
    }

    fn remember(&self, parked: &mut ParkedKeys, key: &Key, departed: Option<Departed>) {
        if self.informer.store.get(key).is_none() && !self.informer.is_stopped() {
            let departed = departed.or(parked.remove(key).and_then(|earlier| earlier.departed));
            parked.insert(key.clone(), Parked { since: Instant::now(), departed });
        }
    }

    /// Queues each key of `buckets`, which have been opened.
    pub fn arrive(&self, buckets: &Buckets) {
        // Until then, every key is yet to be queued.
        if self.links.lock().is_none() || !self.informer.context.working.is_open() {
            return;
        }
        let has_arrived = |key: &Key| buckets.contains(Buckets::of(key));
        let mut parked = self.parked.lock();
        for (key, Parked { departed, .. }) in parked.extract_if(|key, _| has_arrived(key)) {
            if let Some(departed) = departed {
                self.keys.lock().entry(key.clone()).or_default().departed.get_or_insert(departed);
            }
            self.queue().add_to_backlog(key);
        }
        drop(parked);
        for entry in self.informer.store.all().iter().filter(|entry| has_arrived(entry.key())) {
            self.queue().add_to_backlog(entry.key().clone());
        }
    }

    /// Forgets the keys that were parked long ago, and what those that have moved away had read.
    pub(super) fn sweep_foreign_keys(&self) {
        let Some(division) = self.division() else { return };
        let mut parked = self.parked.lock();
        parked.retain(|_, key| key.since.elapsed() < division.memory);
        let room = parked.len() * 2;
        parked.shrink_to(room);
        drop(parked);
        let mut keys = self.keys.lock();
        keys.retain(|key, state| state.wakes.is_some() || state.departed.is_some() || division.owns(key));
    }
}
