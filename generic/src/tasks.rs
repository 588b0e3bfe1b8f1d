//! Background tasks that can be asked for before there is a runtime, and that all end together.

use std::future::Future;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) struct Tasks {
    phase: Mutex<Phase>,
    tracker: TaskTracker,
    cancel: CancellationToken,
}

enum Phase {
    Waiting(Vec<BoxFuture<'static, ()>>),
    Running(Handle),
    Closed,
}

impl Tasks {
    pub fn new() -> Self {
        Self {
            phase: Mutex::new(Phase::Waiting(Vec::new())),
            tracker: TaskTracker::new(),
            cancel: CancellationToken::new(),
        }
    }

    /// Runs `task` once the set is started, until it ends or the set is cancelled.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = Box::pin(task);
        let mut phase = self.phase.lock();
        let runtime = match &mut *phase {
            Phase::Waiting(waiting) => return waiting.push(task),
            Phase::Running(runtime) => Some(runtime.clone()),
            Phase::Closed => None,
        };
        drop(phase);
        if let Some(runtime) = runtime {
            self.launch(task, &runtime);
        }
    }

    fn launch(&self, task: BoxFuture<'static, ()>, runtime: &Handle) {
        let cancelled = self.cancel.clone().cancelled_owned();
        let task = async {
            // Cancellation is checked first, so that a task makes no further step once it is asked for.
            tokio::select! { biased; () = cancelled => {}, () = task => {} }
        };
        self.tracker.spawn_on(task, runtime);
    }

    pub fn start(&self, runtime: &Handle) {
        let mut phase = self.phase.lock();
        if let Phase::Waiting(waiting) = &mut *phase {
            let waiting = std::mem::take(waiting);
            *phase = Phase::Running(runtime.clone());
            drop(phase);
            waiting.into_iter().for_each(|task| self.launch(task, runtime));
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(*self.phase.lock(), Phase::Running(_))
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_cancelled()
    }

    /// Takes no more tasks.
    pub fn close(&self) {
        let _dropped = std::mem::replace(&mut *self.phase.lock(), Phase::Closed);
        self.tracker.close();
    }

    /// Ends each task at its next await.
    pub fn cancel(&self) {
        self.cancel.cancel();
        self.close();
    }

    pub async fn cancelled(&self) {
        self.cancel.cancelled().await;
    }

    /// Waits until the set is closed and every task has ended.
    pub async fn ended(&self) {
        self.tracker.wait().await;
    }

    pub async fn ended_or_cancelled(&self) {
        self.cancel.run_until_cancelled(self.ended()).await;
    }
}
