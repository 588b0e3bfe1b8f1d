//! The work queue under every controller.
//!
//! - Equal waiting keys collapse into one.
//! - A key is never handed out twice at once. Added while it runs, it runs once more afterwards.
//! - Fresh keys go ahead of the backlog, which still gets every fourth turn. Each lane is first in, first out.
//! - Of several delays for one key, the earliest wins.

mod backoff;
mod delays;
mod lanes;
mod pool;
#[cfg(test)]
mod tests;

use std::{fmt, hash::Hash, ops::Deref, pin::pin, sync::Arc, time::Duration};

pub use backoff::Backoff;
pub(crate) use backoff::jittered;
use delays::Delays;
use foldhash::HashMap;
pub(crate) use lanes::Position;
use lanes::{Lane, Lanes};
use parking_lot::Mutex;
pub(crate) use pool::{Pool, Worker, YieldQueue};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use crate::support::{Metrics, QueueLoad, QueueMetrics};

/// Longer delays are cut to this, so that adding one to the clock cannot overflow.
pub(crate) const LONGEST_DELAY: Duration = Duration::from_secs(10 * 365 * 86_400);

/// What a [`Queue`] can hold.
pub trait QueueKey: Clone + Eq + Hash + Send + Sync + 'static {}

impl<T: Clone + Eq + Hash + Send + Sync + 'static> QueueKey for T {}

/// A rate-limited queue of keys; see [the module](self). Clones share it. It runs no task of its own.
#[doc(alias = "RateLimitingInterface")]
pub struct Queue<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    changed: Notify,
    backoff: Backoff,
    metrics: Option<QueueMetrics>,
}

struct State<T> {
    lanes: Lanes<T>,
    delays: Delays<T>,
    failures: HashMap<T, Failures>,
    /// The latest due time of a key whose work waits for something.
    waits_until: Option<Instant>,
    closed: bool,
}

#[derive(Clone, Copy)]
struct Failures {
    count: u32,
    retry_at: Instant,
}

impl<T: QueueKey> Queue<T> {
    /// A queue without metrics. [`SharedControllerFactory::queue`](crate::SharedControllerFactory::queue) makes one
    /// with them.
    pub fn new(backoff: Backoff) -> Self {
        Self::build(backoff, None)
    }

    pub(crate) fn metered(name: &str, backoff: Backoff, metrics: &Metrics) -> Self {
        let queue = Self::build(backoff, Some(metrics.queue(name)));
        let shared = Arc::downgrade(&queue.0);
        metrics.sample_queue(name, move || {
            let shared = shared.upgrade()?;
            let state = shared.state.lock();
            Some(QueueLoad {
                depth: state.lanes.len(),
                running: state.lanes.running_since().map(|since| since.elapsed()).collect(),
                next_due: state.delays.earliest(),
                is_failing: !state.failures.is_empty(),
                is_waiting: state.delays.earliest().is_some_and(|due| Some(due) <= state.waits_until),
            })
        });
        queue
    }

