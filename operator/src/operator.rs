//! The [`Operator`] builder, which starts and stops the features around a factory in the right order.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use remuda_generic::{
    __private::{is_offline, preview_handlers},
    SharedControllerFactory, When,
};
use remuda_rest::Rest;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    Clusters, Error, LeaderElection, Preview, Sharding,
    crds::{Reinstall, allow_drops, install_all, preview_install},
    health::{Health, OperatorPhase, ReadinessCheck},
    lease::{LeaseGauges, Status},
    manifests::{self, Deploy, Inputs, Manifests},
    metrics::{MetricsOutline, MetricsPort, scrape},
    on_drop::OnDrop,
    server::Server,
    webhooks::{ServesWebhooks, withdraw_leftovers},
};

/// Installs CRDs for an operator that has no webhooks.
type Installer = fn(&Rest, Vec<CustomResourceDefinition>) -> BoxFuture<'_, Result<Reinstall, Error>>;

/// Runs a factory with what production needs around it. Each feature is off until its method is called.
#[must_use]
#[doc(alias = "Manager")]
pub struct Operator {
    pub(crate) factory: SharedControllerFactory,
    crds: Vec<CustomResourceDefinition>,
    /// Is set by [`crds`](Self::crds), so that a program without CRDs does not link the installer.
    installer: Installer,
    election: Option<LeaderElection>,
    sharding: Option<Sharding>,
    server: Option<Server>,
    explains_to_all: bool,
    /// The listen address if the operator will not run. It is not bound, and only goes into the manifests.
    offline_address: Option<String>,
    metrics_outline: Option<MetricsOutline>,
    metrics_port: Option<MetricsPort>,
    webhooks: Option<Arc<dyn ServesWebhooks>>,
    registry: Registry,
    checks: Vec<ReadinessCheck>,
    clusters: Option<Clusters>,
    stall_limit: Duration,
}

impl Operator {
    /// An operator that only runs `factory`.
    pub fn new(factory: &SharedControllerFactory) -> Self {
        let mut registry = Registry::default();
        factory.register_metrics(&mut registry);
        Self {
            factory: factory.clone(),
            crds: Vec::new(),
            installer: |_, _| Box::pin(async { Ok(Box::pin(async {}) as _) }),
            election: None,
            sharding: None,
            server: None,
            explains_to_all: false,
            offline_address: None,
            metrics_outline: None,
            metrics_port: None,
            webhooks: None,
            registry,
            checks: Vec::new(),
            clusters: None,
            stall_limit: Duration::from_secs(60),
        }
    }

    /// Installs these CRDs before the caches start, as [`install_crds`](crate::install_crds) does. Standbys do so too.
    pub fn crds(mut self, crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Self {
        self.crds.extend(crds);
        self.installer = |rest, crds| Box::pin(install_all(rest, crds));
        self
    }

    /// Runs handlers only while this process holds a Lease.
    pub fn leader_election(self, election: impl Into<Option<LeaderElection>>) -> Self {
        Self { election: election.into(), ..self }
    }

    /// Divides the keys among all replicas, in place of a [`leader_election`](Self::leader_election).
    pub fn sharding(self, sharding: impl Into<Option<Sharding>>) -> Self {
        Self { sharding: sharding.into(), ..self }
    }

    /// Binds `HOST:PORT`, or `:PORT` for every interface, to serve `/metrics`, `/healthz`, `/readyz` and `/explain`
    /// while the operator runs. They are plain HTTP with no authentication, and the last answers only on loopback.
    pub fn listen<'a>(self, address: impl Into<Option<&'a str>>) -> Result<Self, Error> {
        if !self.will_run() {
            return Ok(Self { offline_address: address.into().map(str::to_owned), ..self });
        }
        Ok(Self { server: address.into().map(Server::bind).transpose()?, ..self })
    }

    /// Lets `/explain` answer any client that can reach the listener. The answers show the names of all watched
    /// objects.
    pub fn explain_to_all(self) -> Self {
        Self { explains_to_all: true, ..self }
    }

