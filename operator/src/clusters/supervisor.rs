//! Supervises each cluster of a set: connects, runs its factory, replaces the factory after a failure, and reports
//! status.
//!
//! One leader-only task polls all supervisors. So no supervisor runs after the Lease is lost, and the operator's
//! shutdown waits for the clusters' handlers. A slow cluster holds up only its own supervisor.

use std::{
    collections::HashSet,
    convert::Infallible,
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use remuda_generic::{
    __private::{RemoteCluster, announce, catch_panic},
    Backoff, CacheError, ClientError, NotReady, RunError, SharedControllerFactory,
};
use remuda_rest::{ErrorKind, Rest};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Cluster, ClusterFault, ClusterStatus, Clusters, membership::ClusterAccess};
use crate::on_drop::OnDrop;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// How often the readiness of a cluster's caches is checked.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// How often a healthy server is pinged, and the ping's timeout. Without a ping, a silent watch takes a minute to fail.
const PROBE_PERIOD: Duration = Duration::from_secs(10);
/// The timeout of a ping while the cluster's handlers are being drained.
const DRAIN_PING_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Supervisors {
    pub home: SharedControllerFactory,
    pub set: Clusters,
    /// Cancelled at shutdown.
    pub stop: CancellationToken,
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

    /// Returns the cluster's name when the cluster is removed, or at shutdown.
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
    async fn follow_source(&self, name: &str, mut source: Arc<ClusterAccess>, connection: &OnceLock<Rest>) {
        let membership = &self.set.membership;
        loop {
            membership.outdated(name, &source).await;
            let (Some(next), Some(rest)) = (membership.source(name), connection.get()) else { return };
            let (ClusterAccess::Secret { .. }, ClusterAccess::Secret { .. }, Ok(config)) =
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

    /// Runs one factory until `ending` is cancelled, and backs off if the factory fails. Returns the number of failures
    /// in a row.
    async fn serve(
        &self,
        name: &str,
        source: &ClusterAccess,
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

    /// Returns once none of the factory's code is running. `Ok` means that `ending` was cancelled.
    async fn run_factory(
        &self,
        name: &str,
        config: kube::Config,
        connection: &OnceLock<Rest>,
        ending: &CancellationToken,
    ) -> Result<(), ClusterFault> {
        let builder = catch_panic(|| async { Ok((self.set.builder)()) }).await;
        let builder = builder.map_err(|error| ClusterFault::Setup(error.to_string()))?;
        let connect = RemoteCluster::connect(&self.home, &self.set.name, name, builder, config);
        let Some(connected) = ending.run_until_cancelled(connect).await else { return Ok(()) };
        let remote = Arc::new(connected.map_err(unreachable)?);
        connection.get_or_init(|| remote.factory().rest().clone());
        let stop = OnDrop(|| remote.stop());
        let outcome = self.set_up_and_work(&remote, ending).await;
        drop(stop);
        remote.ended().await;
        outcome
    }

    async fn set_up_and_work(
        &self,
        remote: &Arc<RemoteCluster>,
        ending: &CancellationToken,
    ) -> Result<(), ClusterFault> {
        let name = remote.name();
        let cluster = Cluster { remote: remote.clone(), parent_kinds: self.set.parent_kinds().into() };
        let Some(set_up) = ending.run_until_cancelled(catch_panic(|| (self.set.setup)(cluster))).await else {
            return Ok(());
        };
        set_up.map_err(|error| ClusterFault::Setup(error.to_string()))?;

        let timed_out = async {
            ending.run_until_cancelled(self.monitor(remote)).await;
            wait_for_timeout(remote).await
        };
        let ran = tokio::select! {
            biased;
            ran = remote.factory().run(ending.cancelled()) => ran,
            error = timed_out => {
                announce(format_args!("cluster {name}: cancelled its running handlers: {error}"));
                return Ok(());
            }
        };
        if let Err(error @ RunError::GraceExceeded { .. }) = ran {
            announce(format_args!("cluster {name}: {error}"));
            if self.stop.is_cancelled() {
                // Never returning makes the operator's own grace period run out too, so that the Lease is left to
                // expire.
                remote.stop();
                pending::<()>().await;
            }
        }
        match ending.is_cancelled() {
            true => Ok(()),
            false => Err(ClusterFault::Setup("the program stopped or ran the cluster's factory".to_owned())),
        }
    }

    async fn monitor(&self, remote: &RemoteCluster) -> Infallible {
        let factory = remote.factory();
        let mut answered = Instant::now();
        let mut answers = true;
        drop(factory.wait_for_cache_sync(CHECK_PERIOD).await);
        loop {
            let mut status = status_of(factory.readiness());
            if !answers || answered.elapsed() >= PROBE_PERIOD {
                let probed = probe(remote, PROBE_PERIOD).await;
                answered = Instant::now();
                answers = probed.is_ok();
                status = match probed {
                    Ok(()) => status_of(factory.readiness()),
                    Err(error) => ClusterStatus::Failing(unreachable(error)),
                };
            }
            let is_ready = matches!(status, ClusterStatus::Ready);
            if matches!(self.report(remote.name(), status), Some(ClusterStatus::Failing(_))) && is_ready {
                remote.retry_parents();
            }
            sleep(CHECK_PERIOD).await;
        }
    }

    /// Records the status, logs it if it has changed, and returns the previous status.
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

async fn probe(remote: &RemoteCluster, limit: Duration) -> Result<(), ClientError> {
    let silent = |_| Err(ClientError::new("reach its API server", ErrorKind::TimedOut(limit)));
    timeout(limit, remote.factory().rest().ping()).await.unwrap_or_else(silent)
}

/// Waits until a ping times out. Handlers that wait for such a server would only hold up the drain. If the server
/// refuses connections or requests, the handlers end by themselves.
async fn wait_for_timeout(remote: &RemoteCluster) -> ClientError {
    loop {
        sleep(CHECK_PERIOD).await;
        match probe(remote, DRAIN_PING_TIMEOUT).await {
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut(_)) => return error,
            _ => {}
        }
    }
}
