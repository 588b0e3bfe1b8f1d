//! Leader election on a Lease, by client-go's rules. This file has the public settings, and runs a factory while its replica leads.
//!
//! - A standby takes a Lease that has no holder, or that it has seen unchanged for the Lease's own duration.
//! - A leader may work until the renew deadline after it *sent* its last successful renewal. A standby starts its longer
//!   wait after that renewal *arrived*, so the two never overlap.
//! - A new leader starts no handler until its caches show the previous leader's writes.

mod candidate;

use std::{str::FromStr, time::Instant};

pub(crate) use candidate::Candidate;
use futures::future::{BoxFuture, LocalBoxFuture};
use remuda_generic::{
    __private::{Handover, Leadership},
    SharedControllerFactory,
};
use remuda_rest::{
    __private::{is_dns_label, is_dns_subdomain},
    Key,
};
use tokio::sync::{mpsc, watch};

use crate::{
    Error, Timings,
    lease::{
        Status,
        driver::{Driver, Workload, first_attempt, unique_identity},
        machine::{Command, Event},
    },
    thread::Thread,
};

/// Tells [`LeaderElection::run`] that this replica has won, and what its caches must catch up with.
struct Elected(mpsc::UnboundedSender<Handover>);

impl Workload for Elected {
    fn execute(&self, command: Command) -> Option<LocalBoxFuture<'_, Event>> {
        if let Command::CatchUp(handover) = command {
            drop(self.0.send(handover));
        }
        None
    }
}

/// The Lease that a set of replicas competes for. It parses from `NAMESPACE/NAME`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[doc(alias = "LeaderElectionConfig")]
pub struct LeaderElection {
    pub(crate) lease: Key,
    pub(crate) timings: Timings,
}

impl LeaderElection {
    /// An election on this Lease, which is created if it does not exist. The namespace must exist.
    pub fn new(namespace: &str, name: &str) -> Result<Self, Error> {
        let problem = if !is_dns_label(namespace) {
            format!("{namespace:?} is not a namespace; use up to 63 lower-case letters, digits or '-'")
        } else if !is_dns_subdomain(name) {
            format!("{name:?} is not a Lease's name; use up to 253 lower-case letters, digits, '-' or '.'")
        } else {
            return Ok(Self { lease: Key::namespaced(namespace, name), timings: Timings::default() });
        };
        Err(Error::InvalidElection(problem))
    }

    /// Sets the timings. Fails if two leaders could overlap, or if a leader could not renew in time.
    pub fn timings(self, timings: Timings) -> Result<Self, Error> {
        timings.check().map_err(Error::InvalidElection)?;
        Ok(Self { timings, ..self })
    }

    pub(crate) fn run<'a>(
        self,
        factory: &'a SharedControllerFactory,
        status: watch::Sender<Status>,
        mut shutdown: BoxFuture<'a, ()>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let (mut published, fence) = (status.subscribe(), status.subscribe());
            factory.fence(move || fence.borrow().may_work(Instant::now()))?;
            let (Self { lease, timings }, identity) = (self, unique_identity());
            tracing::info!(%lease, identity, "competing for the Lease");
            let driver = Driver { factory: factory.clone(), lease, identity, timings, status };
            let (elected, mut handover) = mpsc::unbounded_channel();
            let thread = Thread::spawn("remuda-election", async move |stop| {
                driver.run(Candidate::new(Instant::now()), &Elected(elected), stop).await
            })?;

            let catch_up = async {
                first_attempt(&mut published).await;
                if !published.borrow().may_work(Instant::now()) {
                    factory.start().await;
                }
                Some(factory.take_over(&handover.recv().await?).await)
            };
            let caught_up = tokio::select! {
                biased;
                () = &mut shutdown => None,
                () = factory.stopped() => None,
                caught_up = catch_up => caught_up,
            };
            let has_worked = matches!(caught_up, Some(Ok(())));
            let outcome = match caught_up {
                Some(Ok(())) => factory.run(shutdown).await.map_err(Error::from),
                Some(Err(stale)) => Err(Error::StaleCaches(stale)),
                None => Ok(()),
            };
            factory.abort();
            // Caches that never caught up say nothing about what the previous leader wrote.
            let handover = if has_worked { factory.handover().await } else { Handover::unknown() };
            thread.stop(factory.is_drained().then_some(handover)).await.and(outcome)
        })
    }
}

impl FromStr for LeaderElection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || Error::InvalidElection(format!("{text:?} names no Lease; write NAMESPACE/NAME"));
        text.split_once('/').ok_or_else(malformed).and_then(|(namespace, name)| Self::new(namespace, name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_lease_is_named() {
        assert_eq!("shop/a.b-c".parse::<LeaderElection>().unwrap().lease, Key::namespaced("shop", "a.b-c"));
        for bad in ["", "lease", "/lease", "shop/", "shop/a/b", "Shop/a", "a.b/c", "shop/a,b=c", "shop/a..b"]
        {
            assert!(bad.parse::<LeaderElection>().is_err(), "{bad}");
        }
    }
}
