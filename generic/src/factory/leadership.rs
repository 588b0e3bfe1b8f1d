//! What a leader election needs of a factory: a way to stop handlers at once, and caches that are current at a handover.

use futures::future::{BoxFuture, join_all};

use super::SharedControllerFactory;
use crate::{NotReady, RunError, cache::Handover};

impl SharedControllerFactory {
    /// Waits until the running caches show everything that anybody wrote before this call.
    ///
    /// Fails if a cache that holds older data is still failing after [`Timeouts::request`](crate::Timeouts::request).
    pub async fn catch_up(&self) -> Result<(), NotReady> {
        self.take_over(&Handover::unknown()).await
    }
}

/// The calls on which `remuda-operator` builds its election and its sharding.
pub trait Leadership {
    /// Asks `allows` before each handler or [leader's task](crate::When::Leading) starts, and before it resumes from an
    /// `await`. The first `false` cancels them all, and ends the factory's `run`. `allows` must be quick. A factory
    /// takes one fence.
    ///
    /// A timer that calls `abort` would not be enough: when a frozen process wakes, handlers may run before the timer.
    fn fence(&self, allows: impl Fn() -> bool + Send + Sync + 'static) -> Result<(), RunError>;

    /// Like `catch_up`, for only the writes that `handover` covers. A cache whose watch does not lag then needs no request.
    fn take_over<'a>(&'a self, handover: &'a Handover) -> BoxFuture<'a, Result<(), NotReady>>;

    /// A record of all that the caches have shown so far, which includes all that was written through this factory. A
    /// factory with a fence can still give it after its `run` has ended.
    fn handover(&self) -> BoxFuture<'_, Handover>;

    /// Waits until the factory has shut down or was aborted.
    fn stopped(&self) -> impl Future<Output = ()> + Send;

    /// Whether no handler was cancelled. A cancelled handler may still block its thread, or have a request under way.
    fn is_drained(&self) -> bool;
}

impl Leadership for SharedControllerFactory {
    fn fence(&self, allows: impl Fn() -> bool + Send + Sync + 'static) -> Result<(), RunError> {
        if self.core.context.workers.set_fence(Box::new(allows)) { Ok(()) } else { Err(RunError::AlreadyRan) }
    }

    fn take_over<'a>(&'a self, handover: &'a Handover) -> BoxFuture<'a, Result<(), NotReady>> {
        Box::pin(async move {
            let informers = self.core.kinds.wanted(|_| self.core.context.caches.is_running());
            let outcomes = join_all(informers.iter().map(|informer| informer.catch_up(handover))).await;
            let causes: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
            if causes.is_empty() { Ok(()) } else { Err(NotReady(causes)) }
        })
    }

    fn handover(&self) -> BoxFuture<'_, Handover> {
        Box::pin(async move {
            if let Some(last) = self.core.last_handover.get() {
                return last.clone();
            }
            // A cache that has stopped has missed the writes since then.
            let informers = self.core.kinds.wanted(|informer| !informer.is_stopped());
            let versions = join_all(informers.iter().map(|informer| informer.required_versions())).await;
            Handover::of(versions.into_iter().flatten())
        })
    }

    fn stopped(&self) -> impl Future<Output = ()> + Send {
        self.core.context.caches.cancelled()
    }

    fn is_drained(&self) -> bool {
        self.core.context.workers.all_finished()
    }
}
