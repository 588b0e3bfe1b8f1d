//! Background tasks that can be asked for before there is a runtime, and that all end together.

use std::{
    future::{Future, pending, poll_fn},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    task::Poll,
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

pub(crate) struct Tasks {
    phase: Mutex<Phase>,
    tracker: TaskTracker,
    cancel: CancellationToken,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    fence: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    /// The tasks that were launched and have not run to their end.
    unfinished: AtomicUsize,
}

impl Progress {
    /// Whether a task may take a step. A fence that says no cancels the whole set.
    fn allows_step(&self, cancel: &CancellationToken) -> bool {
        if self.fence.get().is_some_and(|allows| !allows()) {
            cancel.cancel();
        }
        !cancel.is_cancelled()
    }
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
            progress: Arc::default(),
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

    fn launch(&self, mut task: BoxFuture<'static, ()>, runtime: &Handle) {
        let (cancel, progress) = (self.cancel.clone(), self.progress.clone());
        progress.unfinished.fetch_add(1, Ordering::AcqRel);
        let task = async move {
            // This is checked first, so that a task makes no further step once it is to end.
            let steps =
                poll_fn(
                    |cx| if progress.allows_step(&cancel) { task.as_mut().poll(cx) } else { Poll::Pending },
                );
            if cancel.run_until_cancelled(steps).await.is_some() {
                progress.unfinished.fetch_sub(1, Ordering::AcqRel);
            }
        };
        self.tracker.spawn_on(task, runtime);
    }

    /// Has `allows` asked before each step of each task. False if there is a fence already.
    pub fn set_fence(&self, allows: Box<dyn Fn() -> bool + Send + Sync>) -> bool {
        self.progress.fence.set(allows).is_ok()
    }

    /// Ends the calling task here if it is to end. Other awaits do so only when they have to wait.
    pub async fn checkpoint(&self) {
        if !self.progress.allows_step(&self.cancel) {
            pending::<()>().await;
        }
    }

    /// Whether no task is running, and none was cut short.
    pub fn all_finished(&self) -> bool {
        self.progress.unfinished.load(Ordering::Acquire) == 0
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

    /// Counts as a task of the set until it is dropped.
    pub fn token(&self) -> TaskTrackerToken {
        self.tracker.token()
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
