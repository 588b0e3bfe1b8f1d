//! How a controller treats its keys while namespaces enter and leave the set that it watches, or cannot be read.
//!
//! A key runs only while its namespace is readable. Otherwise a handler could mistake an unlisted object for a deleted
//! one. A key that has to wait for its namespace is *parked*.

use std::time::Duration;

use futures::future::join_all;
use remuda_rest::Key;
use tokio::time::{sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::SharedController;
use crate::cache::{Cause, NamespaceObserver, NamespaceState};

const IDLE_POLL: Duration = Duration::from_millis(50);

impl SharedController {
    /// Waits until a worker may take keys, or the informer has stopped. The worker holds the token for as long as it
    /// works.
    pub(super) async fn wait_until_ready_to_work(&self) -> TaskTrackerToken {
        let informer = &self.informer;
        // The token is taken before the check for a stop, so the kind's next controller waits for every worker that
        // gets a key.
        let turn = self.workers.token();
        let predecessors = join_all(self.predecessors.iter().map(|workers| workers.wait()));
        drop(timeout(informer.context.options.timeouts.stuck, predecessors).await);
        informer.wait_until(|informer| informer.is_open() || informer.is_stopped()).await;
        turn
    }

    /// Whether a wake is for a namespace outside the scope. That happens when a related object points there.
    pub(super) fn is_outside_scope(&self, key: &Key, cause: &Cause) -> bool {
        let informer = &self.informer;
        let is_outside = |namespace: &str| {
            !informer.store.covers(namespace)
                && informer.namespace_state(namespace) == NamespaceState::Outside
        };
        *cause != Cause::Enqueued
            && key.namespace().is_some_and(is_outside)
            // The deletion of a namespace's last objects arrives after the namespace has left, and must still be
            // handled.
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
                // No list is committed while the writer lock is held, so the next call of `filled` finds this key.
                self.parked.lock().insert(key.clone());
                false
            }
            NamespaceState::Outside if !informer.store.has_dynamic_namespaces() => true,
            NamespaceState::Outside => {
                let mut keys = self.keys.lock();
                // An object that was deleted while it was in scope gets one run, with no retry.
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
        // Keys that are running, or have a deletion to handle, are queued once more. `is_in_scope` then decides about
        // them.
        keys.keys().filter(|key| is_there(key)).for_each(|key| self.queue().add(key.clone()));
    }

    fn filled(&self, namespace: &str) {
        let keys: Vec<_> = self.parked.lock().extract_if(|key| key.namespace() == Some(namespace)).collect();
        keys.into_iter().for_each(|key| self.queue().add_to_backlog(key));
    }
}
