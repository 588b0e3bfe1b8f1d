//! A second controller on a kind's informer, whose keys another factory runs.
//!
//! It shares the watch and the cache, and has a queue, a chain and workers of its own. So however slow its handlers
//! are, they hold up no other controller of the kind.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Registration, context::Context, registration::Guard};

pub(crate) struct Guest {
    /// The factory that starts, fences, drains and counts the runs.
    pub context: Arc<Context>,
    /// Makes a handler's name this controller's own, so that its finalizer and its set are no other's.
    pub rename: Box<dyn Fn(&str) -> String + Send + Sync>,
    /// What the controller has added to the informer, which outlives it. None is dropped under the lock.
    parts: Mutex<Vec<Guard>>,
}

impl Guest {
    pub fn new(context: Arc<Context>, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self { context, rename: Box::new(rename), parts: Mutex::default() }
    }

    /// Has `part` unregistered when the guest leaves, or now if its factory has stopped.
    pub(super) fn own(&self, part: Registration) {
        self.parts.lock().push(part.guard());
        // The factory stops before its guests leave, so this or that call drops the part.
        if self.has_stopped() {
            self.leave();
        }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.context.caches.is_cancelled()
    }

    pub(super) fn leave(&self) {
        let _parts = std::mem::take(&mut *self.parts.lock());
    }
}
