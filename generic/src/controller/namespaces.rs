//! What becomes of keys when namespaces and kinds come and go.
//!
//! A key runs only while its namespace can be read, so that the want of an object is never taken for its absence.

use std::time::Duration;

use futures::future::join_all;
use remuda_rest::Key;
use tokio::time::{sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::SharedController;
use crate::cache::{Cause, NamespaceObserver, NamespaceState};

const IDLE_POLL: Duration = Duration::from_millis(50);

impl SharedController {
    /// Waits until a worker may take keys, or the informer has stopped. It holds the result while it does.
    pub(super) async fn wait_until_ready_to_work(&self) -> TaskTrackerToken {
        let informer = &self.informer;
        // Taken before the worker looks whether the informer has stopped, so a successor waits for each that takes a key.
        let turn = self.workers.token();
        let predecessors = join_all(self.predecessors.iter().map(|workers| workers.wait()));
        drop(timeout(informer.context.options.timeouts.stuck, predecessors).await);
        informer.wait_until(|informer| informer.is_open() || informer.is_stopped()).await;
        turn
    }

    /// Whether `cause` points into a namespace that is some other process's business, as a related object's may.
    pub(super) fn is_outside_scope(&self, key: &Key, cause: &Cause) -> bool {
        let informer = &self.informer;
        let is_outside = |namespace: &str| {
            !informer.store.covers(namespace)
                && informer.namespace_state(namespace) == NamespaceState::Outside
        };
        *cause != Cause::Enqueued
            && key.namespace().is_some_and(is_outside)
            // The last objects of a deleted namespace are heard of when it has gone.
            && !matches!(cause, Cause::Deleted(kind, gone) if *kind == informer.resource && gone == key)
    }

    /// Whether the key may run now. If not, it is parked or dropped. Call under the store's writer lock.
    pub(super) fn is_in_scope(&self, key: &Key) -> bool {
        let informer = &self.informer;
        let Some(namespace) = key.namespace().filter(|_| informer.store.may_be_partly_filled()) else {
            return true;
        };
        match informer.namespace_state(namespace) {
            NamespaceState::Readable => true,
            NamespaceState::Unreadable => {
                // No list ends under the writer lock, so `filled` finds the key.
                self.parked.lock().insert(key.clone());
                false
            }
            NamespaceState::Outside if !informer.store.has_dynamic_namespaces() => true,
            NamespaceState::Outside => {
                let mut keys = self.keys.lock();
                // An object that went while it was ours is told of once, with no retry.
                if keys.get(key).is_some_and(|state| state.departed.is_some() && state.is_woken()) {
                    return true;
                }
                keys.remove(key);
                self.queue().forget(key);
                false
            }
        }
    }

    /// Waits until no key is ready or running, if this process runs any.
    pub async fn idle(&self) {
        let is_busy = || !self.queue().is_empty() || !self.running().is_empty();
        while self.context.workers.is_running() && self.has_handlers() && is_busy() {
            sleep(IDLE_POLL).await;
        }
    }
}

impl NamespaceObserver for SharedController {
    fn left(&self, namespace: &str) {
        let is_there = |key: &Key| key.namespace() == Some(namespace);
        self.parked.lock().retain(|key| !is_there(key));
        let mut keys = self.keys.lock();
        keys.retain(|key, state| !is_there(key) || state.wakes.is_some() || state.departed.is_some());
        self.queue().discard_where(is_there);
        // Those that run, or have a deletion to tell of, come up once more, and `is_in_scope` decides.
        keys.keys().filter(|key| is_there(key)).for_each(|key| self.queue().add(key.clone()));
    }

    fn filled(&self, namespace: &str) {
        let keys: Vec<_> = self.parked.lock().extract_if(|key| key.namespace() == Some(namespace)).collect();
        keys.into_iter().for_each(|key| self.queue().add_to_backlog(key));
    }
}