    fn build(backoff: Backoff, metrics: Option<QueueMetrics>) -> Self {
        let state = State {
            lanes: Lanes::new(),
            delays: Delays::new(),
            failures: HashMap::default(),
            waits_until: None,
            closed: false,
        };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Notify::new(), backoff, metrics }))
    }

    /// Queues `key` now.
    pub fn add(&self, key: T) {
        self.add_to(Lane::Fresh, key);
    }

    /// Queues `key` behind the fresh keys, as for start-up and resync.
    pub fn add_to_backlog(&self, key: T) {
        self.add_to(Lane::Backlog, key);
    }

    fn add_to(&self, lane: Lane, key: T) {
        let mut state = self.0.state.lock();
        if !state.closed {
            self.push(&mut state, key, lane, Instant::now());
        }
    }

    fn push(&self, state: &mut State<T>, key: T, lane: Lane, now: Instant) {
        if state.lanes.push(key, lane, now) {
            self.0.changed.notify_one();
            self.0.metrics.iter().for_each(|metrics| _ = metrics.adds.inc());
        }
    }

    /// Like [`add_after`](Self::add_after), for work that waits for something.
    pub(crate) fn add_waiting(&self, key: T, delay: Duration) {
        self.add_after(key, delay);
        let mut state = self.0.state.lock();
        state.waits_until = state.waits_until.max(Some(Instant::now() + delay.min(LONGEST_DELAY)));
    }

    /// Queues `key` after `delay`.
    pub fn add_after(&self, key: T, delay: Duration) {
        if delay.is_zero() {
            return self.add(key);
        }
        let due = Instant::now() + delay.min(LONGEST_DELAY);
        let mut state = self.0.state.lock();
        if state.closed {
            return;
        }
        if state.delays.earliest().is_none_or(|earliest| due < earliest) {
            self.0.changed.notify_waiters();
        }
        state.delays.insert(key, due);
    }

    /// Counts a failure of `key`, and queues it after its backoff, which is returned.
    ///
    /// A failure before the last backoff has passed is not counted and leaves the retry time as it is. So events
    /// that arrive during an outage cannot make the delay longer than the outage itself would.
    pub fn add_rate_limited(&self, key: T) -> Duration {
        let now = Instant::now();
        let earlier = self.0.state.lock().failures.get(&key).copied();
        let failures = earlier.filter(|earlier| now < earlier.retry_at).unwrap_or_else(|| {
            let count = earlier.map_or(1, |earlier| earlier.count.saturating_add(1));
            Failures { count, retry_at: now + self.0.backoff.delay(count).min(LONGEST_DELAY) }
        });
        self.0.state.lock().failures.insert(key.clone(), failures);
        self.0.metrics.iter().for_each(|metrics| _ = metrics.retries.inc());
        self.add_after(key, failures.retry_at - now);
        failures.retry_at - now
    }

    /// Resets the failure count of `key`.
    pub fn forget(&self, key: &T) {
        self.0.state.lock().failures.remove(key);
    }

    /// Drops the waiting and delayed keys that `is_unwanted`, with their failure counts. It runs under the queue's lock.
    pub(crate) fn discard_where(&self, is_unwanted: impl Fn(&T) -> bool) {
        let mut state = self.0.state.lock();
        state.lanes.discard_where(&is_unwanted);
        state.delays.discard_where(&is_unwanted);
        state.failures.retain(|key, _| !is_unwanted(key));
    }

    /// Whether `key` is running, ready or delayed. A key whose delay is over counts as ready.
    pub(crate) fn position(&self, key: &T) -> Option<Position> {
        let state = self.0.state.lock();
        let delayed = |due| if due <= Instant::now() { Position::Ready(due) } else { Position::Delayed(due) };
        state.lanes.position(key).or_else(|| state.delays.due(key).map(delayed))
    }

    /// Notes that `key` is not retried again: resets its failure count, and adds to the metric `remuda_queue_drops`.
    pub fn give_up(&self, key: &T) {
        self.forget(key);
        self.0.metrics.iter().for_each(|metrics| _ = metrics.drops.inc());
    }

    /// The failures of `key` since it was last forgotten.
    pub fn num_requeues(&self, key: &T) -> u32 {
        self.0.state.lock().failures.get(key).map_or(0, |failures| failures.count)
    }

    /// The number of keys that are ready to run.
    pub fn len(&self) -> usize {
        self.0.state.lock().lanes.len()
    }

    /// Whether no key is ready to run.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The keys that wait for a time.
    pub(crate) fn delayed(&self) -> Vec<(T, Instant)> {
        self.0.state.lock().delays.iter().map(|(key, due)| (key.clone(), due)).collect()
    }

    /// Stops handing out keys, and ignores further ones.
    pub fn shut_down(&self) {
        self.0.state.lock().closed = true;
        self.0.changed.notify_waiters();
    }

    /// Waits for a key. `None` once the queue is shut down. Safe to cancel.
    #[doc(alias = "Get")]
    pub async fn next(&self) -> Option<Work<T>> {
        loop {
            let mut changed = pin!(self.0.changed.notified());
            changed.as_mut().enable();
            let wake_at = {
                let mut state = self.0.state.lock();
                let now = Instant::now();
                if state.closed {
                    return None;
                }
                while let Some(key) = state.delays.pop_due(now) {
                    self.push(&mut state, key, Lane::Fresh, now);
                }
                if let Some((key, since)) = state.lanes.pop(now) {
                    self.pass_on(&state);
                    let waited = (now - since).as_secs_f64();
                    self.0.metrics.iter().for_each(|metrics| metrics.waited.observe(waited));
                    return Some(Work { queue: self.clone(), key });
                }
                state.delays.earliest()
            };
            match wake_at {
                Some(due) => drop(timeout_at(due, changed).await),
                None => changed.await,
            }
        }
    }

    /// Wakes another worker if there is more to do.
    fn pass_on(&self, state: &State<T>) {
        if state.lanes.len() > 0 {
            self.0.changed.notify_one();
        }
    }
}

impl<T> Clone for Queue<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: QueueKey> Default for Queue<T> {
    fn default() -> Self {
        Self::new(Backoff::default())
    }
}

impl<T: QueueKey> fmt::Debug for Queue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// A key that is running. Dropping it ends the run.
#[doc(alias = "Done")]
pub struct Work<T: QueueKey> {
    queue: Queue<T>,
    key: T,
}

impl<T: QueueKey> Deref for Work<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.key
    }
}

impl<T: QueueKey> Drop for Work<T> {
    fn drop(&mut self) {
        let mut state = self.queue.0.state.lock();
        let now = Instant::now();
        if let (Some(since), Some(metrics)) = (state.lanes.finish(&self.key, now), &self.queue.0.metrics) {
            metrics.worked.observe((now - since).as_secs_f64());
        }
        self.queue.pass_on(&state);
    }
}

impl<T: QueueKey + fmt::Debug> fmt::Debug for Work<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Work").field(&self.key).finish()
    }
}
