//! Runs webhooks as a part of an operator.
//!
//! The start is: the certificate, the listener, the CRDs, the registration. The operator's caches follow. At shutdown
//! everything goes on for the linger, and the listener closes last.

use std::{
    fmt,
    net::TcpListener,
    sync::{Arc, atomic::Ordering},
};

use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use remuda_operator::{
    __private::{Outline, Reinstall, ServesWebhooks, install_all},
    Error as OperatorError,
};
use remuda_rest::Rest;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    Certificates, Endpoint, Error, Registration, Timings, Webhooks,
    conversion::crd_name,
    http::{self, Routes},
    keeper::Keeper,
    metrics::Metrics,
    registration::Exempt,
};

/// Serves [`Webhooks`], and keeps their certificate and registration. Give it to
/// [`Operator::webhooks`](remuda_operator::Operator::webhooks); until that runs it does nothing.
#[must_use]
pub struct WebhookServer {
    webhooks: Webhooks,
    endpoint: Endpoint,
    certificates: Certificates,
    address: String,
    timings: Timings,
    exempt: Exempt,
    metrics: Metrics,
    stop: CancellationToken,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bound: Option<TcpListener>,
    serving: Option<AbortOnDropHandle<()>>,
    /// There from the end of the start until the shutdown signal.
    keeping: Option<(AbortOnDropHandle<std::convert::Infallible>, Arc<Routes>)>,
}

impl WebhookServer {
    /// A server on port 9443 of every interface, which the API server reaches at `endpoint`.
    pub fn new(webhooks: Webhooks, endpoint: Endpoint, certificates: Certificates) -> Self {
        Self {
            webhooks,
            endpoint,
            certificates,
            address: ":9443".to_owned(),
            timings: Timings::default(),
            exempt: Exempt::default(),
            metrics: Metrics::new(),
            stop: CancellationToken::new(),
            state: Mutex::default(),
        }
    }

    /// Listens on `HOST:PORT`, or `:PORT` for every interface. It is bound once there is a certificate to serve.
    pub fn listen(self, address: &str) -> Self {
        Self { address: address.to_owned(), ..self }
    }

    /// Serves a socket that is bound already, as one on a port that the system chose.
    pub fn listener(mut self, listener: TcpListener) -> Self {
        self.state.get_mut().bound = Some(listener);
        self
    }

    /// Replaces the default times.
    pub fn timings(self, timings: Timings) -> Self {
        Self { timings, ..self }
    }

    /// Keeps webhooks on built-in kinds out of a namespace that the operator needs in order to start.
    ///
    /// Those of its Service, its Secret and its Lease are exempt without this, and so is `kube-system`.
    pub fn exempt_namespace(mut self, namespace: &str) -> Self {
        self.exempt.namespaces.insert(namespace.to_owned());
        self
    }

    /// What it will keep in the cluster. The operator adds its Lease's namespace and its CRDs to what is exempt.
    pub fn registration(&self) -> Result<Registration, Error> {
        Registration::new(&self.webhooks, &self.endpoint, &self.certificates, self.exempt.clone())
    }

    async fn launch(
        &self,
        rest: &Rest,
        mut crds: Vec<CustomResourceDefinition>,
        lease_namespace: Option<String>,
    ) -> Result<Reinstall, OperatorError> {
        self.timings.check()?;
        self.webhooks.conversions.check(&crds)?;
        let mut exempt = self.exempt.clone();
        exempt.namespaces.extend(lease_namespace);
        exempt.crds.extend(crds.iter().map(crd_name));
        let registration = Registration::new(&self.webhooks, &self.endpoint, &self.certificates, exempt)?;

        // Busy handlers must not use up the rate limit that a renewal needs.
        let own = rest.independent()?;
        let mut keeper = Keeper::start(own, registration, self.timings, self.metrics.expiry.clone()).await?;
        let routes = Arc::new(Routes::new(&self.webhooks, &self.metrics, &rest.independent()?));
        let acceptor = http::acceptor(keeper.served.clone())?;
        let serving = tokio::spawn(http::serve(self.bind()?, acceptor, routes.clone(), self.stop.clone()));
        self.state.lock().serving = Some(AbortOnDropHandle::new(serving));

        crds.iter_mut().for_each(|crd| keeper.prepare(crd));
        let reinstall = install_all(rest, crds).await?;
        keeper.register().await?;
        self.state.lock().keeping = Some((AbortOnDropHandle::new(tokio::spawn(keeper.run())), routes));
        Ok(reinstall)
    }

    fn bind(&self) -> Result<tokio::net::TcpListener, OperatorError> {
        let bound = self.state.lock().bound.take();
        let listener = bound.map_or_else(|| remuda_operator::__private::bind(&self.address), Ok)?;
        let failed = |cause| OperatorError::Listen { address: self.address.clone(), cause };
        listener.set_nonblocking(true).map_err(failed)?;
        tracing::info!("serving webhooks on {}", listener.local_addr().map_err(failed)?);
        tokio::net::TcpListener::from_std(listener).map_err(failed)
    }

    /// A replica that leaves writes nothing more, so that it undoes no upgrade and no uninstall. False if none ran.
    fn leave(&self) -> bool {
        let keeping = self.state.lock().keeping.take();
        keeping.map(|(_, routes)| routes.is_leaving.store(true, Ordering::Relaxed)).is_some()
    }
}

impl ServesWebhooks for WebhookServer {
    fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry);
    }

    fn converts(&self) -> bool {
        !self.webhooks.conversions.crds().is_empty()
    }

    fn outline(&self, crds: &[CustomResourceDefinition]) -> Result<Outline, OperatorError> {
        self.timings.check()?;
        self.webhooks.conversions.check(crds)?;
        let bound = self.state.lock().bound.as_ref().and_then(|listener| listener.local_addr().ok());
        let address = bound.map_or_else(|| self.address.clone(), |address| address.to_string());
        Ok(self.registration()?.outline(address, self.timings.linger))
    }

    fn start<'a>(
        &'a self,
        rest: &'a Rest,
        crds: Vec<CustomResourceDefinition>,
        lease_namespace: Option<String>,
    ) -> BoxFuture<'a, Result<Reinstall, OperatorError>> {
        Box::pin(self.launch(rest, crds, lease_namespace))
    }

    fn linger(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if self.leave() {
                tokio::time::sleep(self.timings.linger).await;
            }
        })
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.leave();
            self.stop.cancel();
            let serving = self.state.lock().serving.take();
            if let Some(serving) = serving {
                drop(serving.await);
            }
        })
    }
}

impl fmt::Debug for WebhookServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebhookServer")
            .field("webhooks", &self.webhooks)
            .field("endpoint", &self.endpoint)
            .field("certificates", &self.certificates)
            .finish_non_exhaustive()
    }
}
