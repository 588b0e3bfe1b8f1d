use std::{future::Future, time::Duration};

use tokio::time::{MissedTickBehavior, interval};
use tracing::Instrument;

use super::SharedControllerFactory;
use crate::{
    HandlerError, Registration,
    error::{Verdict, guarded_async},
    queue::LONGEST_DELAY,
    report::report,
};

impl SharedControllerFactory {
    /// Calls `task` when handlers start and then every `period`, of at least 1 ms, but never twice at once.
    ///
    /// Like a handler, it runs only on the leader and is drained at shutdown. A failure or a panic is logged, and the
    /// next call comes on time.
    pub fn every<F, Fut>(&self, name: &str, period: Duration, task: F) -> Registration
    where
        F: FnOnce() -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let (name, draining) = (name.to_owned(), self.core.context.draining.child_token());
        let (stop, context) = (draining.clone(), self.core.context.clone());
        self.core.context.workers.spawn(async move {
            let mut ticks = interval(period.clamp(Duration::from_millis(1), LONGEST_DELAY));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            while draining.run_until_cancelled(ticks.tick()).await.is_some() {
                context.workers.checkpoint().await;
                let result =
                    guarded_async(task.clone()).instrument(tracing::info_span!("periodic", name)).await;
                if let Some(error) = result.err().filter(|error| error.verdict() == Verdict::Failed) {
                    report!(ERROR, "factory", {}, "periodic task {name}: {error}");
                }
                context.turns.give_way().await;
            }
        });
        Registration::new(move || stop.cancel())
    }
}
