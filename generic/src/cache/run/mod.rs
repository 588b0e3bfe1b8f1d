//! The run that a handler is part of: why it happens, what it depends on, and when the next one comes.
//!
//! Each cache read in a handler subscribes its key to the answer, so the key runs again when the answer would
//! change. A run's reads replace those of the run before, and a key that runs without an object keeps none.
//!
//! The run belongs to the handler's task. A spawned task is outside it, and its reads are untracked, unless its
//! future is wrapped in [`carry`].

mod cause;
mod clock;
mod lineage;
pub(crate) mod observer;
#[allow(missing_docs, reason = "only `__private` exports `PlannedChange`")]
pub(crate) mod preview;
mod reads;

use std::{
    cell::Cell,
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak},
    time::Instant,
};

pub use cause::Cause;
use cause::ChangeId;
pub(crate) use cause::{KeyRunner, Trigger, VersionId, Wakeup, in_event_handler, is_enqueue_local, wake_all};
pub use clock::{TestClock, again_after, again_at, now, poll_after};
use foldhash::HashMap;
pub(crate) use lineage::{Lineage, WritesInFlight};
pub(crate) use observer::{ApplyPass, Phase, RequestCounter, RunObserver};
use parking_lot::Mutex;
pub(crate) use preview::{PlannedChange, add_planned};
pub use preview::{is_preview, would_change};
use reads::Reader;
pub(crate) use reads::{CacheQuery, ReadTracker, Subscription};
use remuda_rest::{Key, ResourceType};
use tracing::{Instrument, Span};

use crate::cache::Entry;

tokio::task_local! {
    static RUN: Arc<Run>;
}

thread_local! {
    static UNTRACKED: Cell<bool> = const { Cell::new(false) };
}

/// How an object came to be absent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    /// It no longer exists.
    Deleted,
    /// It still exists, but the cache's selectors no longer match it. Another replica may have taken it over.
    LeftFilter,
}

/// Why this run happens. `None` outside a handler.
pub fn cause() -> Option<Cause> {
    Run::with(|run| run.cause.clone())
}

/// 1, plus the failures of this key in a row. `None` outside a handler.
pub fn attempt() -> Option<u32> {
    Run::with(|run| run.attempt)
}

/// Why this run has no object. `None` if it has one, or if the key was queued without ever being in the cache.
pub fn departure() -> Option<Departure> {
    Run::with(|run| Some(run.record.lock().departure.as_ref()?.0)).flatten()
}

/// Runs `read` without subscribing to the caches that it reads.
pub fn untracked<T>(read: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            UNTRACKED.set(self.0);
        }
    }
    let _restore = Restore(UNTRACKED.replace(true));
    read()
}

/// Keeps `future` in the present run when it is spawned. Its reads count until the run ends, and it is in the handler's
/// `tracing` span until the handler returns.
pub fn carry<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let run = RUN.try_with(Arc::clone).ok().map(|run| {
        let span = run.handler_span.lock().clone();
        (run, span)
    });
    async move {
        let Some((run, span)) = run else { return future.await };
        let mut future = pin!(RUN.scope(run, future));
        poll_fn(|cx| {
            let _entered = span.upgrade().map(|span| Span::clone(&span).entered());
            future.as_mut().poll(cx)
        })
        .await
    }
}

/// Does slow work without holding a worker, and runs the key again when the work has ended.
///
/// Other runs of the key go on meanwhile, so the handler must remember that the work has begun. A shutdown waits for the
/// work as for a handler, and the loss of the Lease cancels it. Outside a handler, this is `tokio::spawn`.
pub fn in_background(work: impl Future<Output = ()> + Send + 'static) {
    // The work outlasts the handler. As a child, its span would keep the handler's open.
    let span = tracing::debug_span!(parent: None, "background");
    span.follows_from(Span::current());
    let work = work.instrument(span);
    match Run::with(|run| Some((run.controller.upgrade()?, run.key.clone()))).flatten() {
        Some((controller, key)) => controller.run_in_background(key, Box::pin(work)),
        None => drop(tokio::spawn(work)),
    }
}

/// Adds a line about the current handler to the key's [explanation](crate::explain). If the handler then fails with an
/// error of its own, whose text an explanation never shows, the last note stands for that error.
///
/// The text is fixed at compile time, so that no secret value can get into it.
pub fn note(text: &'static str) {
    Run::observe(|observer| observer.noted(text));
}

pub(crate) struct Run {
    controller: Weak<dyn KeyRunner>,
    resource: ResourceType,
    pub key: Key,
    pub cause: Cause,
    pub attempt: u32,
    pub began: Instant,
    pub history: RunHistory,
    pub observer: Option<Arc<dyn RunObserver>>,
    /// The span of the handler that is running. It is weak, so that a task that outlasts the handler does not keep it open.
    pub handler_span: Mutex<Weak<Span>>,
    record: Mutex<RunProgress>,
    /// The versions that it wrote, and for each whether it was a write of the status.
    written: Mutex<HashMap<VersionId, bool>>,
}

/// What led up to a run.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RunHistory {
    pub lineage: Lineage,
    /// The failed runs in a row, also those that the backoff does not count.
    pub failures: u32,
}

