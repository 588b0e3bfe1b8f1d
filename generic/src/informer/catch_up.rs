//! Brings a cache up to the present, however far its watch lags.
//!
//! A quiet watch gives no sign of how far it has come, so only a new list can prove that nothing is missing.

use super::SharedInformer;
use crate::store::Moment;

impl SharedInformer {
    /// Asks each source to list again. Any list that begins after the returned moment answers the request.
    pub fn request_lists(&self) -> Moment {
        let asked = self.store.now();
        self.store.sources().iter().for_each(|source| self.request_list(source));
        asked
    }

    /// Whether no read can be answered from before `asked`. A failing cache that was never filled answers no read, and
    /// a kind that is not served has no objects.
    pub fn has_caught_up(&self, asked: Moment) -> bool {
        let is_current = |source| {
            self.store.has_listed_since(source, asked)
                || self.is_set_aside(source)
                || self.health.borrow().get(source).is_some_and(|problem| problem.is_not_served())
        };
        self.is_stopped() || self.store.sources().iter().all(is_current)
    }
}
