//! The delays that grow from one pass of a set to the next.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_DELAY: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_secs(600);

/// Exponential backoff for polling something that no cache shows, such as the contents of a kept Namespace.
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

/// This many repairs in a row are made without delay.
const FREE_REPAIRS: u32 = 10;
/// A repair that lasts this long resets the count. It is also the longest delay.
const QUIET_PERIOD: Duration = Duration::from_secs(60);

/// Counts the consecutive repairs of one child to the same desired value. It slows apply down when another writer keeps
/// undoing them, so that the two do not loop.
#[derive(Debug, Clone, Default)]
pub(crate) struct RepairBackoff {
    repairs: u32,
    last_repair: Option<Instant>,
    /// The last repair was undone within [`QUIET_PERIOD`], so time spent waiting since does not reset the count.
    undone: bool,
}

impl RepairBackoff {
    /// Call this when a repair is needed. Returns how long it has to be delayed, if at all.
    pub fn wait(&mut self) -> Option<Duration> {
        let since = self.last_repair?.elapsed();
        if !self.undone && since >= QUIET_PERIOD {
            self.repairs = 0;
        }
        self.undone = true;
        let excess = self.repairs.checked_sub(FREE_REPAIRS)?;
        let delay = Duration::from_secs(1 << excess.min(6)).min(QUIET_PERIOD);
        delay.checked_sub(since).filter(|wait| !wait.is_zero())
    }

    pub fn repaired(&mut self) {
        self.repairs = self.repairs.saturating_add(1);
        self.last_repair = Some(Instant::now());
        self.undone = false;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn waits_grow_while_each_repair_is_undone_and_end_with_the_fight() {
        let mut backoff = RepairBackoff::default();
        let mut waits = Vec::new();
        for _ in 0..18 {
            let wait = backoff.wait().unwrap_or_default();
            advance(wait).await;
            assert_eq!(backoff.wait(), None);
            backoff.repaired();
            waits.push(wait.as_secs());
        }
        assert_eq!(waits[9..], [0, 1, 2, 4, 8, 16, 32, 60, 60]);
        advance(QUIET_PERIOD).await;
        assert_eq!(backoff.wait(), None);
        backoff.repaired();
        assert_eq!(backoff.wait(), None);
    }
}
