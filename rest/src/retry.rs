//! Retry helpers that all crates share: exponential backoff, and repeating a read-modify-write after a conflict.

use std::time::Duration;

use crate::Result;

/// After this many conflicts in a row, the other writer is unlikely to stop.
const MOST_ATTEMPTS: u32 = 10;

/// `first`, doubled for each failure after the first.
pub fn doubled(first: Duration, failures: u32) -> Duration {
    first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)))
}

/// Calls `attempt` until its result is not a conflict, at most 10 times. Each call must read the object again.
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
