//! Sharding on Leases: all replicas work, and each key has one owner at a time.
//!
//! Keys fall into fixed buckets. Each replica, or *member*, renews one Lease of its own, which names its buckets.
//!
//! - [`assignment`] says which member should have which bucket. Members may disagree about that for a moment.
//! - A member works in a bucket only after it has named it, and a later list has shown that no other member does. Of two
//!   that name a bucket, the one that lists later sees the other.
//! - It stops naming a bucket only when none of its keys is running. Others take a silent member's buckets only by
//!   ending its Lease, once they have seen it unchanged for its duration. By then it has fenced itself.
//! - The [`group`] holds the Lease that plain leader election would use, for as long as any member may work.
//!
//! Every decision rests on a consistent list, and every write on a version. Watches only make it prompt.

mod assignment;
mod group;
mod heartbeat;
mod holdings;
mod member;
mod news;
mod outbox;
mod peers;
mod record;

use std::{fmt, str::FromStr, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use member::Member;
use prometheus_client::{
    collector::Collector, encoding::DescriptorEncoder, metrics::MetricType, registry::Registry,
};
use remuda_generic::{
    __private::{Buckets, Leadership, ShardControl},
    SharedControllerFactory,
};
use tokio::{runtime::Handle, sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Error, LeaderElection, Timings,
    election::{FIRST_ATTEMPT, Lock, Parting, Standing},
    thread::Thread,
};

/// How long a replica remembers that an object of another was deleted, unless four lease durations are longer.
const DELETION_MEMORY: Duration = Duration::from_secs(300);

/// The name under which a set of replicas shares its work. It parses from `NAMESPACE/NAME`.
///
/// Replicas with a [`LeaderElection`] of the same name never work at the same time as these.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sharding(pub(crate) LeaderElection);

impl Sharding {
    /// Sharding on this Lease, and one beside it for each replica. The namespace must exist.
    pub fn new(namespace: &str, name: &str) -> Result<Self, Error> {
        LeaderElection::new(namespace, name).map(Self)
    }

    /// Sets the pace. Fails if two owners of a key could overlap, or if a replica could not renew in time.
    pub fn timings(self, timings: Timings) -> Result<Self, Error> {
        self.0.timings(timings).map(Self)
    }

    pub(crate) fn register_metrics(&self, registry: &mut Registry, standing: watch::Receiver<Standing>) {
        self.0.register_metrics(registry, standing.clone());
        registry.register_collector(Box::new(ShareGauge { name: self.0.lease.name().to_owned(), standing }));
    }

    pub(crate) fn run<'a>(
        self,
        factory: &'a SharedControllerFactory,
        standing: watch::Sender<Standing>,
        shutdown: BoxFuture<'a, ()>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let mut seen = standing.subscribe();
            let fence = standing.subscribe();
            // A replica that has yet to join has no bucket and does not lead, so its workers only wait.
            factory.fence(move || {
                let standing = fence.borrow();
                matches!(*standing, Standing::Undecided | Standing::Standby(_)) || standing.may_work()
            })?;
            let share = ShardControl::new(factory, DELETION_MEMORY.max(self.0.timings.lease_duration * 4))?;
            let leaving = CancellationToken::new();
            let holdings = holdings::Holdings::new(factory.clone(), share, Handle::current());
            let its_factory = factory.clone();
            let its_leaving = leaving.clone();
            let thread = Thread::spawn("remuda-sharding", async move |parting| {
                let lock = Lock::new(its_factory.rest(), self.0, group::identity())?;
                Member::new(&lock, holdings, standing, its_leaving).run(parting, || its_factory.abort()).await
            })?;

            // Caches that start after the first look at the Leases need not catch up with what it shows.
            drop(timeout(FIRST_ATTEMPT, seen.wait_for(|now| !matches!(now, Standing::Undecided))).await);
            let leave = async {
                tokio::select! {
                    () = shutdown => leaving.cancel(),
                    () = leaving.cancelled() => {}
                }
            };
            let outcome = factory.run(leave.boxed()).await.map_err(Error::from);
            factory.abort();
            let parting = if factory.is_drained() {
                Parting::Release(factory.handover().await)
            } else {
                Parting::LetExpire
            };
            thread.stop(parting).await.and(outcome)
        })
    }
}

impl FromStr for Sharding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse().map(Self)
    }
}

#[derive(Debug)]
struct ShareGauge {
    name: String,
    standing: watch::Receiver<Standing>,
}

impl Collector for ShareGauge {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "The part of all keys that this process may run, from 0 to 1";
        let share = match &*self.standing.borrow() {
            standing @ Standing::Sharing { buckets, .. } if standing.may_work() => {
                *buckets as f64 / Buckets::COUNT as f64
            }
            _ => 0.0,
        };
        encoder
            .encode_descriptor("remuda_shard_share", help, None, MetricType::Gauge)?
            .encode_family(&[("name", self.name.as_str())])?
            .encode_gauge(&share)
    }
}
