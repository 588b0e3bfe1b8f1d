//! Lets code that may run before the caches are filled wait for just those that it reads.

use std::{cell::Cell, sync::Arc};

use tokio::time::{Instant, timeout_at};

use crate::{CacheError, cache::SharedInformer};

tokio::task_local! {
    static UNFILLED: Cell<Option<FailedRead>>;
}

struct FailedRead {
    informer: Arc<SharedInformer>,
    /// Whether the same read would work now. It may need only one of the cache's namespaces.
    probe: Box<dyn Fn() -> Result<(), CacheError> + Send + Sync>,
}

fn may_pass(informer: &SharedInformer, error: &CacheError) -> bool {
    matches!(error, CacheError::NotFilled { .. } | CacheError::Failing { .. }) && !informer.is_unserved()
}

/// Notes a read that `informer` could not answer.
pub(super) fn note(
    informer: &Arc<SharedInformer>,
    error: &CacheError,
    probe: impl Fn() -> Result<(), CacheError> + Send + Sync + 'static,
) {
    if may_pass(informer, error) {
        let read = || FailedRead { informer: informer.clone(), probe: Box::new(probe) };
        // Outside `once_filled` nobody asks.
        let _ = UNFILLED.try_with(|unfilled| unfilled.set(Some(read())));
    }
}

/// The result of the first call of `attempt` that read no unfilled cache, whatever the others made of that error.
pub async fn once_filled<Fut: Future>(
    deadline: Instant,
    mut attempt: impl FnMut() -> Fut,
) -> Result<Fut::Output, CacheError> {
    loop {
        let watched = async { (attempt().await, UNFILLED.with(Cell::take)) };
        let (output, unfilled) = UNFILLED.scope(Cell::new(None), watched).await;
        let Some(FailedRead { informer, probe }) = unfilled else { return Ok(output) };
        let is_over = |informer: &SharedInformer| !probe().is_err_and(|error| may_pass(informer, &error));
        if timeout_at(deadline, informer.wait_until(is_over)).await.is_err() {
            probe()?;
        }
    }
}
