//! What a controller remembers about each key, during and between its runs. A *wake* is anything that asks for a run.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{Slowdown, slowdown::RateLimiter};
use crate::{
    cache::{Cause, Departure, Entry, Lineage, RunHistory, RunObserver, Subscription, Trigger},
    support::{LONGEST_DELAY, fault_point::is_explored},
};

/// After this many wakes during one run, they are not kept one by one. The key is assumed to need another run.
const MOST_WAKES: usize = 4096;

#[derive(Default)]
pub(crate) struct KeyState {
    /// Why the key is queued.
    cause: Option<Cause>,
    /// When its timer is due, and why it was set.
    pub timer: Option<(Instant, Cause)>,
    /// Why its last run failed.
    pub error: Option<Box<str>>,
    /// Its last run failed, with an error that is not terminal.
    pub awaits_retry: bool,
    /// In its last run, a handler said that it waits for something.
    pub is_waiting: bool,
    /// `Some` while the key runs: the wakes since the run started.
    pub wakes: Option<Vec<Wake>>,
    pub departed: Option<Departed>,
    /// Whether another replica owns the key, so that the `enqueue` must be forwarded when the timer is due.
    pub forwards_timer: bool,
    pub subscriptions: Box<[Subscription]>,
    pub limiter: RateLimiter,
    /// The observer of the current run, if the factory has a `KeyObserver`.
    pub observer: Option<Arc<dyn RunObserver>>,
}

/// What woke a key.
pub(crate) struct Wake {
    pub trigger: Trigger,
    /// The lineage of our own write that caused the wake. `None` for any other cause.
    pub lineage: Option<Lineage>,
}

/// An object that left the cache, while the handlers have not yet been called about that.
#[derive(Clone)]
pub(crate) struct Departed {
    /// As the cache last had it.
    pub last: Arc<Entry>,
    /// In a cache with selectors, this is `None` until the server was asked whether the object still exists.
    pub how: Option<Departure>,
}

impl KeyState {
    /// Keeps a wake until the current run ends. Returns the wake if the key is not running.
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
        // This due time and the queue's come from two clock reads, so allow them to differ slightly.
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

    /// Whether the key's timer is delaying a change, because the key is slowed down.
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
            && self.limiter.can_be_forgotten(now)
            // Only the explorer asks for a terminal error later.
            && !(self.error.is_some() && is_explored())
    }
}

/// The states are boxed, because most keys have one only briefly, and the table keeps its capacity.
pub(crate) type Keys = HashMap<Key, Box<KeyState>>;
