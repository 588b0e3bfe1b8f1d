//! Passes an `enqueue` of another replica's key on to its owner.
//!
//! What a cache's listeners and event handlers enqueue is not passed on, since the owner's do the same.

use std::sync::Arc;

use remuda_rest::Key;

use super::SharedController;
use crate::{
    division::{Referral, runs_everywhere},
    metrics::resource_label,
    run::{Cause, Trigger},
};

impl SharedController {
    /// Whether an `enqueue` of `key` that is made now must be passed on. `None` stands for every key.
    pub(super) fn must_refer(&self, key: Option<&Key>) -> bool {
        self.division().is_some_and(|division| key.is_none_or(|key| !division.owns(key)))
            // Until then, every key is yet to be queued.
            && self.context().working.is_open()
            && Trigger::current().cause == Cause::Enqueued
            && !runs_everywhere()
    }

    pub(super) fn refer(&self, key: Option<&Key>) {
        if let Some(division) = self.division() {
            division.refer(Referral(resource_label(&self.informer.resource), key.map(Key::to_string)));
        }
    }

    /// Queues a key, or with `None` all, on whichever replica owns it.
    pub fn enqueue(self: &Arc<Self>, key: Option<Key>) {
        if self.must_refer(key.as_ref()) {
            self.refer(key.as_ref());
        }
        match key {
            Some(key) => self.wake(key, &Trigger::current()),
            None => self.wake_everything(),
        }
    }

    /// Queues those of other replicas' referrals that are ours.
    pub fn take_referrals(self: &Arc<Self>, referrals: &[Referral]) {
        if !self.has_handlers() {
            return;
        }
        let label = resource_label(&self.informer.resource);
        for Referral(_, key) in referrals.iter().filter(|referral| referral.0 == label) {
            match key.as_deref().map(str::parse) {
                Some(Ok(key)) => self.wake(key, &Cause::Enqueued.into()),
                Some(Err(_)) => {}
                None => self.wake_everything(),
            }
        }
    }
}
