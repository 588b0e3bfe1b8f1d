//! Runs each cluster's factories, one after the other, and keeps its status.
//!
//! All supervisors are polled by the one leader's task, so they take no step past the Lease, and its drain waits for
//! theirs. Each waits only for its own cluster.

use std::{
    collections::HashSet,
    convert::Infallible,
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use remuda_generic::{
    __private::{RemoteCluster, announce, guarded},
    Backoff, CacheError, ClientError, NotReady, RunError, SharedControllerFactory,
};
use remuda_rest::{ErrorKind, Rest};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Cluster, ClusterFault, ClusterStatus, Clusters, membership::Source};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// How often the caches are looked at.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// How often a server that answered is asked again, and how long it gets. A silent watch takes a minute to fail.
const PROBE_PERIOD: Duration = Duration::from_secs(10);
/// How long a server gets to answer while its handlers are being drained.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Supervisors {
    pub home: SharedControllerFactory,
    pub set: Clusters,
    /// Cancelled at shutdown.
    pub stop: CancellationToken,
}

/// Calls its function when dropped, as when the Lease is lost.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Supervisors {
    pub async fn run(&self) {
        let mut changes = self.set.membership.subscribe();
        let mut supervised = HashSet::new();
        let mut supervisors = FuturesUnordered::new();
        while !self.stop.is_cancelled() {
            let names: Vec<String> = changes.borrow_and_update().names().cloned().collect();
            for name in names {
                if supervised.insert(name.clone()) {
                    supervisors.push(self.supervise(name));
                }
            }
            tokio::select! {
                () = self.stop.cancelled() => {}
                _ = changes.changed() => {}
                Some(name) = supervisors.next() => drop(supervised.remove(&name)),
            }
        }
        while supervisors.next().await.is_some() {}
    }

    /// Ends when the cluster is removed, or at shutdown.
    async fn supervise(&self, name: String) -> String {
        let membership = &self.set.membership;
        let _forget = OnDrop(|| drop(membership.set_status(&name, None)));
        let mut failures = 0;
        while let Some(source) = membership.source(&name).filter(|_| !self.stop.is_cancelled()) {
            if failures == 0 {
                self.report(&name, ClusterStatus::Starting);
            }
            let ending = self.stop.child_token();
            let connection = OnceLock::new();
            let follow = async {
                ending.run_until_cancelled(self.follow_source(&name, source.clone(), &connection)).await;
                ending.cancel();
            };
            let serve = async {
                failures = self.serve(&name, &source, failures, &connection, &ending).await;
                ending.cancel();
            };
            tokio::join!(follow, serve);
        }
        name.clone()
    }

    /// Puts each change of a Secret's credentials into `connection`. Returns at the first change that needs a new factory.
    async fn follow_source(&self, name: &str, mut source: Arc<Source>, connection: &OnceLock<Rest>) {
        let membership = &self.set.membership;
        loop {
            membership.outdated(name, &source).await;
            let (Some(next), Some(rest)) = (membership.source(name), connection.get()) else { return };
            let (Source::Secret { .. }, Source::Secret { .. }, Ok(config)) =
                (&*source, &*next, next.config())
            else {
                return;
            };
            if let Err(error) = rest.replace_credentials(config).await {
                return tracing::info!("cluster {name} gets a new factory: {error}");
            }
            tracing::info!("cluster {name} has new credentials");
            source = next;
        }
    }

    /// Runs one factory on `source` until `ending`, and backs off if it fails. Returns how many have failed in a row.
    async fn serve(
        &self,
        name: &str,
        source: &Source,
        failures: u32,
        connection: &OnceLock<Rest>,
        ending: &CancellationToken,
    ) -> u32 {
        let config = match source.config() {
            Ok(config) => config,
            Err(fault) => {
                self.report(name, ClusterStatus::Failing(fault));
                ending.cancelled().await;
                return 0;
            }
        };
        let Err(fault) = self.run_factory(name, config, connection, ending).await else { return 0 };
        self.report(name, ClusterStatus::Failing(fault));
        let failures = failures.saturating_add(1);
        let delay = Backoff::exponential(FIRST_RETRY, LONGEST_RETRY).delay(failures);
        let delay = delay.mul_f64(1.0 - fastrand::f64() / 4.0);
        ending.run_until_cancelled(sleep(delay)).await.map_or(0, |()| failures)
    }

    /// Returns once none of the factory's code runs any more. `Ok` means that `ending` has come.
    async fn run_factory(
        &self,
        name: &str,
        config: kube::Config,
        connection: &OnceLock<Rest>,
        ending: &CancellationToken,
    ) -> Result<(), ClusterFault> {
        let builder = guarded(|| async { Ok((self.set.builder)()) }).await;
        let builder = builder.map_err(|error| ClusterFault::Setup(error.to_string()))?;
        let connect = RemoteCluster::connect(&self.home, &self.set.name, name, builder, config);
        let Some(connected) = ending.run_until_cancelled(connect).await else { return Ok(()) };
        let member = Arc::new(connected.map_err(unreachable)?);
        connection.get_or_init(|| member.factory().rest().clone());
        let stop = OnDrop(|| member.stop());
        let outcome = self.set_up_and_work(&member, ending).await;
        drop(stop);
        member.ended().await;
        outcome
    }

    async fn set_up_and_work(
        &self,
        member: &Arc<RemoteCluster>,
        ending: &CancellationToken,
    ) -> Result<(), ClusterFault> {
        let name = member.name();
        let parent_kinds = self.set.parents.iter().map(|(resource, _)| resource.clone()).collect();
        let cluster = Cluster { member: member.clone(), parent_kinds };
        let Some(set_up) = ending.run_until_cancelled(guarded(|| (self.set.setup)(cluster))).await else {
            return Ok(());
        };
        set_up.map_err(|error| ClusterFault::Setup(error.to_string()))?;

        let silenced = async {
            ending.run_until_cancelled(self.monitor(member)).await;
            silence(member).await
        };
        let ran = tokio::select! {
            biased;
            ran = member.factory().run(ending.cancelled()) => ran,
            error = silenced => {
                announce(format_args!("cluster {name}: cancelled its running handlers: {error}"));
                return Ok(());
            }
        };
        if let Err(error @ RunError::GraceExceeded { .. }) = ran {
            announce(format_args!("cluster {name}: {error}"));
            if self.stop.is_cancelled() {
                // The operator's own grace period then runs out too, so that the Lease is left to expire.
                member.stop();
                pending::<()>().await;
            }
        }
        match ending.is_cancelled() {
            true => Ok(()),
            false => Err(ClusterFault::Setup("the program stopped or ran the cluster's factory".to_owned())),
        }
    }

    async fn monitor(&self, member: &RemoteCluster) -> Infallible {
        let factory = member.factory();
        let mut answered = Instant::now();
        let mut answers = true;
        drop(factory.wait_for_cache_sync(CHECK_PERIOD).await);
        loop {
            let mut status = status_of(factory.readiness());
            if !answers || answered.elapsed() >= PROBE_PERIOD {
                let probed = probe(member, PROBE_PERIOD).await;
                answered = Instant::now();
                answers = probed.is_ok();
                status = match probed {
                    Ok(()) => status_of(factory.readiness()),
                    Err(error) => ClusterStatus::Failing(unreachable(error)),
                };
            }
            let is_ready = matches!(status, ClusterStatus::Ready);
            if matches!(self.report(member.name(), status), Some(ClusterStatus::Failing(_))) && is_ready {
                member.retry_parents();
            }
            sleep(CHECK_PERIOD).await;
        }
    }

    /// Logs the status if it is news, and returns the one before.
    fn report(&self, name: &str, status: ClusterStatus) -> Option<ClusterStatus> {
        let before = self.set.membership.set_status(name, Some(status.clone()));
        match (&before, &status) {
            (Some(ClusterStatus::Ready), ClusterStatus::Ready) => {}
            (_, ClusterStatus::Ready) => tracing::info!("cluster {name} is ready"),
            (Some(ClusterStatus::Failing(old)), ClusterStatus::Failing(new))
                if old.to_string() == new.to_string() => {}
            (_, ClusterStatus::Failing(fault)) => {
                announce(format_args!("cluster {name} is failing: {fault}"))
            }
            _ => {}
        }
        before
    }
}

