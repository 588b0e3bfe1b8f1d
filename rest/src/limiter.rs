//! [`RateLimit`], a token bucket for requests and for anything else that must not happen too often.

use std::{num::NonZeroU32, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A token bucket: a burst passes at once, and further calls are spaced evenly, first come first served.
#[derive(Debug)]
pub struct RateLimit {
    interval: Duration,
    burst: NonZeroU32,
    /// When the bucket is full again.
    full_at: Mutex<Option<Instant>>,
}

impl RateLimit {
    /// Allows `rate` calls a second after the first `burst`.
    pub fn per_second(rate: NonZeroU32, burst: NonZeroU32) -> Self {
        Self::every(Duration::from_secs(1) / rate.get(), burst)
    }

    /// Allows one call each `interval`, of at most a day, after the first `burst`.
    pub fn every(interval: Duration, burst: NonZeroU32) -> Self {
        Self { interval: interval.min(Duration::from_secs(86_400)), burst, full_at: Mutex::new(None) }
    }

    /// Takes a token, and tells how long to wait before using it.
    pub fn reserve(&self) -> Duration {
        let now = Instant::now();
        let mut full_at = self.full_at.lock();
        let next = full_at.map_or(now, |at| at.max(now)) + self.interval;
        *full_at = Some(next);
        (next - now).saturating_sub(self.interval * self.burst.get())
    }

    /// Takes a token if one is available without waiting.
    pub fn try_acquire(&self) -> bool {
        let now = Instant::now();
        let mut full_at = self.full_at.lock();
        let next = full_at.map_or(now, |at| at.max(now)) + self.interval;
        let free = next - now <= self.interval * self.burst.get();
        if free {
            *full_at = Some(next);
        }
        free
    }

    /// Waits for a token.
    pub async fn acquire(&self) {
        let wait = self.reserve();
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }

    /// Whether the bucket is full, so that replacing it with a new one would change nothing.
    pub fn is_idle(&self) -> bool {
        self.full_at.lock().is_none_or(|at| at <= Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_and_the_rest_is_spaced() {
        let limit = RateLimit::every(Duration::from_secs(1), NonZeroU32::new(2).unwrap());
        let waits: Vec<_> = (0..4).map(|_| limit.reserve().as_secs()).collect();
        assert_eq!(waits, [0, 0, 1, 2]);
        assert!(!limit.try_acquire() && !limit.is_idle());
        tokio::time::advance(Duration::from_secs(4)).await;
        assert!(limit.is_idle() && limit.try_acquire());
    }
}
