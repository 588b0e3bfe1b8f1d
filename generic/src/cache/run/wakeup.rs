//! How tracking reaches the controller that a key belongs to.

use std::sync::{Arc, Weak};

use remuda_rest::Key;

use super::Trigger;
use crate::cache::Entry;

/// Whatever runs keys. Tracking holds it weakly, so that a subscription keeps no controller alive.
pub(crate) trait KeyRunner: Send + Sync {
    /// Runs `key` because of `trigger`, which may prove to be a write of ours.
    fn wake(self: Arc<Self>, key: Key, trigger: &Trigger);

    /// Runs `key` as somebody else's change would.
    fn wake_from_outside(&self, key: Key, trigger: Trigger);

    /// What its cache holds for `key`.
    fn cached(&self, key: &Key) -> Option<Arc<Entry>>;

    /// Whether its namespaces come and go, and this one is not among them.
    fn has_left(&self, _namespace: &str) -> bool {
        false
    }
}

pub(crate) fn wake_all(keys: Vec<(Weak<dyn KeyRunner>, Key)>, trigger: &Trigger) {
    for (controller, key) in keys {
        if let Some(controller) = controller.upgrade() {
            controller.wake(key, trigger);
        }
    }
}

/// A wake that is kept for later.
pub(crate) struct Wakeup {
    pub controller: Weak<dyn KeyRunner>,
    pub key: Key,
    pub trigger: Trigger,
}

impl Wakeup {
    pub fn as_outside_cause(&self) {
        if let Some(controller) = self.controller.upgrade() {
            controller.wake_from_outside(self.key.clone(), self.trigger.clone());
        }
    }
}
