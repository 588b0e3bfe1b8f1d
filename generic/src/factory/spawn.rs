//! Background tasks that the user adds to a factory. They run only on the leader, or on every replica, and stop with
//! the factory.

use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::SharedControllerFactory;
use crate::{
    HandlerError, Registration,
    support::{LONGEST_DELAY, StartGate, Verdict, guarded_async, report},
};

/// When a [task](SharedControllerFactory::spawn) runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "NeedLeaderElection")]
pub enum When {
    /// Only while handlers run. With several replicas, sharded or not, the task runs only on the leader, and never
    /// after its Lease has expired.
    Leading,
    /// While the caches do, so also on a standby.
    Always,
}

impl SharedControllerFactory {
    /// Runs `task` once. A failure or a panic is logged. The workers of a [`work::run`](crate::work::run) that it
    /// awaits follow `when` too.
    ///
    /// Its token is cancelled when it is unregistered, and when [`run`](Self::run) begins to shut down, which then waits
    /// for it as for a handler. [`abort`](Self::abort), the loss of the Lease and the shutdown of a standby cancel it at
    /// its next `await`.
    #[doc(alias = "Runnable")]
    pub fn spawn<F, Fut>(&self, name: &str, when: When, task: F) -> Registration
    where
        F: FnOnce(CancellationToken) -> Fut + Send + 'static,
        Fut: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        if let Some(notes) = &self.core.preview {
            notes.tasks.lock().push(name.to_owned());
            return Registration::default();
        }
        let context = &self.core.context;
        let tasks = match when {
            When::Leading => context.workers.clone(),
            When::Always => context.background.clone(),
        };
        let name = name.to_owned();
        let stop = context.draining.child_token();
        let token = stop.clone();
        let task = tasks.scope(async move {
            let span = tracing::info_span!("task", name);
            if let Some(error) = failure_of(guarded_async(|| task(token)).instrument(span).await) {
                report!(ERROR, "factory", {}, "task {name}: {error}");
            }
        });
        let set = tasks.clone();
        let spawned = match when {
            When::Leading => context.leading.register(move || set.spawn(task)),
            When::Always => set.spawn(task),
        };
        let draining = context.draining.clone();
        let leading = (when == When::Leading).then(|| context.leading.clone());
        Registration::new(move || {
            stop.cancel();
            // A task that has started is allowed to finish.
            let has_started = tasks.is_running() && leading.as_ref().is_none_or(StartGate::is_open);
            if !has_started && !draining.is_cancelled() {
                spawned.unregister();
            }
        })
    }

    /// Calls `task` when handlers start and then every `period`, of at least 1 ms, but never twice at once.
    ///
    /// Like a handler, it runs only on the leader and is drained at shutdown. A failure or a panic is logged, and the
    /// next call comes on time.
    pub fn every<F, Fut>(&self, name: &str, period: Duration, task: F) -> Registration
    where
        F: FnOnce() -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let context = self.core.context.clone();
        let owned_name = name.to_owned();
        self.spawn(name, When::Leading, async move |stop| {
            let name = owned_name;
            let mut ticks = interval(period.clamp(Duration::from_millis(1), LONGEST_DELAY));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            while stop.run_until_cancelled(ticks.tick()).await.is_some() {
                context.workers.stop_if_cancelled().await;
                let span = tracing::info_span!(parent: None, "periodic", name);
                if let Some(error) = failure_of(guarded_async(task.clone()).instrument(span).await) {
                    report!(ERROR, "factory", {}, "periodic task {name}: {error}");
                }
                context.turns.give_way().await;
            }
            Ok(())
        })
    }
}

fn failure_of(result: Result<(), HandlerError>) -> Option<HandlerError> {
    result.err().filter(|error| error.verdict() == Verdict::Failed)
}
