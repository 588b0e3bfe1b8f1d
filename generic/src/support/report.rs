//! Logs failures that an operator must see. They go to `tracing`, or to standard error if no subscriber or logger is
//! set.

use std::{
    fmt,
    io::Write,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{Level, dispatcher, subscriber::NoSubscriber};

/// Each sort of failure may take this many lines at once, and after that one each [`INTERVAL`].
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(2);
/// The same line is not repeated within this time, so that one noisy key leaves room for the others.
const REPEAT: Duration = Duration::from_secs(30);

/// `report!(LEVEL, subject, { fields, }, message)` logs an event. On standard error, `subject` is printed in place of
/// the fields. Each call site has its own rate limit, so that one sort of failure cannot hide another.
macro_rules! report {
    ($level:ident, $subject:expr, { $($fields:tt)* }, $($message:tt)+) => {{
        tracing::event!(tracing::Level::$level, $($fields)* $($message)+);
        if $crate::support::report::is_unheard(tracing::Level::$level) {
            static THROTTLE: $crate::support::report::Throttle = $crate::support::report::Throttle::new();
            THROTTLE.print(format!("{} {}: {}", tracing::Level::$level, $subject, format_args!($($message)+)));
        }
    }};
}
pub(crate) use report;

/// [`report!`] about one object: `report_key!(LEVEL, resource, key, message)`.
macro_rules! report_key {
    ($level:ident, $resource:expr, $key:expr, $($message:tt)+) => {{
        let (kind, key) = ($resource.api().kind.as_str(), &$key);
        $crate::support::report!($level, format_args!("{kind} {key}"), { kind, %key, }, $($message)+)
    }};
}
pub(crate) use report_key;

/// Reports a fault that keeps the program from working. If nothing listens to `tracing` it goes to standard error,
/// since the program would otherwise wait in silence. The caller's own backoff bounds the rate.
pub fn announce(message: fmt::Arguments<'_>) {
    tracing::warn!("{message}");
    if is_unheard(Level::WARN) {
        print(format!("{message}\n"));
    }
}

/// Whether an error or a warning from this thread reaches neither a subscriber nor a `log` logger.
pub(crate) fn is_unheard(level: Level) -> bool {
    // `has_been_set` also holds for a subscriber that has ended, or that serves another thread. It tells only whether
    // `tracing` still passes events on to `log`.
    let level = if level == Level::ERROR { log::Level::Error } else { log::Level::Warn };
    let logged = !dispatcher::has_been_set() && level <= log::max_level();
    !logged && dispatcher::get_default(|current| current.is::<NoSubscriber>())
}

fn print(line: String) {
    drop(std::io::stderr().write_all(line.as_bytes()));
}

/// Bounds the lines that one sort of failure prints.
pub(crate) struct Throttle(Mutex<Printed>);

struct Printed {
    /// When the burst is available again in full.
    burst_refilled_at: Option<Instant>,
    /// The lines of the last [`REPEAT`]. The rate bounds their number.
    recent: Vec<(String, Instant)>,
    left_out: u64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self(Mutex::new(Printed { burst_refilled_at: None, recent: Vec::new(), left_out: 0 }))
    }

    pub fn print(&self, line: String) {
        match self.admit(&line, Instant::now()) {
            None => {}
            Some(0) => print(format!("{line}\n")),
            Some(more) => print(format!("{line} ({more} more left out; a tracing subscriber gets all)\n")),
        }
    }

    /// If `line` may be printed, tells how many were left out before it.
    fn admit(&self, line: &str, now: Instant) -> Option<u64> {
        let mut printed = self.0.lock();
        printed.recent.retain(|(_, at)| now < *at + REPEAT);
        let burst_refilled_at = printed.burst_refilled_at.map_or(now, |at| at.max(now)) + INTERVAL;
        if burst_refilled_at > now + INTERVAL * BURST || printed.recent.iter().any(|(seen, _)| seen == line) {
            printed.left_out += 1;
            return None;
        }
        printed.burst_refilled_at = Some(burst_refilled_at);
        printed.recent.push((line.to_owned(), now));
        Some(std::mem::take(&mut printed.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_the_burst_and_then_counted() {
        let throttle = Throttle::new();
        let now = Instant::now();
        assert_eq!((0..1000).filter_map(|line| throttle.admit(&line.to_string(), now)).count(), 10);
        assert_eq!(throttle.admit("later", now + INTERVAL), Some(990));
        assert_eq!(throttle.admit("too soon", now + INTERVAL), None);
    }

    #[test]
    fn a_repeated_line_leaves_room_for_another() {
        let throttle = Throttle::new();
        let now = Instant::now();
        assert_eq!((0..1000).filter_map(|_| throttle.admit("same", now)).count(), 1);
        assert_eq!(throttle.admit("other", now), Some(999));
        assert_eq!(throttle.admit("same", now + REPEAT), Some(0));
    }
}
