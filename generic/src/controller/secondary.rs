//! A secondary controller: a second controller on a kind's informer, whose keys another factory runs.
//!
//! It shares the watch and the cache with the kind's own controller, and has its own queue, handlers and workers. So however
//! slow its handlers are, they hold up no other controller of the kind.

use std::sync::Arc;

use parking_lot::Mutex;

use super::ControllerContext;
use crate::support::Guard;

pub(crate) struct Secondary {
    /// The context of the factory that owns the informer.
    pub home: Arc<ControllerContext>,
    /// Makes a handler's name unique to this controller, so that it has its own finalizer and its own set of children.
    pub rename: Box<dyn Fn(&str) -> String + Send + Sync>,
    /// What the controller has added to the informer, which outlives the controller. None is dropped under the lock.
    pub parts: Mutex<Vec<Guard>>,
}

impl Secondary {
    pub(super) fn detach(&self) {
        let _parts = std::mem::take(&mut *self.parts.lock());
    }
}
