//! The two ways in which anything is tried again: after a wait that doubles, and at once after a conflict.

use std::time::Duration;

use crate::Result;

/// Another writer that wins this often in a row is not going to stop.
const MOST_ATTEMPTS: u32 = 10;

/// `first`, doubled for each failure after the first.
pub fn doubled(first: Duration, failures: u32) -> Duration {
    first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)))
}

/// Calls `attempt` until it ends in anything but a conflict, at most 10 times. Each call must read the object afresh.
pub async fn retry_on_conflict<T, Fut>(mut attempt: impl FnMut() -> Fut) -> Result<T>
where
    Fut: Future<Output = Result<T>>,
{
    for _ in 1..MOST_ATTEMPTS {
        match attempt().await {
            Err(error) if error.is_conflict() => {}
            ended => return ended,
        }
    }
    attempt().await
}
