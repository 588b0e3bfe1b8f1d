//! Lets code that may run before the caches are filled wait for just those that it reads.

use std::{cell::Cell, sync::Arc};

use tokio::time::{Instant, timeout_at};

use crate::{CacheError, informer::SharedInformer};

tokio::task_local! {
    static UNFILLED: Cell<Option<Arc<SharedInformer>>>;
}

fn is_on_its_way(informer: &SharedInformer) -> bool {
    !informer.is_unserved()
        && matches!(informer.readable(), Err(CacheError::NotFilled { .. } | CacheError::Failing { .. }))
}

/// Notes a read that `informer` could not answer.
pub(super) fn note(informer: &Arc<SharedInformer>) {
    if is_on_its_way(informer) {
        // Outside `once_filled` nobody asks.
        let _ = UNFILLED.try_with(|unfilled| unfilled.set(Some(informer.clone())));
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
        let Some(informer) = unfilled else { return Ok(output) };
        if timeout_at(deadline, informer.wait_until(|informer| !is_on_its_way(informer))).await.is_err() {
            informer.readable()?;
        }
    }
}
