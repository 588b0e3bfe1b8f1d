//! What a leader election needs of a factory. `remuda-operator` has one that is built on these.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use super::SharedControllerFactory;
use crate::{NotReady, RunError};

impl SharedControllerFactory {
    /// Asks `allows` before each handler or [leader's task](crate::When::Leading) starts, and before it resumes from an `await`. The first no
    /// cancels them all and ends [`run`](Self::run). It must be quick. A factory takes one fence.
    ///
    /// A timer that calls [`abort`](Self::abort) is not enough: when a frozen process wakes, handlers may run first.
    pub fn fence(&self, allows: impl Fn() -> bool + Send + Sync + 'static) -> Result<(), RunError> {
        if self.core.context.workers.set_fence(Box::new(allows)) { Ok(()) } else { Err(RunError::AlreadyRan) }
    }

    /// Waits until the running caches show all that anybody wrote before this call, which takes one list of each.
    ///
    /// Fails if one that holds older data still cannot be listed after [`Timeouts::request`](crate::Timeouts::request).
    pub async fn catch_up(&self) -> Result<(), NotReady> {
        let context = &self.core.context;
        let informers = self.core.kinds.wanted(|_| context.caches.is_running());
        let asked: Vec<_> = informers.iter().map(|informer| (informer, informer.request_lists())).collect();
        let patience = context.options.timeouts.request.max(Duration::from_millis(10));
        loop {
            let waits = asked
                .iter()
                .map(|(informer, at)| informer.wait_until(|informer| informer.has_caught_up(*at)));
            if timeout(patience, join_all(waits)).await.is_ok() {
                return Ok(());
            }
            let behind = asked.iter().filter(|(informer, at)| !informer.has_caught_up(*at));
            let causes: Vec<_> = behind
                .filter(|(informer, _)| informer.store.is_filled())
                .filter_map(|(informer, _)| informer.readiness().err())
                .collect();
            if !causes.is_empty() {
                return Err(NotReady(causes));
            }
        }
    }

    /// Waits until the factory has shut down or was aborted.
    pub async fn stopped(&self) {
        self.core.context.caches.cancelled().await;
    }

    /// Whether handlers never started, or were all let finish. A cancelled one may still block its thread, or have a
    /// request on its way.
    pub fn is_drained(&self) -> bool {
        self.core.context.workers.all_finished()
    }
}
