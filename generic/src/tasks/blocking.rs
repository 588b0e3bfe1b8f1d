//! Keeps code that may block off the runtime's threads, without a thread for each task.

use std::{
    sync::Arc,
    task::{Context, Wake, Waker},
};

use tokio::{sync::Notify, task::spawn_blocking};

use super::Tasks;
use crate::Registration;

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
                let poll = spawn_blocking(move || {
                    let is_pending = task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending();
                    is_pending.then_some((task, counted))
                });
                let Ok(Some((waiting, _))) = poll.await else { return };
                task = waiting;
                woken.0.notified().await;
            }
        })
    }
}
