//! [`Tasks`]: a set of background tasks that start together and are cancelled together.
//!
//! A task can be added before there is a runtime. It ends when its registration is unregistered, or when the set is
//! cancelled. A set may have a *fence*: a check before every poll of every task, such as "is the Lease still valid?". A
//! failed check cancels the set.

mod blocking;

use std::{
    future::{pending, poll_fn},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    task::Poll,
};

use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, Span};

use crate::{Registration, support::StartGate};

tokio::task_local! {
    static CURRENT: Tasks;
}

/// A set of tasks. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Tasks(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Opens when the set starts or closes. By then `runtime` is set, or `tracker` is closed.
    started: StartGate,
    runtime: OnceLock<Handle>,
    tracker: TaskTracker,
    cancel: CancellationToken,
    fence: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    span: OnceLock<Span>,
    /// The tasks that were launched and have not run to their end.
    unfinished: AtomicUsize,
}

impl Tasks {
    /// The set whose [`scope`](Self::scope) the caller is in, or else a new one that is running.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_else(|_| {
            let tasks = Self::default();
            tasks.start(&Handle::current());
            tasks
        })
    }

    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.clone(), future)
    }

    /// Runs `task` once the set is started. Unregistering ends it at its next await.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Registration {
        let task = Box::pin(task);
        let set = Arc::downgrade(&self.0);
        self.0.started.register(move || {
            let open = set.upgrade().filter(|set| !set.tracker.is_closed());
            open.map(|set| Self(set).launch(task)).unwrap_or_default()
        })
    }

    /// Runs `task` for one of the set's own tasks. Unlike `spawn`, it works while the set drains.
    pub fn spawn_from_task(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.clone().launch(Box::pin(task));
    }

    fn launch(self, mut task: BoxFuture<'static, ()>) -> Registration {
        let Some(runtime) = self.0.runtime.get().filter(|_| !self.is_cancelled()) else {
            return Registration::default();
        };
        self.0.unfinished.fetch_add(1, Ordering::AcqRel);
        if let Some(span) = self.0.span.get() {
            task = Box::pin(task.instrument(span.clone()));
        }
        let set = self.clone();
        let stop = self.0.cancel.child_token();
        let stopped = stop.clone();
        let task = async move {
            // This check comes before the poll, so that a cancelled task runs no further code.
            let may_step = || set.allows_step() && !stopped.is_cancelled();
            let steps = poll_fn(|cx| if may_step() { task.as_mut().poll(cx) } else { Poll::Pending });
            // A task that was unregistered counts as finished. Only one that was cancelled with the whole set does not.
            if stopped.run_until_cancelled(steps).await.is_some() || !set.is_cancelled() {
                set.0.unfinished.fetch_sub(1, Ordering::AcqRel);
            }
        };
        self.0.tracker.spawn_on(task, runtime);
        Registration::new(move || stop.cancel())
    }

    /// Sets the fence, which is called before each poll of each task. False if the set already has one.
    pub fn set_fence(&self, allows: Box<dyn Fn() -> bool + Send + Sync>) -> bool {
        self.0.fence.set(allows).is_ok()
    }

    pub fn is_fenced(&self) -> bool {
        self.0.fence.get().is_some()
    }

    /// Checks the fence, and cancels the whole set if the check fails.
    fn allows_step(&self) -> bool {
        let allows = self.0.fence.get().is_none_or(|allows| allows());
        if !allows {
            self.0.cancel.cancel();
        }
        allows
    }

    /// Whether a task of the set could take a step now.
    pub fn may_step(&self) -> bool {
        self.allows_step() && !self.is_cancelled()
    }

    /// Puts all that later tasks log into `span`.
    pub fn set_span(&self, span: Span) {
        self.0.span.get_or_init(|| span);
    }

    /// Never returns if the set is cancelled. An ordinary `await` notices that only when it has to wait.
    pub async fn stop_if_cancelled(&self) {
        if !self.may_step() {
            pending::<()>().await;
        }
    }

    /// Whether no task is running, and none was cancelled with the set.
    pub fn all_finished(&self) -> bool {
        self.0.unfinished.load(Ordering::Acquire) == 0
    }

    pub fn start(&self, runtime: &Handle) {
        self.0.runtime.get_or_init(|| runtime.clone());
        self.0.started.open();
    }

    pub fn is_running(&self) -> bool {
        self.0.runtime.get().is_some() && !self.0.tracker.is_closed()
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.cancel.is_cancelled()
    }

    /// Takes no more tasks, and drops those that wait for the start.
    pub fn close(&self) {
        self.0.tracker.close();
        self.0.started.open();
    }

    /// Ends each task at its next await.
    pub fn cancel(&self) {
        self.0.cancel.cancel();
        self.close();
    }

    pub async fn cancelled(&self) {
        self.0.cancel.cancelled().await;
    }

    /// Waits until the set is closed and every task has ended.
    pub async fn ended(&self) {
        self.0.tracker.wait().await;
    }

    pub async fn ended_or_cancelled(&self) {
        self.0.cancel.run_until_cancelled(self.ended()).await;
    }
}
