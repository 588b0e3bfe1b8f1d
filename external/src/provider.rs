//! [`Provider`]: the rate limit that all calls to one service share.

use std::{collections::HashMap, num::NonZeroU32, sync::Arc, time::Duration};

use parking_lot::Mutex;
use remuda_generic::{HandlerError, RateLimit};
use tokio::time::Instant;

pub(crate) const THROTTLED: &str = "Throttled";
const LONGEST_THROTTLE: Duration = Duration::from_secs(3600);
const DEFAULT_RATE: NonZeroU32 = NonZeroU32::MIN.saturating_add(9);

/// The error for a provider's "too many requests". No call goes to that [`Provider`] for `retry_after`, or for an hour
/// if that is less.
pub fn throttled(retry_after: Duration) -> HandlerError {
    let error = HandlerError::retry_after(retry_after.min(LONGEST_THROTTLE));
    error.with_reason(THROTTLED).with_message("the provider has asked for fewer requests")
}

/// A service or an account with a rate limit. Give clones of it to all the handlers that call the service.
///
/// The limit holds for one process, so divide it by the number of shards.
#[derive(Debug, Clone)]
pub struct Provider(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    name: String,
    limit: RateLimit,
    interval: Duration,
    waits: Mutex<Waits>,
}

#[derive(Debug, Default)]
struct Waits {
    throttled_until: Option<Instant>,
    /// Objects with work to do wait apart from those that are only polled, so that they need not wait behind them.
    with_work: WaitQueue,
    polled: WaitQueue,
    /// Whether a poll got the last token that [`Provider::admit`] gave out.
    was_last_for_poll: bool,
    /// Until when an object with work, which found no token, is expected back.
    work_expected_until: Option<Instant>,
}

/// Gives each object that found no token its own time to come back, so that they do not all come at once.
#[derive(Debug, Default)]
struct WaitQueue {
    /// By UID.
    turns: HashMap<String, Instant>,
    last_turn: Option<Instant>,
}

impl Provider {
    /// A provider that takes 10 calls a second. `name` labels its metrics.
    pub fn new(name: impl Into<String>) -> Self {
        Self::with_rate_limit(name, Duration::from_secs(1) / DEFAULT_RATE.get(), DEFAULT_RATE)
    }

    /// A provider that takes one call each `interval`, of at most an hour, after the first `burst`.
    pub fn with_rate_limit(name: impl Into<String>, interval: Duration, burst: NonZeroU32) -> Self {
        let interval = interval.min(LONGEST_THROTTLE);
        let limit = RateLimit::every(interval, burst);
        Self(Arc::new(Shared { name: name.into(), limit, interval, waits: Mutex::default() }))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    /// Takes a token for the first call of a run. If there is none, the error says when the object should come back.
    pub(crate) fn admit(&self, uid: &str, has_work: bool) -> Result<(), Duration> {
        let now = Instant::now();
        let Waits { throttled_until, with_work, polled, was_last_for_poll, work_expected_until } =
            &mut *self.0.waits.lock();
        let queue = if has_work { with_work } else { polled };
        if queue.last_turn.take_if(|last| *last <= now).is_some() {
            queue.turns = HashMap::new();
        }
        let opens = throttled_until.unwrap_or(now).max(now);
        // A poll can come just ahead of the waiting work every time, so polls may not take two tokens in a row from it.
        let yields_to_work =
            !has_work && *was_last_for_poll && work_expected_until.is_some_and(|until| now < until);
        if opens == now && !yields_to_work && self.0.limit.try_acquire() {
            *was_last_for_poll = !has_work;
            work_expected_until.take_if(|_| has_work);
            return Ok(());
        }
        if has_work {
            // Turns are one interval apart, and an object comes a little late for its turn.
            *work_expected_until = Some(opens + self.0.interval * 2);
        }
        let turn = queue.turns.get(uid).copied().filter(|turn| *turn > opens).unwrap_or_else(|| {
            let turn = queue.last_turn.unwrap_or(opens).max(opens) + self.0.interval;
            queue.turns.insert(uid.to_owned(), turn);
            *queue.last_turn.insert(turn)
        });
        Err(turn - now)
    }

    /// Waits for a token, for a further call of a run. That wait is short, since only running keys are ahead. Fails with
    /// the time that is left if the provider has asked for a pause.
    pub(crate) async fn next_call(&self) -> Result<(), Duration> {
        self.0.limit.acquire().await;
        let left =
            self.0.waits.lock().throttled_until.and_then(|end| end.checked_duration_since(Instant::now()));
        left.map_or(Ok(()), Err)
    }

    pub(crate) fn throttle(&self, delay: Duration) {
        let until = &mut self.0.waits.lock().throttled_until;
        *until = (*until).max(Some(Instant::now() + delay.min(LONGEST_THROTTLE)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn objects_come_back_one_at_a_time_and_work_does_not_wait_behind_polls() {
        let provider = Provider::with_rate_limit("test", SECOND, NonZeroU32::MIN);
        let waits = ["a", "b", "c", "b"].map(|uid| provider.admit(uid, false).err());
        assert_eq!(waits, [None, Some(SECOND), Some(SECOND * 2), Some(SECOND)]);
        assert_eq!(provider.admit("new", true), Err(SECOND));

        provider.throttle(SECOND * 10);
        tokio::time::advance(SECOND * 5).await;
        assert_eq!(provider.admit("b", false), Err(SECOND * 6));
        assert_eq!(provider.next_call().await, Err(SECOND * 5));
        tokio::time::advance(SECOND * 6).await;
        assert_eq!(provider.admit("b", false), Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn polls_and_work_share_the_tokens_although_the_polls_always_come_first() {
        let provider = Provider::with_rate_limit("test", SECOND, NonZeroU32::MIN);
        let mut admitted = Vec::new();
        for _ in 0..4 {
            let callers = [("polled", false), ("new", true)].into_iter();
            admitted.extend(
                callers.filter(|(uid, has_work)| provider.admit(uid, *has_work).is_ok()).map(|it| it.0),
            );
            tokio::time::advance(SECOND).await;
        }
        assert_eq!(admitted, ["polled", "new", "polled", "new"]);

        // Work that never comes back, as after a move to another shard, holds the polls up only briefly.
        assert!(provider.admit("polled", false).is_ok() && provider.admit("moved", true).is_err());
        tokio::time::advance(SECOND * 2).await;
        assert_eq!(provider.admit("polled", false), Ok(()));
    }
}
