//! What a controller remembers about each key between and during its runs. An idle key that read nothing has no state.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{Slowdown, slowdown::RateLimiter};
use crate::{
    cache::{Cause, Departure, Entry, Lineage, RunHistory, RunObserver, Subscription, Trigger},
    support::LONGEST_DELAY,
};

/// A run that is woken more often than this is taken to have been woken by somebody else.
const MOST_WAKES: usize = 4096;

#[derive(Default)]
pub(crate) struct KeyState {
    /// Why the key is queued.
    cause: Option<Cause>,
    /// Why it waits for a time.
    pub timer: Option<(Instant, Cause)>,
    /// Why its last run failed.
    pub error: Option<Box<str>>,
    /// While it runs, what has woken it since it started.
    pub wakes: Option<Vec<Wake>>,
    pub departed: Option<Departed>,
    /// Whether its timer was set for another replica, which is told when the time has come.
    pub forwards_timer: bool,
    pub subscriptions: Box<[Subscription]>,
    pub limiter: RateLimiter,
    /// The observer of the current run, if the factory has a `KeyObserver`.
    pub observer: Option<Arc<dyn RunObserver>>,
}

/// What woke a key.
pub(crate) struct Wake {
    pub trigger: Trigger,
    /// That of the write behind it. `None` for an outside cause.
    pub lineage: Option<Lineage>,
}

/// An object that left the cache, and that the handlers have yet to hear of.
#[derive(Clone)]
pub(crate) struct Departed {
    /// As the cache last had it.
    pub last: Arc<Entry>,
    /// Unknown in a filtered cache until the server is asked.
    pub how: Option<Departure>,
}

impl KeyState {
    /// Notes a wake of a running key. Gives it back if the key is not running.
    pub fn defer(&mut self, wake: Wake) -> Option<Wake> {
        let Some(wakes) = &mut self.wakes else { return Some(wake) };
        if wakes.len() == MOST_WAKES {
            *wakes = vec![Wake { trigger: wake.trigger.cause.clone().into(), lineage: None }];
        }
        wakes.push(wake);
        None
    }

    pub fn expect(&mut self, cause: &Cause, delay: Duration) {
        let due = Instant::now() + delay.min(LONGEST_DELAY);
        if delay.is_zero() {
            self.cause.get_or_insert_with(|| cause.clone());
        } else if self.timer.as_ref().is_none_or(|(earlier, _)| due < *earlier) {
            self.timer = Some((due, cause.clone()));
        }
    }

    pub fn start(&mut self) -> (Cause, RunHistory) {
        self.wakes = Some(Vec::new());
        self.forwards_timer = false;
        // The timer is noted a moment apart from the queue's own.
        let timed = self.timer.take_if(|(due, _)| *due <= Instant::now() + Duration::from_millis(1));
        let cause = self.cause.take().or(timed.map(|(_, cause)| cause)).unwrap_or(Cause::Backlog);
        let history = self.limiter.start(&cause);
        (cause, history)
    }

    /// Why it would run now: a timer that is due, and then what queued it.
    pub fn causes(&self) -> impl Iterator<Item = &Cause> {
        let timed = self.timer.as_ref().filter(|(due, _)| *due <= Instant::now() + Duration::from_millis(1));
        timed.map(|(_, cause)| cause).into_iter().chain(&self.cause)
    }

    /// Whether its timer stands for a change that has to wait.
    pub fn is_held(&self) -> bool {
        self.timer.as_ref().is_some_and(|(_, cause)| !matches!(cause, Cause::Retry | Cause::Enqueued))
    }

    /// Why it is slowed down, for as long as changes keep it running.
    pub fn slowdown(&self) -> Option<Slowdown> {
        (self.is_held() || self.is_woken() || self.wakes.is_some()).then(|| self.limiter.slowdown()).flatten()
    }

    /// Whether it is queued for something other than a retry.
    pub fn is_woken(&self) -> bool {
        self.cause.as_ref().is_some_and(|cause| *cause != Cause::Retry)
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        self.cause.is_none()
            && self.timer.as_ref().is_none_or(|(due, _)| *due + Duration::from_secs(60) < now)
            && self.wakes.is_none()
            && self.departed.is_none()
            && self.subscriptions.is_empty()
            && self.limiter.is_at_rest(now)
    }
}

/// Boxed, since most keys have state only for a moment and the table would keep its size.
pub(crate) type Keys = HashMap<Key, Box<KeyState>>;
