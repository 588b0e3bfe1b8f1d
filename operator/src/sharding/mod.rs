//! Sharding on Leases: all replicas work, and each key has one owner at a time. This file runs a factory as one shard.
//!
//! Keys fall into fixed buckets. Each replica, or *member*, renews a Lease of its own, in which it *claims* its buckets.
//!
//! - [`assignment`] says which member should own which bucket. Members may disagree about that for a moment.
//! - A member works in a bucket only after it has claimed the bucket, and a later list has shown no other claim. If two
//!   members claim a bucket, the one that lists later sees the other's claim.
//! - A member gives up a claim only when no key of the bucket is running. The others take a silent member's buckets only
//!   by ending its Lease, once they have seen the Lease unchanged for its duration. By then that member has stopped.
//! - While any member may work, the members together hold the [`group_lease`], which plain leader election would use.
//!
//! Every decision rests on a consistent list, and every write on a resourceVersion. Watches only let the members react
//! sooner.

mod assignment;
mod group_lease;
mod member;
mod outbox;
mod own_lease;
mod ownership;
mod peers;
mod record;
mod workload;

use std::{
    str::FromStr,
    time::{Duration, Instant},
};

use futures::{FutureExt, future::BoxFuture};
pub(crate) use group_lease::group_identity;
pub(crate) use member::ShardMember;
use remuda_generic::{
    __private::{Leadership, ShardControl},
    SharedControllerFactory,
};
use tokio::sync::watch;
use workload::ShardWorkload;

use crate::{
    Error, LeaderElection, Timings,
    lease::{
        Status,
        driver::{Driver, first_attempt, unique_identity},
    },
    thread::Thread,
};

/// How long a replica remembers the deletion of an object that another replica owns, unless four lease durations are longer.
const DELETION_MEMORY: Duration = Duration::from_secs(300);

/// The name under which a set of replicas shares its work. It parses from `NAMESPACE/NAME`.
///
/// Replicas with a [`LeaderElection`] of the same name never work at the same time as the sharded replicas.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sharding(pub(crate) LeaderElection);

impl Sharding {
    /// Sharding on this Lease, and on one more Lease for each replica. The namespace must exist.
    pub fn new(namespace: &str, name: &str) -> Result<Self, Error> {
        LeaderElection::new(namespace, name).map(Self)
    }

    /// Sets the timings. Fails if two owners of a key could overlap, or if a replica could not renew in time.
    pub fn timings(self, timings: Timings) -> Result<Self, Error> {
        self.0.timings(timings).map(Self)
    }

    pub(crate) fn run<'a>(
        self,
        factory: &'a SharedControllerFactory,
        status: watch::Sender<Status>,
        shutdown: BoxFuture<'a, ()>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let (mut published, fence) = (status.subscribe(), status.subscribe());
            // `false` stops the factory for good. A replica that has yet to join must not be stopped. It owns no bucket,
            // so none of its handlers can start anyway.
            factory.fence(move || match &*fence.borrow() {
                Status::Undecided | Status::Standby(_) => true,
                status => status.may_work(Instant::now()),
            })?;
            let (LeaderElection { lease, timings }, identity) = (self.0, unique_identity());
            tracing::info!(%lease, identity, "joining the replicas that share the work");
            let member = ShardMember::new(lease.name(), identity, Instant::now());
            let control = ShardControl::new(factory, DELETION_MEMORY.max(timings.lease_duration * 4))?;
            let workload = ShardWorkload::new(factory.clone(), control, &member);
            let shutting_down = workload.shutting_down.clone();
            let driver =
                Driver { factory: factory.clone(), lease, identity: group_identity(), timings, status };
            let thread = Thread::spawn("remuda-sharding", async move |stop| {
                driver.run(member, &workload, stop).await?;
                workload.stale.into_inner().map_or(Ok(()), |stale| Err(Error::StaleCaches(stale)))
            })?;

            first_attempt(&mut published).await;
            let shutdown = shutting_down.run_until_cancelled(shutdown).map(|_| shutting_down.cancel());
            let outcome = factory.run(shutdown.boxed()).await.map_err(Error::from);
            factory.abort();
            let handover = if factory.is_drained() { Some(factory.handover().await) } else { None };
            thread.stop(handover).await.and(outcome)
        })
    }
}

impl FromStr for Sharding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse().map(Self)
    }
}
