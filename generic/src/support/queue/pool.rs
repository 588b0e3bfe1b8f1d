//! The workers of one queue.
//!
//! - A worker gives the runtime a turn between keys, so that handlers that never wait hold up neither I/O nor timers.
//! - A run that passes `stuck` is reported, and another worker takes its place. It keeps its key, so the queue hands
//!   that key to nobody else.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fmt::Display,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::Semaphore,
    task::yield_now,
    time::{Instant, sleep_until},
};

use super::{LONGEST_DELAY, Queue, QueueKey, Work};
use crate::support::report;

/// So many stuck runs of one queue are replaced. Further ones count against the workers.
const MOST_STUCK: usize = 100;

/// On several threads a turn for the runtime also wakes the others, which costs more than a quick key does. So there a
/// worker goes on to its next key until it has run this long.
const TIME_SLICE: Duration = Duration::from_millis(1);

/// Lets workers that share a runtime yield one after the other.
///
/// The runtime polls for I/O only when all its ready tasks have had a turn. If they yielded together, a thread would
/// run a key of every worker between two polls. With one permit for each thread it runs about one.
#[derive(Default)]
pub(crate) struct YieldQueue(OnceLock<Semaphore>);

impl YieldQueue {
    pub async fn give_way(&self) {
        let permits = self.0.get_or_init(|| Semaphore::new(Handle::current().metrics().num_workers()));
        let _permit = permits.acquire().await;
        yield_now().await;
    }
}

pub(crate) struct Pool<T> {
    /// The kind or the loop that the keys belong to.
    name: String,
    size: usize,
    stuck: Duration,
    turns: Arc<YieldQueue>,
    workers: Mutex<Workers<T>>,
}

struct Workers<T> {
    /// Each living worker by its number, with its run if it has one.
    runs: BTreeMap<u64, Option<Running<T>>>,
    started: u64,
    /// The runs that are marked as stuck.
    stuck: usize,
}

struct Running<T> {
    key: T,
    handler: Option<Arc<str>>,
    since: Instant,
    report_at: Instant,
    is_stuck: bool,
}

impl<T> Workers<T> {
    fn wanted(&self, size: usize) -> usize {
        size.saturating_add(self.stuck.min(MOST_STUCK))
    }

    fn end_run(&mut self, worker: u64) {
        if self.runs.get_mut(&worker).and_then(Option::take).is_some_and(|run| run.is_stuck) {
            self.stuck -= 1;
        }
    }
}

impl<T: QueueKey + Display> Pool<T> {
    pub fn new(name: &str, size: usize, stuck: Duration, turns: Arc<YieldQueue>) -> Arc<Self> {
        let stuck = stuck.clamp(Duration::from_millis(10), LONGEST_DELAY);
        let workers = Mutex::new(Workers { runs: BTreeMap::new(), started: 0, stuck: 0 });
        Arc::new(Self { name: name.to_owned(), size, stuck, turns, workers })
    }

    /// Calls `spawn` for each worker that is needed, now and later. It must run outside the workers' tasks, so that it
    /// also notices a run that blocks its thread.
    pub async fn supervise(self: Arc<Self>, mut spawn: impl FnMut(Worker<T>)) -> Infallible {
        loop {
            let next_look = self.mark_stuck_runs();
            self.add_missing_workers().into_iter().for_each(&mut spawn);
            sleep_until(next_look).await;
        }
    }

    /// Tells when the next report can be due. A run that starts later is not due before then.
    fn mark_stuck_runs(&self) -> Instant {
        let now = Instant::now();
        let mut next_look = now + self.stuck;
        let mut due = Vec::new();
        let mut workers = self.workers.lock();
        let Workers { runs, stuck, .. } = &mut *workers;
        for run in runs.values_mut().flatten() {
            if run.report_at <= now {
                *stuck += usize::from(!run.is_stuck);
                run.is_stuck = true;
                run.report_at = now + self.stuck;
                due.push((run.key.clone(), run.handler.clone(), now - run.since));
            }
            next_look = next_look.min(run.report_at);
        }
        let consequence = match *stuck {
            ..=MOST_STUCK => "another worker has taken its place",
            _ => "so many are stuck that no more workers are added",
        };
        drop(workers);

        for (key, handler, running) in due {
            let name = self.name.as_str();
            let handler = handler.as_deref();
            let culprit = handler.map_or_else(|| "the run".to_owned(), |name| format!("handler {name}"));
            report!(
                WARN,
                format_args!("{name} {key}"),
                { controller = name, %key, handler, },
                "{culprit} has not returned after {running:.1?}; {consequence}"
            );
        }
        next_look
    }

    fn add_missing_workers(self: &Arc<Self>) -> Vec<Worker<T>> {
        let mut workers = self.workers.lock();
        let mut added = Vec::new();
        while workers.runs.len() < workers.wanted(self.size) {
            workers.started += 1;
            let number = workers.started;
            workers.runs.insert(number, None);
            added.push(Worker { pool: self.clone(), number, slice_ends: Mutex::default() });
        }
        added
    }

    /// The keys that are running.
    pub fn running(&self) -> Vec<T> {
        self.workers.lock().runs.values().flatten().map(|run| run.key.clone()).collect()
    }
}

/// A place in a [`Pool`], until it is dropped.
pub(crate) struct Worker<T> {
    pool: Arc<Pool<T>>,
    number: u64,
    slice_ends: Mutex<Option<Instant>>,
}

impl<T: QueueKey> Worker<T> {
    /// Ends the last run, and waits for a key. `None` once the queue is shut down or the pool has a worker too many.
    pub async fn next(&self, queue: &Queue<T>) -> Option<Work<T>> {
        if !self.is_still_needed() {
            return None;
        }
        self.give_way().await;
        let key = queue.next().await?;
        let since = Instant::now();
        let report_at = since + self.pool.stuck;
        let run = Running { key: T::clone(&key), handler: None, since, report_at, is_stuck: false };
        self.pool.workers.lock().runs.insert(self.number, Some(run));
        Some(key)
    }

    async fn give_way(&self) {
        if self.slice_ends.lock().is_some_and(|end| Instant::now() < end) {
            return;
        }
        self.pool.turns.give_way().await;
        let has_threads = Handle::current().metrics().num_workers() > 1;
        *self.slice_ends.lock() = has_threads.then(|| Instant::now() + TIME_SLICE);
    }

    fn is_still_needed(&self) -> bool {
        // A worker leaves under the same lock that counts it, so that two cannot leave for one surplus.
        let mut workers = self.pool.workers.lock();
        workers.end_run(self.number);
        let needed = workers.runs.len() <= workers.wanted(self.pool.size);
        if !needed {
            workers.runs.remove(&self.number);
        }
        needed
    }

    /// Names the handler that the run has come to.
    pub fn enter(&self, handler: &Arc<str>) {
        if let Some(Some(run)) = self.pool.workers.lock().runs.get_mut(&self.number) {
            run.handler = Some(handler.clone());
        }
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        let mut workers = self.pool.workers.lock();
        workers.end_run(self.number);
        workers.runs.remove(&self.number);
    }
}