/// What a run has done so far.
#[derive(Default)]
pub(crate) struct RunProgress {
    departure: Option<(Departure, Arc<Entry>)>,
    ended: bool,
    /// Keyed by the address of the cache's [`ReadTracker`].
    pub reads: HashMap<(usize, CacheQuery), Subscription>,
    /// Made with the first read.
    reader: Option<Arc<Reader>>,
    /// Keys whose wakes were suppressed while this key kept failing. They run if this run succeeds.
    pub on_recovery: Vec<Wakeup>,
    pub writes: Writes,
    /// The earliest time at which a handler has asked to run again.
    pub again: Option<tokio::time::Instant>,
    /// A handler has called [`poll_after`].
    pub is_polling: bool,
    /// How often it wrote its own object.
    saves: u32,
}

/// The largest sort of write that a run made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writes {
    #[default]
    Nothing,
    OwnStatus,
    OtherObjects,
}

impl Run {
    pub fn new(
        controller: Weak<dyn KeyRunner>,
        resource: ResourceType,
        key: Key,
        cause: Cause,
        attempt: u32,
        history: RunHistory,
        observer: Option<Arc<dyn RunObserver>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            controller,
            resource,
            key,
            cause,
            attempt,
            began: Instant::now(),
            history,
            observer,
            handler_span: Mutex::default(),
            record: Mutex::default(),
            written: Mutex::default(),
        })
    }

    pub fn with<T>(read: impl FnOnce(&Self) -> T) -> Option<T> {
        RUN.try_with(|run| read(run)).ok()
    }

    /// Calls `note` if the caller is in a run that has an observer.
    pub fn observe(note: impl FnOnce(&dyn RunObserver)) {
        Self::with(|run| run.observer.as_deref().map(note));
    }

    pub fn scope<F: Future>(self: &Arc<Self>, future: F) -> impl Future<Output = F::Output> + use<F> {
        RUN.scope(self.clone(), future)
    }

    pub fn set_departure(&self, departure: Option<(Departure, Arc<Entry>)>) {
        self.record.lock().departure = departure;
    }

    /// The last cached state of the object whose deletion this run handles.
    pub fn departed(&self) -> Option<Arc<Entry>> {
        Some(self.record.lock().departure.as_ref()?.1.clone())
    }

    pub fn end(&self) -> RunProgress {
        std::mem::replace(&mut self.record.lock(), RunProgress { ended: true, ..RunProgress::default() })
    }

    /// Whether the run itself made this change. One write adds at most one generation, and a status write adds none.
    pub fn made(&self, revision: &ChangeId) -> bool {
        let is_status = self.written.lock().get(&revision.stamp).copied();
        is_status.is_some_and(|is_status| revision.generations <= u64::from(!is_status))
    }

    pub fn on_recovery(&self, wakeup: Wakeup) {
        self.record.lock().on_recovery.push(wakeup);
    }

    pub fn saves(&self) -> u32 {
        self.record.lock().saves
    }

    /// What the cache now holds for the run's key.
    pub fn cached(&self) -> Option<Arc<Entry>> {
        self.controller.upgrade()?.cached(&self.key)
    }

    /// Whether the present run's key is in `namespace`, which has left its controller's scope.
    pub fn is_in_departed_namespace(namespace: &str) -> bool {
        let controller =
            Self::with(|run| run.controller.upgrade().filter(|_| run.key.namespace() == Some(namespace)));
        controller.flatten().is_some_and(|controller| controller.has_left(namespace))
    }

    /// Subscribes the present run, if there is one. Call it before the read, so that no change falls in between.
    pub fn track(read_tracker: &Arc<ReadTracker>, topic: impl FnOnce() -> CacheQuery) {
        Self::track_read(read_tracker, topic, None);
    }

    /// The same. With `told`, the handler itself makes the read, and the run's observer hears of it once.
    pub fn track_read(
        read_tracker: &Arc<ReadTracker>,
        topic: impl FnOnce() -> CacheQuery,
        told: Option<&ResourceType>,
    ) {
        Self::with(|run| {
            let mut record = run.record.lock();
            if !record.ended && !UNTRACKED.get() {
                let RunProgress { reads, reader, .. } = &mut *record;
                let new = || Arc::new(Reader { controller: run.controller.clone(), key: run.key.clone() });
                let read = reads.entry((Arc::as_ptr(read_tracker).addr(), topic()));
                read.or_insert_with_key(|(_, topic)| {
                    if let Some((observer, resource)) = run.observer.as_ref().zip(told) {
                        observer.read(resource, topic);
                    }
                    read_tracker.subscribe(topic, reader.get_or_insert_with(new))
                });
            }
        });
    }

    /// Notes that the present run, if there is one, wrote an object.
    pub fn note_write(
        resource: &ResourceType,
        key: &Key,
        stamps: impl IntoIterator<Item = VersionId>,
        status: bool,
    ) {
        Self::with(|run| {
            let own = *key == run.key && *resource == run.resource;
            let mut record = run.record.lock();
            record.saves += u32::from(own);
            record.writes =
                record.writes.max(if own && status { Writes::OwnStatus } else { Writes::OtherObjects });
            drop(record);
            for stamp in stamps {
                *run.written.lock().entry(stamp).or_insert(status) &= status;
            }
        });
    }
}
