//! What the probes answer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use remuda_generic::SharedControllerFactory;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{election::Standing, webhooks::Hosted};

pub(crate) type Check = Box<dyn Fn() -> Result<(), String> + Send + Sync>;

#[derive(Clone, Copy)]
pub(crate) enum Phase {
    InstallingCrds,
    Running,
    ShuttingDown,
}

pub(crate) struct Health {
    pub factory: SharedControllerFactory,
    pub standing: watch::Receiver<Standing>,
    pub webhooks: Hosted,
    pub checks: Vec<Check>,
    pub stall_limit: Duration,
    pub phase: Mutex<Phase>,
    /// When the program's runtime last ran a task of ours.
    pub heartbeat: Mutex<Instant>,
}

impl Health {
    /// Shows that the present runtime is alive, until the handle is dropped.
    pub fn beat(self: Arc<Self>) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                *self.heartbeat.lock() = Instant::now();
                tokio::time::sleep(self.stall_limit / 10).await;
            }
        }))
    }

    /// The faults that only a restart mends. An outage of the API server is not one.
    pub fn fatal_faults(&self) -> Vec<String> {
        let still = self.heartbeat.lock().elapsed();
        let stalled = (still > self.stall_limit).then(|| {
            format!("the async runtime has stood still for {still:.0?}; does a handler block its thread?")
        });
        let lost = match &*self.standing.borrow() {
            Standing::Lost(loss) => Some(format!("lost the Lease: {loss}")),
            _ => None,
        };
        stalled.into_iter().chain(lost).collect()
    }

    /// What keeps this process from working, or as a standby from taking over.
    pub fn obstacles(&self) -> Vec<String> {
        let mut obstacles = self.fatal_faults();
        let phase = *self.phase.lock();
        match phase {
            Phase::InstallingCrds => obstacles.push("installing CRDs".to_owned()),
            Phase::ShuttingDown => obstacles.push("shutting down".to_owned()),
            Phase::Running => {
                let caches = self.factory.readiness().err().into_iter().flat_map(|not_ready| not_ready.0);
                let awaited = caches.filter(|cause| self.webhooks.readiness_awaits(cause));
                obstacles.extend(awaited.map(|cause| cause.to_string()));
            }
        }
        if let Standing::Standby(Some(problem)) = &*self.standing.borrow()
            && !self.webhooks.are_served()
        {
            obstacles.push(problem.to_string());
        }
        obstacles.extend(self.checks.iter().filter_map(|check| check().err()));
        obstacles
    }
}
