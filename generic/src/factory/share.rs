//! What sharding needs of a factory. `remuda-operator` has one that is built on this.

use std::{fmt, sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{Core, SharedControllerFactory};
use crate::{Buckets, Referral, Registration, RunError, division::Division};

/// Says which keys a factory may run, and whether it leads. It starts with no bucket, and does not lead.
pub struct Share {
    core: Arc<Core>,
    division: Arc<Division>,
    started: CancellationToken,
}

impl SharedControllerFactory {
    /// Makes [`run`](Self::run) start only the keys of the buckets that the share has opened, and no
    /// [leader's task](crate::When::Leading) until it leads. Call it once, before `run`.
    ///
    /// A key that is woken without an object while its bucket is closed runs if the bucket opens within `memory`.
    pub fn share(&self, memory: Duration) -> Result<Share, RunError> {
        let context = &self.core.context;
        let division = Arc::new(Division::new(memory));
        if context.working.is_open() || context.division.set(division.clone()).is_err() {
            return Err(RunError::AlreadyRan);
        }
        let started = CancellationToken::new();
        let start = started.clone();
        context.working.register(move || {
            start.cancel();
            Registration::default()
        });
        Ok(Share { core: self.core.clone(), division, started })
    }
}

impl Share {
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

    /// The buckets whose keys may start.
    pub fn opened(&self) -> Buckets {
        self.division.opened()
    }

    /// Lets the keys of `buckets` start, and has each of them run once.
    pub fn open(&self, buckets: Buckets) {
        self.division.open(&buckets);
        let kinds = self.core.kinds.clone();
        // Searching the caches takes time, which the caller may need for its Lease.
        self.core.context.caches.spawn(async move {
            kinds.controllers().iter().for_each(|controller| controller.arrive(&buckets));
        });
    }

    /// Starts no further key of `buckets`. Those that are running go on.
    pub fn close(&self, buckets: &Buckets) {
        self.division.close(buckets);
    }

    /// The buckets in which a key is running. Once a handler was cut short, that is all of them.
    pub fn busy(&self) -> Buckets {
        let workers = &self.core.context.workers;
        // A cancelled run leaves its bucket after the set was cancelled, so this order misses none.
        let busy = self.division.busy();
        if workers.is_cancelled() && !workers.all_finished() { Buckets::all() } else { busy }
    }

    /// Waits until the last running key of some closed bucket has ended, unless one has since the last call.
    pub async fn drained(&self) {
        self.division.drained.notified().await;
    }

    /// Takes the oldest `enqueue` that waits to be sent to the other replicas.
    pub fn next_referral(&self) -> Option<Referral> {
        self.division.next_referral()
    }

    /// Runs those of the keys that other replicas have enqueued whose buckets are open.
    pub fn receive(&self, referrals: Vec<Referral>) {
        if referrals.is_empty() || !self.is_ready() {
            return;
        }
        let kinds = self.core.kinds.clone();
        self.core.context.caches.spawn(async move {
            kinds.controllers().iter().for_each(|controller| controller.take_referrals(&referrals));
        });
    }

    /// Starts the leader's tasks. They run until the factory stops.
    pub fn lead(&self) {
        self.core.context.leading.open();
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Share").field(&self.opened()).finish()
    }
}
