//! What a replica remembers about keys that other replicas own, in case their buckets move here.
//!
//! A key that has an object needs no record, because the cache is searched when its bucket opens. A key without an object is
//! remembered for a while, together with any deletion: its owner may die or leave before it has run the key.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{Buckets, gate::ShardGate};
use crate::{
    cache::{Cause, Change, Departure},
    controller::{Departed, KeyGate, SharedController},
};

pub(super) type ForeignKeys = HashMap<Key, ForeignKey>;

pub(super) struct ForeignKey {
    since: Instant,
    departed: Option<Departed>,
    /// Whether a cache's first list woke the key, as an orphaned child wakes its parent. Nothing would wake it again.
    is_from_first_list: bool,
}

pub(super) fn remember(
    foreign: &mut ForeignKeys,
    controller: &SharedController,
    key: &Key,
    departed: Option<Departed>,
    is_from_first_list: bool,
) {
    if controller.informer.store.get(key).is_none() && !controller.informer.is_stopped() {
        let earlier = foreign.remove(key);
        let is_from_first_list =
            is_from_first_list || earlier.as_ref().is_some_and(|earlier| earlier.is_from_first_list);
        let departed = departed.or(earlier.and_then(|earlier| earlier.departed));
        foreign.insert(key.clone(), ForeignKey { since: Instant::now(), departed, is_from_first_list });
    }
}

impl ShardGate {
    /// Calls `change`, and returns true, if another replica owns the key. A bucket opens before `queue_opened` takes this
    /// lock, so a key is either found to be ours, or is remembered in time for that call.
    pub(super) fn if_foreign(
        &self,
        controller: &SharedController,
        key: &Key,
        change: impl FnOnce(&mut ForeignKeys),
    ) -> bool {
        if self.owns(key) {
            return false;
        }
        let mut foreign = self.foreign.lock();
        (!self.owns(key)).then(|| change(foreign.entry(controller.number).or_default())).is_some()
    }

    pub(super) fn note_foreign_change(&self, controller: &SharedController, change: &Change) -> bool {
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

    /// Gives up a key that came off the queue after its bucket was closed.
    pub(super) fn turn_away(&self, controller: &SharedController, key: &Key) {
        let is_foreign = self.if_foreign(controller, key, |foreign| {
            controller.queue().forget(key);
            let state = controller.keys.lock().remove(key);
            if state.as_ref().is_some_and(|state| state.forwards_timer) {
                self.forward_enqueue(controller, Some(key));
            }
            remember(foreign, controller, key, state.and_then(|state| state.departed), false);
        });
        if !is_foreign {
            controller.queue().add_to_backlog(key.clone());
        }
    }

    /// Queues every key of `buckets`, which have just been opened.
    pub(super) fn queue_opened(&self, controller: &SharedController, buckets: &Buckets) {
        // Before the first handler and the workers' start, every key is still going to be queued.
        if controller.links.lock().is_none() || !controller.context.working.is_open() {
            return;
        }
        let is_opened = |key: &Key| buckets.contains(Buckets::of(key));
        let mut foreign = self.foreign.lock();
        for (key, remembered) in
            foreign.entry(controller.number).or_default().extract_if(|key, _| is_opened(key))
        {
            if let Some(departed) = remembered.departed {
                let mut keys = controller.keys.lock();
                let state = keys.entry(key.clone()).or_default();
                state.departed.get_or_insert(departed);
                state.expect(
                    &Cause::Deleted(controller.informer.resource.clone(), key.clone()),
                    Duration::ZERO,
                );
            }
            controller.queue().add_to_backlog(key);
        }
        drop(foreign);
        for entry in controller.informer.store.all().iter().filter(|entry| is_opened(entry.key())) {
            controller.queue().add_to_backlog(entry.key().clone());
        }
    }

    /// Forgets the keys that were remembered long ago, and the tracked reads of keys that have moved to another replica.
    pub(super) fn sweep(&self, controllers: &[Arc<SharedController>]) {
        // A replica that holds no bucket cannot tell whether any other replica is working.
        let is_idle = self.opened().is_empty();
        self.foreign.lock().retain(|_, foreign| {
            foreign.retain(|_, key| key.since.elapsed() < self.memory || (key.is_from_first_list && is_idle));
            foreign.shrink_to(foreign.len() * 2);
            !foreign.is_empty()
        });
        for controller in controllers {
            let mut keys = controller.keys.lock();
            keys.retain(|key, state| {
                state.wakes.is_some() || state.departed.is_some() || state.forwards_timer || self.owns(key)
            });
        }
    }
}
