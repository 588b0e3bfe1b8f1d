//! Keeps code that may block off the runtime's threads, without a thread for each task.

use std::{
    convert::Infallible,
    sync::{Arc, mpsc},
    task::{Context, Wake, Waker},
    time::Duration,
};

use tokio::{sync::Notify, task::spawn_blocking};

use super::Tasks;
use crate::Registration;

/// How long a runtime that shuts down keeps its timers for a poll that is under way.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(2);

/// When dropped, waits until the poll that holds the sender has ended.
///
/// A runtime that shuts down drops its tasks, then stops its timers, and only then waits for the blocking pool. A timer
/// that is polled after that panics, and every request has one. A task that holds this guard delays the second step.
struct AwaitPollOnDrop(mpsc::Receiver<Infallible>);

impl Drop for AwaitPollOnDrop {
    fn drop(&mut self) {
        let Err(_ended_or_overdue) = self.0.recv_timeout(SHUTDOWN_WAIT);
    }
}

/// Keeps a wake that comes during a poll until that poll has ended.
struct Woken(Notify);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Tasks {
    /// Like [`spawn`](Self::spawn), but each poll takes a thread of the blocking pool. A task that waits holds none.
    pub fn spawn_blocking(&self, task: impl Future<Output = ()> + Send + 'static) -> Registration {
        let tracker = self.0.tracker.clone();
        self.spawn(async move {
            let woken = Arc::new(Woken(Notify::new()));
            let mut task = Box::pin(task);
            loop {
                let waker = Waker::from(woken.clone());
                // A poll cannot be cancelled, so it counts as a task of the set until it returns.
                let counted = tracker.token();
                let (polling, ended) = mpsc::channel();
                let guard = AwaitPollOnDrop(ended);
                let poll = spawn_blocking(move || {
                    let _polling = polling;
                    let is_pending = task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending();
                    is_pending.then_some((task, counted))
                });
                // The guard has a task of its own, so that cancelling this one blocks no thread.
                let guarded = tokio::spawn(async move {
                    let _guard = guard;
                    poll.await
                });
                let Ok(Ok(Some((waiting, _)))) = guarded.await else { return };
                task = waiting;
                woken.0.notified().await;
            }
        })
    }
}
