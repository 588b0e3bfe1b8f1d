//! Tells a watch that has gone silent from one that has nothing to say, with as few requests as its path allows.
//!
//! - Once the server has sent a watch anything, it sends a bookmark each minute. Before that it may send none.
//! - Until then pings show that its connection is alive, and our own writes that an event is due.
//! - Where neither helps, watches are *brief*, and the server's ending each on time is the sign of life.

use std::time::Duration;

use crate::{Timeouts, wire::Watch};

const LONGEST_LIFE: Duration = Duration::from_secs(43_200);

/// What the watches of one source have shown of their path.
#[derive(Default)]
pub(super) struct Vigil {
    needs_brief: bool,
    /// The last watch was given up.
    gave_up: bool,
}

impl Vigil {
    /// How long the next watch is to last.
    pub fn lifetime(&self, timeouts: &Timeouts) -> Duration {
        let longest = if self.needs_brief { timeouts.brief_watch() } else { timeouts.watch };
        let seconds = longest.min(LONGEST_LIFE).mul_f64(1.0 - fastrand::f64() / 4.0).as_secs();
        Duration::from_secs(seconds.max(1))
    }

    /// Notes that `watch` has ended without being given up.
    pub fn note_end(&mut self, watch: &Watch, heard: bool) {
        *self = Self { needs_brief: !heard && !watch.is_pinged(), gave_up: false };
    }

    /// Notes that a watch was given up. False if it was the second in a row, which no quiet server explains.
    pub fn excuses_silence(&mut self, heard: bool) -> bool {
        let is_excused = heard || !self.gave_up;
        *self = Self { needs_brief: true, gave_up: true };
        is_excused
    }
}
