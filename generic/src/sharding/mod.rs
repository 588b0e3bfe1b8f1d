//! The factory's half of sharding: it runs only the keys of the buckets that this replica holds.
//!
//! Each key falls into one of the fixed [`Buckets`]. `remuda-operator` decides through Leases which buckets this
//! replica holds, and opens and closes them through a [`ShardControl`]. The `gate` then lets keys start or turns them
//! away.

mod buckets;
mod foreign_keys;
mod gate;

use std::{sync::Arc, time::Duration};

pub use buckets::Buckets;
pub use gate::ForwardedEnqueue;
use gate::ShardGate;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    Registration, RunError, SharedControllerFactory,
    cache::{Cause, SWEEP_EVERY},
    controller::SharedController,
    factory::Core,
    support::resource_label,
};

/// Says which keys a factory may run, and whether it leads. It starts with no bucket, and does not lead.
pub struct ShardControl {
    core: Arc<Core>,
    gate: Arc<ShardGate>,
    started: CancellationToken,
}

impl ShardControl {
    /// Makes the factory start only the keys of open buckets, and no [leader's task](crate::When::Leading) until
    /// [`lead`](Self::lead). Call it once, before the factory runs.
    ///
    /// A key that is woken without an object while its bucket is closed still runs if the bucket opens within `memory`.
    pub fn new(factory: &SharedControllerFactory, memory: Duration) -> Result<Self, RunError> {
        let Core { context, kinds, .. } = &*factory.core;
        let gate = Arc::new(ShardGate { memory, ..ShardGate::default() });
        if context.working.is_open() || context.gate.set(gate.clone()).is_err() {
            return Err(RunError::AlreadyRan);
        }
        let started = CancellationToken::new();
        let start = started.clone();
        context.working.register(move || {
            start.cancel();
            Registration::default()
        });
        let (swept, kinds, ready) = (gate.clone(), kinds.clone(), started.clone());
        context.caches.spawn(async move {
            ready.cancelled().await;
            loop {
                sleep(SWEEP_EVERY).await;
                swept.sweep(&kinds.controllers());
            }
        });
        Ok(Self { core: factory.core.clone(), gate, started })
    }

    /// Whether the caches were ever started. If not, they will show all that has been written so far.
    pub fn has_caches(&self) -> bool {
        let caches = &self.core.context.caches;
        caches.is_running() || caches.is_cancelled()
    }

    /// Whether the first lists have ended, so that keys could run.
    pub fn is_ready(&self) -> bool {
        self.started.is_cancelled()
    }

    /// Waits until [`is_ready`](Self::is_ready).
    pub fn ready(&self) -> impl Future<Output = ()> + use<> {
        self.started.clone().cancelled_owned()
    }

    /// Lets the keys of `buckets` start, and has each of them run once.
    pub fn open(&self, buckets: Buckets) {
        let mut state = self.gate.state.lock();
        state.open = state.open.union(&buckets);
        drop(state);
        let (gate, kinds) = (self.gate.clone(), self.core.kinds.clone());
        // Searching the caches takes time, which the caller may need for its Lease.
        self.core.context.caches.spawn(async move {
            kinds.controllers().iter().for_each(|controller| gate.queue_opened(controller, &buckets));
        });
    }

    /// Starts no further key of `buckets`. Those that are running go on.
    pub fn close(&self, buckets: &Buckets) {
        let mut state = self.gate.state.lock();
        state.open = state.open.difference(buckets);
    }

    /// The buckets in which a key is running. Once a handler was cancelled, every bucket counts as busy.
    pub fn busy(&self) -> Buckets {
        let workers = &self.core.context.workers;
        // Read the buckets first: a cancelled run leaves its bucket only after the cancellation is visible.
        let busy = self.gate.state.lock().running.keys().copied().collect();
        if workers.is_cancelled() && !workers.all_finished() { Buckets::all() } else { busy }
    }

    /// Waits until the last running key of some closed bucket has ended, unless one has since the last call.
    pub async fn drained(&self) {
        self.gate.drained.notified().await;
    }

    /// Takes the oldest `enqueue` that waits to be sent to the other replicas.
    pub fn next_forwarded(&self) -> Option<ForwardedEnqueue> {
        self.gate.forwarded.lock().pop()
    }

    /// Queues the keys that other replicas have forwarded, if their buckets are open here.
    pub fn receive(&self, forwarded: Vec<ForwardedEnqueue>) {
        if forwarded.is_empty() || !self.is_ready() {
            return;
        }
        let kinds = self.core.kinds.clone();
        self.core.context.caches.spawn(async move {
            kinds.controllers().iter().for_each(|controller| enqueue_forwarded(controller, &forwarded));
        });
    }

    /// Starts the leader's tasks. They run until the factory stops.
    pub fn lead(&self) {
        self.core.context.leading.open();
    }
}

fn enqueue_forwarded(controller: &Arc<SharedController>, forwarded: &[ForwardedEnqueue]) {
    let label = resource_label(&controller.informer.resource);
    for ForwardedEnqueue(_, key) in forwarded.iter().filter(|one| one.0 == label && controller.has_handlers())
    {
        match key.as_deref().map(str::parse) {
            Some(Ok(key)) => controller.wake(key, &Cause::Enqueued.into()),
            Some(Err(_)) => {}
            None => controller.wake_everything(),
        }
    }
}
