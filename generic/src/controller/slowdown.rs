//! Slows down a key that keeps writing to the API server. A run that writes nothing is never delayed.
//!
//! There are two limits. First, any key gets a burst of runs that write, and then one a second. Second, a key whose
//! writes keep waking it, directly or through other keys, is in a loop, and waits longer with each *lap*, or round of
//! writes. Each write carries a [`Lineage`], which counts the laps. A run counts as a lap only if it fails or writes
//! nothing but its own status, since other writes may be real work in many steps.

use std::time::Duration;

use remuda_rest::__private::doubled;
use serde::Serialize;
use tokio::time::Instant;

use crate::cache::{Cause, Lineage, RunHistory, Writes};

/// A key may make this many writing runs at once, and after that one each [`INTERVAL`].
const BURST: u32 = 20;
const INTERVAL: Duration = Duration::from_secs(1);
/// A key that writes on every run is delayed after this many laps.
const FREE_LAPS: u32 = 6;
/// A key that writes on only some runs gets this many laps, since two keys may update each other a few times and stop.
const FREE_SHARED_LAPS: u32 = 20;
const FIRST_LAP_DELAY: Duration = Duration::from_millis(250);
const LONGEST_LAP_DELAY: Duration = Duration::from_secs(60);
/// Laps are remembered for this long after a write, because the other keys of the loop are delayed too.
const LAP_MEMORY: Duration = Duration::from_secs(300);

/// Why a key is slowed down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Slowdown {
    /// The key's status differs on every run.
    StatusLoop,
    /// The key and other keys keep waking each other with their statuses.
    SharedLoop,
    /// The key has used up its burst of runs that write.
    Writes,
}

#[derive(Default)]
pub(crate) struct RateLimiter {
    /// When the burst is available again in full.
    burst_refilled_at: Option<Instant>,
    warned: bool,
    history: RunHistory,
    /// The laps in a row with no other run between them.
    streak: u32,
    /// Whether something has woken the key since its last run began.
    woken: bool,
    warned_of_loop: bool,
}

impl RateLimiter {
    /// Counts a run that wrote. Returns true when the key is first delayed because of that.
    pub fn wrote(&mut self, now: Instant) -> bool {
        let busy_until = self.burst_refilled_at.filter(|at| *at > now);
        self.warned &= busy_until.is_some();
        self.burst_refilled_at =
            Some((busy_until.unwrap_or(now) + INTERVAL).min(now + INTERVAL * (BURST + 1)));
        !self.write_delay(now).is_zero() && !std::mem::replace(&mut self.warned, true)
    }

    /// How long a change must wait before it runs the key.
    pub fn write_delay(&self, now: Instant) -> Duration {
        self.burst_refilled_at
            .map_or(Duration::ZERO, |at| at.saturating_duration_since(now).saturating_sub(INTERVAL * BURST))
    }

    /// Notes the start of a run. A run that no change asked for starts a new lineage, unless it retries a failure.
    pub fn start(&mut self, cause: &Cause) -> RunHistory {
        let timed = matches!(cause, Cause::Backlog | Cause::Retry | Cause::Enqueued);
        if timed && !self.woken && !self.is_failing() {
            self.history.lineage = Lineage::fresh();
        }
        self.woken = false;
        self.history
    }

    pub fn end(&mut self, writes: Writes, failed: bool) {
        let RunHistory { lineage, failures } = &mut self.history;
        *failures = if failed { failures.saturating_add(1) } else { 0 };
        match writes {
            Writes::Nothing => self.streak = 0,
            Writes::OtherObjects if !failed => *lineage = Lineage::fresh(),
            Writes::OtherObjects | Writes::OwnStatus => {
                *lineage = lineage.next_lap();
                self.streak = self.streak.saturating_add(1);
            }
        }
    }

    /// Notes a wake by one of our writes with this lineage. `None` stands for any other cause.
    pub fn wake(&mut self, waker: Option<Lineage>) {
        self.history.lineage =
            waker.map_or_else(Lineage::fresh, |waker| self.history.lineage.woken_by(waker));
        self.woken = true;
    }

    /// Notes a wake by the key's own write.
    pub fn echo(&mut self) {
        self.woken = true;
    }

    pub fn is_failing(&self) -> bool {
        self.history.failures > 0
    }

    /// Whether the key is failing or slowed down.
    pub fn is_troubled(&self) -> bool {
        self.is_failing() || self.slowdown().is_some()
    }

    pub fn failures(&self) -> u32 {
        self.history.failures
    }

    /// Which limit a change that woke the key now would meet.
    pub fn slowdown(&self) -> Option<Slowdown> {
        match self.loop_delay().filter(|_| !self.is_failing()) {
            Some(_) if self.streak > FREE_LAPS => Some(Slowdown::StatusLoop),
            Some(_) => Some(Slowdown::SharedLoop),
            None => (!self.write_delay(Instant::now()).is_zero()).then_some(Slowdown::Writes),
        }
    }

