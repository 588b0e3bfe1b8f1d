//! A work loop of your own: workers that take keys off a [`Queue`], and retry those that fail.
//!
//! ```no_run
//! use remuda_generic::{SharedInformerFactory, enqueue, prelude::*, work};
//!
//! async fn serve(factory: SharedInformerFactory) -> Result<(), HandlerError> {
//!     let pods = factory.pods().lister();
//!     let queue = factory.controllers().queue("pods", Backoff::default());
//!     enqueue::add_default_event_handlers(&factory.pods().informer(), &queue);
//!     factory.start().await;
//!
//!     let reconcile = async move |key: Key| {
//!         let pod = pods.get(key.namespace().unwrap_or_default(), key.name())?;
//!         println!("{key} exists={}", pod.is_some());
//!         Ok(())
//!     };
//!     Ok(work::run(shutdown_signal(), "pods", &queue, work::RunOptions::new(), reconcile).await?)
//! }
//! ```

mod options;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, fmt::Display, future::Future, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use options::Retries;
pub use options::RunOptions;
use parking_lot::Mutex;
use tokio::time::timeout;
pub use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::{
    ClientError, HandlerError, RunError,
    support::{Guard, Pool, Queue, QueueKey, Tasks, Verdict, Worker, guarded_async, report},
};

/// Calls `reconcile` for each key of `queue` until `shutdown` ends. Then shuts the queue down, and waits for the
/// running keys and the routines. What outlasts the grace period is cancelled, as is everything if the future is dropped.
///
/// A failure or a panic is retried with the queue's backoff. After the last retry the key is given up, until its next
/// event or its [revisit](RunOptions::revisit_after). [`HandlerError::skip`] and [`HandlerError::retry_after`] work as
/// in a handler. It neither starts caches nor waits for them, and cache reads are not [tracked](crate::run).
///
/// To run it only on the leader, await it in a [task of the factory](crate::SharedControllerFactory::spawn).
pub async fn run<T, F, Fut>(
    shutdown: impl Future<Output = ()>,
    name: &str,
    queue: &Queue<T>,
    options: RunOptions,
    reconcile: F,
) -> Result<(), RunError>
where
    T: QueueKey + Display,
    F: FnOnce(T) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), HandlerError>> + Send + 'static,
{
    let RunOptions { workers, stuck, grace, retries, routines } = options;
    let name: Arc<str> = name.into();
    let stop = CancellationToken::new();
    let _stop_if_dropped = stop.clone().drop_guard();
    let span = tracing::info_span!("work", controller = &*name);
    // Inside a task of the factory, the workers join that task's set, so they too stop when the Lease is lost.
    let tasks = Tasks::current();
    let running = TaskTracker::new();
    // Dropping these cancels what is still running.
    let mut spawned: Vec<(Guard, TaskTracker)> = Vec::new();
    let mut spawn = |task: BoxFuture<'static, ()>| {
        let own = TaskTracker::new();
        let task = own.track_future(running.track_future(task));
        spawned.retain(|(_, own)| !own.is_empty());
        spawned.push((tasks.spawn(task.instrument(span.clone())).guard(), own));
    };

    let unfinished = Arc::new(Mutex::new(BTreeSet::from_iter(1..=routines.len())));
    for (routine, number) in routines.into_iter().zip(1_usize..) {
        let name = name.clone();
        let stop = stop.clone();
        let unfinished = unfinished.clone();
        let routine = async move {
            if let Err(error) = guarded_async(|| routine(stop).map(Ok::<_, HandlerError>)).await {
                report!(ERROR, name, {}, "routine {number}: {error}");
            }
            unfinished.lock().remove(&number);
        };
        spawn(Box::pin(routine));
    }

    let pool = Pool::new(&name, workers, stuck, Arc::default());
    let supervise = pool.clone().supervise(|worker| {
        let work = work(worker, name.clone(), queue.clone(), retries.clone(), reconcile.clone());
        spawn(Box::pin(work));
    });
    tokio::select! {
        biased;
        never = supervise => match never {},
        () = shutdown => {}
    }

    queue.shut_down();
    stop.cancel();
    running.close();
    timeout(grace, running.wait()).await.map_err(|_| {
        let mut running: Vec<_> = pool.running().iter().map(|key| format!("{name} {key}")).collect();
        running.extend(unfinished.lock().iter().map(|number| format!("{name} routine {number}")));
        RunError::GraceExceeded { grace, running }
    })
}

async fn work<T, F, Fut>(worker: Worker<T>, name: Arc<str>, queue: Queue<T>, retries: Retries, reconcile: F)
where
    T: QueueKey + Display,
    F: FnOnce(T) -> Fut + Clone,
    Fut: Future<Output = Result<(), HandlerError>>,
{
    while let Some(key) = worker.next(&queue).await {
        let span = tracing::info_span!("run", key = key.to_string());
        let result = guarded_async(|| reconcile.clone()(T::clone(&key))).instrument(span).await;
        retries.settle(&name, &queue, &key, result);
    }
}

impl Retries {
    /// Decides when `key` runs next.
    fn settle<T: QueueKey + Display>(
        &self,
        name: &str,
        queue: &Queue<T>,
        key: &T,
        result: Result<(), HandlerError>,
    ) {
        let Some(error) = result.err().filter(|error| !self.is_gone(key, error)) else {
            return queue.forget(key);
        };
        let verdict = error.verdict();
        let retries = queue.num_requeues(key);
        let failed = matches!(verdict, Verdict::Stale | Verdict::Failed);
        if failed && error.retry_delay().is_none() && retries >= self.most {
            report!(
                ERROR,
                format_args!("{name} {key}"),
                { %key, retries, revisit_after = ?self.revisit_after, },
                "giving the key up: {error}"
            );
            queue.give_up(key);
            return self.revisit_after.into_iter().for_each(|delay| queue.add_after(key.clone(), delay));
        }
        match verdict {
            Verdict::Failed => {
                report!(ERROR, format_args!("{name} {key}"), { %key, attempt = retries + 1, }, "{error}")
            }
            _ => tracing::debug!(%key, "{error}"),
        }
        if !failed {
            queue.forget(key);
        }
        match error.retry_delay() {
            Some(delay) if verdict == Verdict::NotYet => queue.add_waiting(key.clone(), delay),
            Some(delay) => queue.add_after(key.clone(), delay),
            None if failed => _ = queue.add_rate_limited(key.clone()),
            None => {}
        }
    }

    /// Whether `error` says that the key's own object does not exist.
    fn is_gone(&self, key: &impl Display, error: &HandlerError) -> bool {
        let refusal = error.find::<ClientError>().filter(|error| error.is_not_found());
        let missing = refusal.and_then(|refusal| refusal.status()?.details.as_ref());
        missing.zip(self.kind.as_ref()).is_some_and(|(missing, kind)| {
            // The server puts the plural where the kind belongs.
            (&missing.group, &missing.kind) == (&kind.api().group, &kind.api().plural)
                && key.to_string().rsplit('/').next() == Some(&missing.name)
        })
    }
}
