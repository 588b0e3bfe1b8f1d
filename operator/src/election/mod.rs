//! Leader election on a Lease, by client-go's rules.
//!
//! - A standby takes a Lease that has no holder, or that it has seen unchanged for the Lease's own duration.
//! - A leader may work until the renew deadline after it *sent* its last successful renewal. A standby starts its
//!   longer count after that renewal *arrived*, so the two never overlap. No clock is compared with another.
//! - The Lease is kept from a thread and connections of its own, and the factory checks the deadline by itself before
//!   each step of a handler. So neither depends on the other being scheduled.

mod campaign;
mod expiry;
mod lock;
mod settings;
mod standing;

use std::time::Duration;

use campaign::Campaign;
pub(crate) use campaign::{Parting, RACE_PAUSE, is_lost_race, part};
pub(crate) use expiry::{Expiry, term_of};
use futures::future::BoxFuture;
pub(crate) use lock::{HANDOVER, Lock, handover_in, holder, unique_identity};
use prometheus_client::registry::Registry;
use remuda_generic::{
    __private::{Handover, Leadership},
    SharedControllerFactory,
};
pub use settings::{LeaderElection, Timings};
use standing::LeaderGauge;
pub(crate) use standing::Standing;
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};

use crate::{Error, thread::Thread};

/// How long the caches wait for the first attempt at the Lease. If that wins, their first list is current already.
pub(crate) const FIRST_ATTEMPT: Duration = Duration::from_secs(1);

impl LeaderElection {
    pub(crate) fn register_metrics(&self, registry: &mut Registry, standing: watch::Receiver<Standing>) {
        registry.register_collector(Box::new(LeaderGauge { name: self.lease.name().to_owned(), standing }));
    }

    pub(crate) fn run<'a>(
        self,
        factory: &'a SharedControllerFactory,
        standing: watch::Sender<Standing>,
        mut shutdown: BoxFuture<'a, ()>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let mut seen = standing.subscribe();
            let fence = standing.subscribe();
            factory.fence(move || fence.borrow().may_work())?;
            let its_factory = factory.clone();
            let (won, inherited) = oneshot::channel();
            let thread = Thread::spawn("remuda-election", async move |parting| {
                let lock = Lock::new(its_factory.rest(), self, unique_identity())?;
                Campaign::new(&lock, &its_factory, standing).run(won, parting, || its_factory.abort()).await
            })?;

            let elected = async {
                drop(timeout(FIRST_ATTEMPT, seen.wait_for(|now| !matches!(now, Standing::Undecided))).await);
                if !seen.borrow().may_work() {
                    factory.start().await;
                }
                seen.wait_for(Standing::may_work).await.ok()?;
                Some(factory.take_over(&inherited.await.ok()?).await)
            };
            let elected = tokio::select! {
                biased;
                () = &mut shutdown => None,
                () = factory.stopped() => None,
                elected = elected => elected,
            };
            let has_worked = matches!(elected, Some(Ok(())));
            let outcome = match elected {
                Some(Ok(())) => factory.run(shutdown).await.map_err(Error::from),
                Some(Err(stale)) => Err(Error::StaleCaches(stale)),
                None => Ok(()),
            };
            factory.abort();
            // Caches that never caught up say nothing about what the leader before wrote.
            let handover = if has_worked { factory.handover().await } else { Handover::unknown() };
            let parting = if factory.is_drained() { Parting::Release(handover) } else { Parting::LetExpire };
            thread.stop(parting).await.and(outcome)
        })
    }
}