fn status_of(readiness: Result<(), NotReady>) -> ClusterStatus {
    match readiness {
        Ok(()) => ClusterStatus::Ready,
        Err(NotReady(causes)) if causes.iter().all(|cause| matches!(cause, CacheError::NotFilled { .. })) => {
            ClusterStatus::Starting
        }
        Err(not_ready) => ClusterStatus::Failing(ClusterFault::Caches(not_ready)),
    }
}

/// Leaves out the server's address, which comes from the Secret.
fn unreachable(error: ClientError) -> ClusterFault {
    ClusterFault::Unreachable(ClientError::new("reach its API server", error.kind().clone()))
}

async fn probe(member: &RemoteCluster, patience: Duration) -> Result<(), ClientError> {
    let silent = |_| Err(ClientError::new("reach its API server", ErrorKind::TimedOut(patience)));
    timeout(patience, member.factory().rest().ping()).await.unwrap_or_else(silent)
}

/// Waits until the server leaves a request unanswered. Handlers that wait for it would then hold up a drain in vain.
/// Those that it refuses or turns away end by themselves.
async fn silence(member: &RemoteCluster) -> ClientError {
    loop {
        sleep(CHECK_PERIOD).await;
        match probe(member, DRAIN_PATIENCE).await {
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut(_)) => return error,
            _ => {}
        }
    }
}
