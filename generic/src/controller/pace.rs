//! Slows down a key that keeps writing. Runs that write nothing are never held.

use std::time::Duration;

use tokio::time::Instant;

use crate::queue::doubled;

/// A key may make this many writing runs at once, and after that one each [`INTERVAL`].
const BURST: u32 = 20;
const INTERVAL: Duration = Duration::from_secs(1);
/// A key may run this many times in a row on nothing but its own status writes before it is held.
const FREE_ECHOES: u32 = 6;
const FIRST_ECHO_DELAY: Duration = Duration::from_millis(250);
const LONGEST_ECHO_DELAY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Pace {
    /// When the burst is available again in full.
    rested_at: Option<Instant>,
    warned: bool,
    echoes: u32,
}

impl Pace {
    /// Counts a run that wrote. True the first time that this holds the key.
    pub fn wrote(&mut self, now: Instant) -> bool {
        let busy_until = self.rested_at.filter(|at| *at > now);
        self.warned &= busy_until.is_some();
        self.rested_at = Some((busy_until.unwrap_or(now) + INTERVAL).min(now + INTERVAL * (BURST + 1)));
        !self.hold(now).is_zero() && !std::mem::replace(&mut self.warned, true)
    }

    /// How long a change must wait before it runs the key.
    pub fn hold(&self, now: Instant) -> Duration {
        self.rested_at
            .map_or(Duration::ZERO, |at| at.saturating_duration_since(now).saturating_sub(INTERVAL * BURST))
    }

    /// Counts a run that wrote only its status and is due again only for that. Gives the delay, and whether it is the first.
    pub fn echoed(&mut self) -> (Duration, bool) {
        self.echoes = self.echoes.saturating_add(1);
        match self.echoes.saturating_sub(FREE_ECHOES) {
            0 => (Duration::ZERO, false),
            held => (doubled(FIRST_ECHO_DELAY, held).min(LONGEST_ECHO_DELAY), held == 1),
        }
    }

    pub fn end_echoes(&mut self) {
        self.echoes = 0;
    }

    pub fn is_at_rest(&self, now: Instant) -> bool {
        self.echoes == 0 && self.rested_at.is_none_or(|at| at <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_and_debt_does_not_pile_up() {
        let (mut pace, now) = (Pace::default(), Instant::now());
        assert!((0..BURST).all(|_| !pace.wrote(now) && pace.hold(now).is_zero()));
        assert_eq!((0..1000).filter(|_| pace.wrote(now)).count(), 1);
        assert_eq!(pace.hold(now), INTERVAL);
        assert!(!pace.is_at_rest(now) && pace.is_at_rest(now + INTERVAL * (BURST + 1)));
    }

    #[test]
    fn echoes_are_held_longer_and_longer() {
        let mut pace = Pace::default();
        let delays: Vec<_> = (0..20).map(|_| pace.echoed().0.as_millis()).collect();
        assert_eq!((&delays[5..9], delays[19]), (&[0, 250, 500, 1000][..], 60_000));
    }
}
