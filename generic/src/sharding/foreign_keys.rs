//! What a replica remembers about keys that other replicas own, in case their buckets move here.
//!
//! A key that has an object needs no record, because the cache is searched when its bucket opens. A key without an object is
//! remembered for a while, together with any deletion: its owner may die or leave before it has run the key.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{Buckets, gate::ShardGate};
use crate::{
    cache::Cause,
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
    fn foreign_keys_of(&self, controller: &SharedController) -> Arc<Mutex<ForeignKeys>> {
        self.foreign.lock().entry(controller.number).or_default().clone()
    }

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
        let foreign = self.foreign_keys_of(controller);
        let mut foreign = foreign.lock();
        (!self.owns(key)).then(|| change(&mut foreign)).is_some()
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
        let foreign = self.foreign_keys_of(controller);
        let mut foreign = foreign.lock();
        for (key, remembered) in foreign.extract_if(|key, _| is_opened(key)) {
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
        let is_idle = self.state.lock().open.is_empty();
        // A controller that was added after `controllers` was read has a higher number.
        let newest = controllers.iter().map(|known| known.number).max();
        self.foreign.lock().retain(|number, _| {
            Some(*number) > newest || controllers.iter().any(|known| known.number == *number)
        });
        for controller in controllers {
            let foreign = self.foreign_keys_of(controller);
            let mut foreign = foreign.lock();
            foreign.retain(|_, key| key.since.elapsed() < self.memory || (key.is_from_first_list && is_idle));
            let room = foreign.len() * 2;
            foreign.shrink_to(room);
            let mut keys = controller.keys.lock();
            keys.retain(|key, state| {
                state.wakes.is_some() || state.departed.is_some() || state.forwards_timer || self.owns(key)
            });
        }
    }
}
