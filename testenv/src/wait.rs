//! Polling and deadlines, for tests and for this crate's own waits.

use std::time::Duration;

use crate::{Error, Result};

pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

/// Polls `check` until it returns a value, for at most 30 seconds. `what` names the wait in the error.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> Result<T> {
    eventually_within(DEADLINE, what, check).await
}

/// Polls `check` until it returns a value, for at most `deadline`, even if one call of `check` never returns.
pub async fn eventually_within<T>(
    deadline: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Option<T>,
) -> Result<T> {
    within(deadline, what, async {
        let mut backoff = Backoff::default();
        loop {
            if let Some(value) = check().await {
                return value;
            }
            backoff.wait().await;
        }
    })
    .await
}

pub(crate) async fn within<T>(deadline: Duration, what: &str, work: impl Future<Output = T>) -> Result<T> {
    let timeout = |_| Error::Timeout { what: what.to_owned(), waited: deadline };
    tokio::time::timeout(deadline, work).await.map_err(timeout)
}

/// The pause between two polls. It starts short, because most waits are short.
#[derive(Default)]
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub(crate) async fn wait(&mut self) {
        self.0 = (self.0 * 2).clamp(Duration::from_millis(5), Duration::from_millis(100));
        tokio::time::sleep(self.0).await;
    }
}
