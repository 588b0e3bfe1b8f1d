//! Exponential backoff for polling something that no cache shows, such as the contents of a kept Namespace.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_DELAY: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub(crate) struct Recheck {
    delay: Duration,
    due: Instant,
}

impl Recheck {
    /// Schedules the next check after one that was just made. The delay doubles, unless that check was early.
    pub fn after(last: Option<Self>) -> Self {
        let delay = match last {
            Some(early) if !early.is_due() => return early,
            Some(last) => (last.delay * 2).min(LONGEST_DELAY),
            None => FIRST_DELAY,
        };
        Self { delay, due: Instant::now() + delay }
    }

    pub fn time_left(self) -> Duration {
        self.due.saturating_duration_since(Instant::now())
    }

    pub fn is_due(self) -> bool {
        self.time_left().is_zero()
    }
}