    /// How long the key waits because it is in a loop.
    pub fn loop_delay(&self) -> Option<Duration> {
        let laps = self.history.lineage.laps;
        let excess =
            laps.min(self.streak).saturating_sub(FREE_LAPS).max(laps.saturating_sub(FREE_SHARED_LAPS));
        (excess > 0).then(|| doubled(FIRST_LAP_DELAY, excess).min(LONGEST_LAP_DELAY))
    }

    /// The warning to log about the key's loop. It is returned once each time that the key starts being delayed.
    pub fn loop_warning(&mut self) -> Option<&'static str> {
        let held = self.loop_delay().is_some() && !self.is_failing();
        let warned = std::mem::replace(&mut self.warned_of_loop, held);
        (held && !warned).then_some(match self.streak {
            ..=FREE_LAPS => "this key and others keep waking each other with their statuses, so it is slowed down",
            _ => "the status differs on every run, so the key is slowed down; is there a clock or a counter in it?",
        })
    }

    pub fn can_be_forgotten(&self, now: Instant) -> bool {
        let memory = if self.history.lineage.laps > 1 { LAP_MEMORY } else { Duration::ZERO };
        self.burst_refilled_at.is_none_or(|at| at + memory <= now)
    }
}

impl RunHistory {
    /// Whether the key has failed so often that `loop_delay` may be suppressing the keys that its writes wake. Those
    /// keys must run when it recovers.
    pub(super) fn is_long_failure(&self) -> bool {
        self.failures >= FREE_LAPS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a key that writes its status, and gives the lineage of the write.
    fn write(limiter: &mut RateLimiter) -> Option<Lineage> {
        let lineage = limiter.start(&Cause::Backlog).lineage.next_lap();
        limiter.end(Writes::OwnStatus, false);
        limiter.echo();
        Some(lineage)
    }

    fn rest(limiter: &mut RateLimiter) {
        limiter.start(&Cause::Backlog);
        limiter.end(Writes::Nothing, false);
    }

    #[test]
    fn a_burst_is_free_and_debt_does_not_pile_up() {
        let mut limiter = RateLimiter::default();
        let now = Instant::now();
        assert!((0..BURST).all(|_| !limiter.wrote(now) && limiter.write_delay(now).is_zero()));
        assert_eq!((0..1000).filter(|_| limiter.wrote(now)).count(), 1);
        assert_eq!(limiter.write_delay(now), INTERVAL);
        assert!(!limiter.can_be_forgotten(now) && limiter.can_be_forgotten(now + INTERVAL * (BURST + 1)));
    }

    #[test]
    fn echoes_are_held_longer_and_longer() {
        let mut limiter = RateLimiter::default();
        let mut delays = Vec::new();
        for _ in 0..20 {
            write(&mut limiter);
            delays.push(limiter.loop_delay().unwrap_or_default().as_millis());
        }
        assert_eq!((&delays[5..9], delays[19]), (&[0, 250, 500, 1000][..], 60_000));
    }

    #[test]
    fn a_ring_of_any_length_is_held_after_the_same_laps() {
        for length in [2, 50] {
            let mut ring: Vec<RateLimiter> = (0..length).map(|_| RateLimiter::default()).collect();
            let mut waker = None;
            for lap in 1..=FREE_SHARED_LAPS + 1 {
                for limiter in &mut ring {
                    limiter.wake(waker);
                    assert_eq!(limiter.loop_delay(), None, "in lap {lap}");
                    waker = write(limiter);
                    rest(limiter);
                }
            }
            ring[0].wake(waker);
            assert_eq!(ring[0].loop_delay(), Some(FIRST_LAP_DELAY));
        }
    }

    #[test]
    fn neither_a_long_chain_nor_the_key_that_sums_it_up_is_ever_held() {
        let mut chain: Vec<RateLimiter> = (0..100).map(|_| RateLimiter::default()).collect();
        let mut sum = RateLimiter::default();
        for _outside_change in 0..100 {
            let mut waker = None;
            for limiter in &mut chain {
                limiter.wake(waker);
                waker = write(limiter);
                sum.wake(waker);
                write(&mut sum);
                assert_eq!((limiter.loop_delay(), sum.loop_delay()), (None, None));
            }
        }
    }

    #[test]
    fn a_key_that_writes_on_a_timer_is_no_loop() {
        let mut limiter = RateLimiter::default();
        for _ in 0..100 {
            write(&mut limiter);
            rest(&mut limiter);
            assert_eq!(limiter.loop_delay(), None);
        }
    }
}
