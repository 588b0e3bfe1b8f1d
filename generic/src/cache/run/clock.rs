//! The time that a handler sees, and its requests to run again later.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Cause, Run, Wakeup};
use crate::support::{LONGEST_DELAY, jittered, opaque_debug};

tokio::task_local! {
    static UNIT_TEST: TestClock;
}

/// The current time, or the time of the [`TestClock`] if a test has set one.
pub fn now() -> Timestamp {
    TestClock::current().map_or_else(Timestamp::now, |clock| clock.now())
}

/// Runs the key again after `delay`, whatever the handler returns. Of several requests, the earliest wins.
///
/// Up to a tenth is added at random, so that keys which started together drift apart. The timer is only in memory, and
/// every key runs after a restart, so ask again in each run.
#[doc(alias = "RequeueAfter", alias = "requeue")]
pub fn again_after(delay: Duration) {
    ask(delay, jittered(delay, Duration::MAX));
}

/// Like [`again_after`], for a handler that succeeds but still waits for something, such as a database that is starting.
///
/// `TestEnv::explore` does not end a step while a handler polls. It takes `again_after` for a timer that never ends.
pub fn poll_after(delay: Duration) {
    again_after(delay);
    Run::with(|run| run.record.lock().is_polling = true);
}

/// Like [`again_after`], for a time of day. The run comes up to a second after `time`, or in a second if that has passed.
pub fn again_at(time: Timestamp) {
    let ahead = Duration::try_from(time.duration_since(now())).ok().filter(|ahead| !ahead.is_zero());
    // Without the second, a handler that keeps naming a time in the past would run without a pause.
    let delay = ahead.unwrap_or(Duration::from_secs(1));
    ask(delay, jittered(delay, Duration::from_secs(1)));
}

fn ask(delay: Duration, with_jitter: Duration) {
    if let Some(clock) = TestClock::current() {
        let mut state = clock.0.lock();
        let asked = state.now.checked_add(delay).unwrap_or(Timestamp::MAX);
        state.next_run = state.next_run.into_iter().chain([asked]).min();
    }
    let due = Instant::now() + with_jitter.min(LONGEST_DELAY);
    Run::with(|run| {
        let mut record = run.record.lock();
        record.again = record.again.into_iter().chain([due]).min();
    });
}

/// A clock that stands still until a test moves it. [`now`], [`again_after`] and [`again_at`] use it.
///
/// Give it to [a factory](crate::FactoryBuilder::clock), or call a handler's function in its [scope](Self::scope):
///
/// ```
/// use std::time::Duration;
/// use remuda_generic::run::{self, TestClock};
///
/// async fn handler() {
///     run::again_after(Duration::from_secs(3600));
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let clock = TestClock::new("2030-01-01T00:00:00Z".parse()?);
/// clock.scope(handler()).await;
/// assert_eq!(clock.next_run(), Some("2030-01-01T01:00:00Z".parse()?));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct TestClock(Arc<Mutex<ClockState>>);

struct ClockState {
    now: Timestamp,
    next_run: Option<Timestamp>,
    /// The keys that have used the clock since it last moved.
    readers: Vec<Wakeup>,
}

impl TestClock {
    /// A clock that shows `now`. Clones share it.
    pub fn new(now: Timestamp) -> Self {
        Self(Arc::new(Mutex::new(ClockState { now, next_run: None, readers: Vec::new() })))
    }

    /// The time that the clock shows.
    pub fn now(&self) -> Timestamp {
        self.0.lock().now
    }

    /// Moves the clock, and runs every key that has read it or has asked to run again.
    pub fn set(&self, now: Timestamp) {
        let old =
            std::mem::replace(&mut *self.0.lock(), ClockState { now, next_run: None, readers: Vec::new() });
        old.readers.iter().for_each(Wakeup::as_outside_cause);
    }

    /// The earliest time at which a handler has asked to run again since the clock last moved, without jitter.
    pub fn next_run(&self) -> Option<Timestamp> {
        self.0.lock().next_run
    }

    /// Makes `future` see this clock, for a unit test that has no factory.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        UNIT_TEST.scope(self.clone(), future)
    }

    /// The clock that the caller sees, if a test has set one. The running key becomes one of its readers.
    fn current() -> Option<Self> {
        let of_factory = |run: &Run| {
            let clock = run.controller.upgrade()?.test_clock()?;
            let (controller, key) = (run.controller.clone(), run.key.clone());
            clock.0.lock().readers.push(Wakeup { controller, key, trigger: Cause::Enqueued.into() });
            Some(clock)
        };
        UNIT_TEST.try_with(Self::clone).ok().or_else(|| Run::with(of_factory)?)
    }
}

opaque_debug!(TestClock);
