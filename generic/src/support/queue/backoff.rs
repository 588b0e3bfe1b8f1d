//! How long a failed key waits.

use std::{sync::Arc, time::Duration};

use remuda_rest::__private::doubled;

use crate::support::{guarded, opaque_debug};

/// How long a key waits after a number of failures in a row.
///
/// The default is Go wrangler's: 5 ms, doubling up to the 13th failure, then 30 s, and 2 min from the 31st.
#[derive(Clone)]
pub struct Backoff(Arc<dyn Fn(u32) -> Duration + Send + Sync>);

impl Backoff {
    /// Waits `first`, and twice as long after each further failure, up to `longest`.
    pub fn exponential(first: Duration, longest: Duration) -> Self {
        Self::from_fn(move |failures| doubled(first, failures).min(longest))
    }

    /// Waits what `delay` says for the number of failures, which starts at 1. If it panics, the wait is 2 min.
    pub fn from_fn(delay: impl Fn(u32) -> Duration + Send + Sync + 'static) -> Self {
        Self(Arc::new(delay))
    }

    /// The wait after `failures` failures.
    pub fn delay(&self, failures: u32) -> Duration {
        guarded(|| Ok((self.0)(failures))).unwrap_or(Duration::from_secs(120))
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::from_fn(|failures| match failures {
            ..=13 => doubled(Duration::from_millis(5), failures),
            14..=30 => Duration::from_secs(30),
            _ => Duration::from_secs(120),
        })
    }
}

opaque_debug!(Backoff);

/// `delay` with up to a tenth added at random, and at most `most`.
pub(crate) fn jittered(delay: Duration, most: Duration) -> Duration {
    delay.saturating_add((delay / 10).min(most).mul_f64(fastrand::f64()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_follows_wrangler() {
        let delays = [1, 2, 13, 14, 30, 31].map(|failures| Backoff::default().delay(failures).as_millis());
        assert_eq!(delays, [5, 10, 20_480, 30_000, 30_000, 120_000]);
    }

    #[test]
    fn an_exponential_one_stops_at_its_cap() {
        let backoff = Backoff::exponential(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([1, 3, 4, u32::MAX].map(|failures| backoff.delay(failures).as_secs()), [1, 4, 5, 5]);
    }
}
