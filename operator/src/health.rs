//! Decides what the `/healthz` and `/readyz` probes answer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use remuda_generic::{CacheError, SharedControllerFactory};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{lease::Status, webhooks::ServesWebhooks};

pub(crate) type ReadinessCheck = Box<dyn Fn() -> Result<(), String> + Send + Sync>;

#[derive(Clone, Copy)]
pub(crate) enum OperatorPhase {
    InstallingCrds,
    Running,
    ShuttingDown,
}

pub(crate) struct Health {
    pub factory: SharedControllerFactory,
    pub status: watch::Receiver<Status>,
    pub webhooks: Option<Arc<dyn ServesWebhooks>>,
    pub checks: Vec<ReadinessCheck>,
    pub stall_limit: Duration,
    pub phase: Mutex<OperatorPhase>,
    /// When the program's async runtime last ran the task of [`Health::watch_runtime`].
    pub runtime_alive_at: Mutex<Instant>,
}

impl Health {
    /// Spawns a task that proves that the current runtime is making progress, until the handle is dropped.
    pub fn watch_runtime(self: Arc<Self>) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                *self.runtime_alive_at.lock() = Instant::now();
                tokio::time::sleep(self.stall_limit / 10).await;
            }
        }))
    }

    /// Why `/healthz` fails: the faults that only a restart repairs. An outage of the API server is not such a fault.
    pub fn liveness_failures(&self) -> Vec<String> {
        let still = self.runtime_alive_at.lock().elapsed();
        let stalled = (still > self.stall_limit).then(|| {
            format!("the async runtime has stood still for {still:.0?}; does a handler block its thread?")
        });
        let lost = match &*self.status.borrow() {
            Status::Lost(loss) => Some(format!("lost the Lease: {loss}")),
            _ => None,
        };
        stalled.into_iter().chain(lost).collect()
    }

    /// Why `/readyz` fails: whatever keeps this process from working or, as a standby, from taking over.
    pub fn readiness_failures(&self) -> Vec<String> {
        let mut failures = self.liveness_failures();
        let phase = *self.phase.lock();
        match phase {
            OperatorPhase::InstallingCrds => failures.push("installing CRDs".to_owned()),
            OperatorPhase::ShuttingDown => failures.push("shutting down".to_owned()),
            OperatorPhase::Running => {
                let caches = self.factory.readiness().err().into_iter().flat_map(|not_ready| not_ready.0);
                let awaited = caches.filter(|cause| self.awaits(cause));
                failures.extend(awaited.map(|cause| cause.to_string()));
            }
        }
        if let Status::Standby(Some(problem)) = &*self.status.borrow()
            && self.webhooks.is_none()
        {
            failures.push(problem.to_string());
        }
        failures.extend(self.checks.iter().filter_map(|check| check().err()));
        failures
    }

    /// Whether the operator is unready because of `cache`. A Service routes webhook calls only to ready pods. So with
    /// webhooks a failing cache does not count, and neither does a first list that may be waiting for this process's
    /// conversion webhook.
    fn awaits(&self, cache: &CacheError) -> bool {
        let is_filling = matches!(cache, CacheError::NotFilled { .. });
        self.webhooks.as_ref().is_none_or(|webhooks| is_filling && !webhooks.converts())
    }
}
