//! The pool of workers that serves one queue.
//!
//! - A worker yields to the runtime between keys, so that handlers that never wait block neither I/O nor timers.
//! - A run that lasts longer than `stuck` is reported, and an extra worker is started. The stuck run keeps its key, so
//!   no other worker gets that key.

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
use crate::support::{next_number, report};

/// At most this many extra workers are started for the stuck runs of one queue.
const MOST_STUCK: usize = 100;

/// On a multi-threaded runtime a yield also wakes the other threads, which costs more than a quick key does. So there a
/// worker yields only after it has run this long.
const TIME_SLICE: Duration = Duration::from_millis(1);

/// Lets workers that share a runtime yield one after the other.
///
/// The runtime polls for I/O only after all its ready tasks have run. If all workers yielded together, a thread would
/// run one key of every worker between two polls. With one permit for each thread, it runs about one key.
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
    /// The name of the kind or the work loop, for the log.
    name: String,
    size: usize,
    stuck: Duration,
    turns: Arc<YieldQueue>,
    workers: Mutex<Workers<T>>,
}

/// Each living worker by its number, with its run if it has one.
type Workers<T> = BTreeMap<u64, Option<Running<T>>>;

struct Running<T> {
    key: T,
    handler: Option<Arc<str>>,
    since: Instant,
    report_at: Instant,
    is_stuck: bool,
}

fn stuck_runs<T>(workers: &Workers<T>) -> usize {
    workers.values().flatten().filter(|run| run.is_stuck).count()
}

impl<T: QueueKey + Display> Pool<T> {
    pub fn new(name: &str, size: usize, stuck: Duration, turns: Arc<YieldQueue>) -> Arc<Self> {
        let stuck = stuck.clamp(Duration::from_millis(10), LONGEST_DELAY);
        Arc::new(Self { name: name.to_owned(), size, stuck, turns, workers: Mutex::default() })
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
        for run in workers.values_mut().flatten() {
            if run.report_at <= now {
                run.is_stuck = true;
                run.report_at = now + self.stuck;
                due.push((run.key.clone(), run.handler.clone(), now - run.since));
            }
            next_look = next_look.min(run.report_at);
        }
        let consequence = match stuck_runs(&workers) {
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
        let wanted = self.size.saturating_add(stuck_runs(&workers).min(MOST_STUCK));
        let numbers: Vec<_> = (workers.len()..wanted).map(|_| next_number()).collect();
        workers.extend(numbers.iter().map(|number| (*number, None)));
        let worker = |number| Worker { pool: self.clone(), number, slice_ends: Mutex::default() };
        numbers.into_iter().map(worker).collect()
    }

    /// The keys that are running.
    pub fn running(&self) -> Vec<T> {
        self.workers.lock().values().flatten().map(|run| run.key.clone()).collect()
    }
}

/// One worker's membership in a [`Pool`]. Dropping it leaves the pool.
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
        self.pool.workers.lock().insert(self.number, Some(run));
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
        // A worker leaves under the same lock that counts the workers, so that two never leave when one is surplus.
        let mut workers = self.pool.workers.lock();
        workers.insert(self.number, None);
        let extra = workers.len().saturating_sub(self.pool.size);
        let needed = extra == 0 || extra <= stuck_runs(&workers).min(MOST_STUCK);
        if !needed {
            workers.remove(&self.number);
        }
        needed
    }

    /// Records which handler is running, for the report about a stuck run.
    pub fn enter(&self, handler: &Arc<str>) {
        if let Some(Some(run)) = self.pool.workers.lock().get_mut(&self.number) {
            run.handler = Some(handler.clone());
        }
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        self.pool.workers.lock().remove(&self.number);
    }
}