    /// The address that [`listen`](Self::listen) bound.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.server.as_ref().map(|server| server.address)
    }

    /// Binds a port for `/metrics`, which [`listen`](Self::listen) then does not serve. It needs the feature
    /// `secure-metrics`.
    #[cfg(feature = "secure-metrics")]
    pub fn metrics_server(self, server: impl Into<Option<crate::MetricsServer>>) -> Result<Self, Error> {
        let metrics_outline = server.into().map(crate::MetricsServer::outline).transpose()?;
        let to_bind = metrics_outline.clone().filter(|_| self.will_run());
        Ok(Self { metrics_port: to_bind.map(MetricsOutline::bind).transpose()?, metrics_outline, ..self })
    }

    /// The address at which `/metrics` is served: that of the metrics server, or else [`local_addr`](Self::local_addr).
    pub fn metrics_addr(&self) -> Option<SocketAddr> {
        self.metrics_port.as_ref().map(|port| port.address).or(self.local_addr())
    }

    /// Runs a factory for each of these clusters while this process leads. An operator has one set.
    pub fn clusters(self, clusters: Clusters) -> Self {
        Self { clusters: Some(clusters), ..self }
    }

    /// Runs a `WebhookServer` of `remuda-webhook` on every replica. The server starts first and stops last.
    ///
    /// An operator without a server removes the webhooks of an earlier release, if both run under their printed roles.
    pub fn webhooks(self, server: impl ServesWebhooks) -> Self {
        Self { webhooks: Some(Arc::new(server)), ..self }
    }

    /// Lets `register` add metrics of your own to `/metrics`.
    pub fn metrics(mut self, register: impl FnOnce(&mut Registry)) -> Self {
        register(&mut self.registry);
        self
    }

    /// Makes `/readyz` fail, with `name` and the error, while `check` does. It must not block.
    #[doc(alias = "AddReadyzCheck")]
    pub fn readiness_check<E: fmt::Display>(
        mut self,
        name: &str,
        check: impl Fn() -> Result<(), E> + Send + Sync + 'static,
    ) -> Self {
        let name = name.to_owned();
        self.checks.push(Box::new(move || check().map_err(|error| format!("{name}: {error}"))));
        self
    }

    /// How long the async runtime may stand still before `/healthz` fails. The default is 60 s, and the least 100 ms.
    pub fn stall_limit(self, limit: Duration) -> Self {
        Self { stall_limit: limit.max(Duration::from_millis(100)), ..self }
    }

    /// All that this operator needs in order to be deployed. Its factory must be
    /// [offline](remuda_generic::FactoryBuilder::offline), with the handlers registered.
    #[doc(alias = "RBAC")]
    pub fn manifests(&self, deploy: &Deploy) -> Result<Manifests, Error> {
        let inputs = Inputs {
            deploy,
            factory: &self.factory,
            crds: &self.crds,
            election: self.election.as_ref(),
            sharding: self.sharding.as_ref(),
            address: self.offline_address.as_deref(),
            metrics: self.metrics_outline.clone(),
            webhooks: self.webhooks.as_ref().map(|webhooks| webhooks.outline(&self.crds)).transpose()?,
            clusters: self.clusters.as_ref(),
        };
        manifests::make(&inputs).map_err(Error::Manifests)
    }

    /// Tells what this release would change in the cluster, and changes nothing. Its factory must be built
    /// [for a preview](remuda_generic::FactoryBuilder::for_preview), with the handlers registered.
    ///
    /// It compares the CRDs, calls each generating handler once for each parent, and observes each external resource. It
    /// takes no Lease and opens no port, so it can run beside the deployed operator. A handler's failure is a part of the
    /// result, and no error.
    #[doc(alias = "diff", alias = "dry_run")]
    pub async fn preview(self) -> Result<Preview, Error> {
        self.preview_with(&[]).await
    }

    /// Also compares `more_crds`, which the operator does not install itself.
    pub(crate) async fn preview_with(self, more_crds: &[CustomResourceDefinition]) -> Result<Preview, Error> {
        if !self.factory.is_preview() {
            return Err(Error::NotForPreview);
        }
        let _stop = OnDrop(|| self.factory.abort());
        // kubectl or Helm applies these, and neither keeps what a CRD drops.
        let more_crds: Vec<_> = more_crds.iter().cloned().map(allow_drops).collect();
        let crds = preview_install(self.factory.rest(), self.shipped_crds(&more_crds)?).await;
        let mut left_out = Vec::new();
        left_out.extend(self.webhooks.as_ref().map(|_| "the webhooks".to_owned()));
        left_out.extend(self.clusters.as_ref().map(|_| "the handlers of other clusters".to_owned()));
        Ok(Preview::new(crds, preview_handlers(&self.factory).await, left_out))
    }

    /// The operator's CRDs and `more`, as the manifests have them.
    pub(crate) fn shipped_crds(
        &self,
        more: &[CustomResourceDefinition],
    ) -> Result<Vec<CustomResourceDefinition>, Error> {
        let webhooks = self.webhooks.as_ref().map(|webhooks| webhooks.outline(&self.crds)).transpose()?;
        manifests::shipped_crds(more.iter().chain(&self.crds), webhooks.as_ref()).map_err(Error::Manifests)
    }

    /// Whether [`listen`](Self::listen) was given an address.
    #[cfg(feature = "cli")]
    pub(crate) fn has_address(&self) -> bool {
        self.server.is_some() || self.offline_address.is_some()
    }

    /// An operator that only prints or previews binds no port.
    fn will_run(&self) -> bool {
        !is_offline(&self.factory) && !self.factory.is_preview()
    }

    /// Installs the CRDs, fills the caches, waits for the Lease, and runs handlers until `shutdown` ends. Then it lets
    /// the running ones finish, and releases the Lease.
    ///
    /// The factory is stopped afterwards, also if this future is dropped. After an error, end the process.
    #[doc(alias = "RunOrDie")]
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let stop = CancellationToken::new();
        let signal = async {
            shutdown.await;
            stop.cancel();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            never = signal => never,
            outcome = self.run_until(stop.clone()) => outcome,
        }
    }

    /// The future is boxed so that its code is compiled once, and not in each crate that awaits it.
    fn run_until(mut self, stop: CancellationToken) -> BoxFuture<'static, Result<(), Error>> {
        Box::pin(async move {
            let Self { factory, election, sharding, webhooks, .. } = self;
            let _stop = OnDrop(|| factory.abort());
            if let Some(clusters) = self.clusters {
                clusters.attach(&factory, &mut self.registry, &mut self.checks)?;
            }
            let (status, seen) = watch::channel(Status::Undecided);
            if election.is_some() && sharding.is_some() {
                let why =
                    "sharding elects a leader of its own; call only one of `leader_election` and `sharding`";
                return Err(Error::InvalidElection(why.to_owned()));
            }
            let settings = election.as_ref().or(sharding.as_ref().map(|sharding| &sharding.0));
            if let Some(LeaderElection { lease, .. }) = settings {
                let (name, status) = (lease.name().to_owned(), seen.clone());
                let gauges = LeaseGauges { name, is_sharded: sharding.is_some(), status };
                self.registry.register_collector(Box::new(gauges));
            }
            if let Some(webhooks) = &webhooks {
                webhooks.register_metrics(&mut self.registry);
            }
            let lease_namespace = settings.and_then(|settings| settings.lease.namespace()).map(str::to_owned);
            let health = Arc::new(Health {
                factory: factory.clone(),
                status: seen,
                webhooks: webhooks.clone(),
                checks: self.checks,
                stall_limit: self.stall_limit,
                phase: Mutex::new(OperatorPhase::InstallingCrds),
                runtime_alive_at: Mutex::new(Instant::now()),
            });
            let scrape = scrape(self.registry);
            let (metrics_server, scrape) = match self.metrics_port {
                Some(port) => (Some((port.serve)(scrape, factory.rest().clone())?), None),
                None => (None, Some(scrape)),
            };
            let serve = |server: Server| server.serve(scrape, health.clone(), self.explains_to_all);
            let server = self.server.map(serve).transpose()?;
            let _runtime_watch = server.as_ref().map(|_| health.clone().watch_runtime());

            let mut shutdown: BoxFuture<'_, ()> = Box::pin(async {
                stop.cancelled().await;
                *health.phase.lock() = OperatorPhase::ShuttingDown;
                if let Some(webhooks) = &webhooks {
                    webhooks.linger().await;
                }
            });
            let work = async {
                let install = match &webhooks {
                    Some(webhooks) => webhooks.start(factory.rest(), self.crds, lease_namespace),
                    None => (self.installer)(factory.rest(), self.crds),
                };
                let reinstall = tokio::select! {
                    biased;
                    () = &mut shutdown => return Ok(()),
                    installed = install => installed?,
                };
                spawn_until_shutdown(&factory, "reinstall CRDs", reinstall);
                if webhooks.is_none() {
                    let rest = factory.rest().clone().without_rate_limit();
                    let has_peers = election.is_some() || sharding.is_some();
                    spawn_until_shutdown(&factory, "withdraw webhooks", withdraw_leftovers(rest, has_peers));
                }
                *health.phase.lock() = OperatorPhase::Running;
                match (election, sharding) {
                    (Some(election), _) => election.run(&factory, status, shutdown).await,
                    (_, Some(sharding)) => sharding.run(&factory, status, shutdown).await,
                    (None, None) => Ok(factory.run(shutdown).await?),
                }
            };
            let mut outcome = work.await;
            if let Some(webhooks) = &webhooks {
                webhooks.stop().await;
            }
            for server in [metrics_server, server].into_iter().flatten() {
                outcome = outcome.and(server.stop(()).await);
            }
            outcome
        })
    }
}

/// Runs `task` on every replica. The shutdown cancels it, and does not wait for it.
fn spawn_until_shutdown(
    factory: &SharedControllerFactory,
    name: &str,
    task: impl Future<Output = ()> + Send + 'static,
) {
    factory.spawn(name, When::Always, async move |stop| {
        stop.run_until_cancelled(task).await;
        Ok(())
    });
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator")
            .field("election", &self.election)
            .field("sharding", &self.sharding)
            .field("address", &self.local_addr())
            .finish_non_exhaustive()
    }
}
