//! What a leader election needs of a factory. `remuda-operator` has one that is built on these.

use futures::future::{BoxFuture, join_all};

use super::{Core, SharedControllerFactory};
use crate::{Handover, NotReady, RunError};

impl SharedControllerFactory {
    /// Asks `allows` before each handler or [leader's task](crate::When::Leading) starts, and before it resumes from an `await`. The first no
    /// cancels them all and ends [`run`](Self::run). It must be quick. A factory takes one fence.
    ///
    /// A timer that calls [`abort`](Self::abort) is not enough: when a frozen process wakes, handlers may run first.
    pub fn fence(&self, allows: impl Fn() -> bool + Send + Sync + 'static) -> Result<(), RunError> {
        if self.core.context.workers.set_fence(Box::new(allows)) { Ok(()) } else { Err(RunError::AlreadyRan) }
    }

    /// Waits until the running caches show all that anybody wrote before this call.
    ///
    /// Fails if one that holds older data is still failing after [`Timeouts::request`](crate::Timeouts::request).
    pub async fn catch_up(&self) -> Result<(), NotReady> {
        self.take_over(&Handover::unknown()).await
    }

    /// Like [`catch_up`](Self::catch_up), for only what `handover` covers. After another factory's
    /// [`handover`](Self::handover), a cache whose watch does not lag needs no request.
    pub async fn take_over(&self, handover: &Handover) -> Result<(), NotReady> {
        self.core.catch_up_with(handover).await
    }

    /// Covers all that the caches have shown so far, and so all that was written through this factory. A factory with a
    /// [`fence`](Self::fence) still has one after [`run`](Self::run).
    pub async fn handover(&self) -> Handover {
        match self.core.last_handover.get() {
            Some(last) => last.clone(),
            None => self.core.handover().await,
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

impl Core {
    fn catch_up_with<'a>(&'a self, handover: &'a Handover) -> BoxFuture<'a, Result<(), NotReady>> {
        Box::pin(async move {
            let informers = self.kinds.wanted(|_| self.context.caches.is_running());
            let outcomes = join_all(informers.iter().map(|informer| informer.catch_up(handover))).await;
            let causes: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
            if causes.is_empty() { Ok(()) } else { Err(NotReady(causes)) }
        })
    }

    fn handover(&self) -> BoxFuture<'_, Handover> {
        Box::pin(async move {
            // A cache that has stopped has missed the writes since.
            let informers = self.kinds.wanted(|informer| !informer.is_stopped());
            let extents = join_all(informers.iter().map(|informer| informer.extents())).await;
            Handover::of(extents.into_iter().flatten())
        })
    }

    pub(super) async fn keep_last_handover(&self) {
        if self.context.workers.is_fenced() {
            let handover = self.handover().await;
            self.last_handover.get_or_init(|| handover);
        }
    }
}
