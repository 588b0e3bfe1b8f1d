//! Tells a dead watch from a watch that has no events to send, with as few requests as possible.
//!
//! - After the first event of a watch, the API server sends a bookmark every minute. Before that it may send none.
//! - Until that first event, HTTP/2 pings show that the connection is alive.
//! - Without pings, the reflector asks for *brief* watches. A brief watch that ends on time shows that the server is there.

use std::time::Duration;

use crate::Timeouts;

const LONGEST_WATCH: Duration = Duration::from_secs(43_200);

/// What the last watch showed about the connection to the server.
#[derive(Default)]
pub(super) struct WatchLiveness {
    needs_brief_watch: bool,
    last_timed_out: bool,
}

impl WatchLiveness {
    /// The `timeoutSeconds` of the next watch. `jitter` is between 0 and 1.
    pub fn next_lifetime(&self, timeouts: &Timeouts, jitter: f64) -> Duration {
        let longest = if self.needs_brief_watch { timeouts.brief_watch() } else { timeouts.watch };
        Duration::from_secs(longest.min(LONGEST_WATCH).mul_f64(1.0 - jitter / 4.0).as_secs().max(1))
    }

    /// Notes a watch that ended without a timeout.
    pub fn note_end(&mut self, is_pinged: bool, had_events: bool) {
        *self = Self { needs_brief_watch: !had_events && !is_pinged, last_timed_out: false };
    }

    /// Notes a timeout, and tells whether a quiet server can explain it. It cannot explain two silent watches in a row.
    pub fn note_timeout(&mut self, had_events: bool) -> bool {
        let is_explained = had_events || !self.last_timed_out;
        *self = Self { needs_brief_watch: true, last_timed_out: true };
        is_explained
    }
}
