//! [`WebhookServer`], which starts and stops the webhooks as a part of an operator.
//!
//! At the start it gets a certificate, listens, installs the CRDs and registers the webhooks, in that order. Only then
//! does the operator fill its caches. At shutdown it keeps serving for [`Timings::linger`], and the listener closes
//! last.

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
    __private::{Outline, Reinstall, ServesWebhooks, acceptor, install_all},
    Error as OperatorError,
};
use remuda_rest::Rest;
use rustls::server::NoClientAuth;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    Certificates, ClientCertificate, Endpoint, Error, Registration, Timings, Webhooks,
    conversion::crd_name,
    http::{self, Routes},
    maintainer::Maintainer,
    metrics::Metrics,
    registration::Exemptions,
};

/// Serves [`Webhooks`], and maintains their certificate and registration. It does nothing until you give it to
/// [`Operator::webhooks`](remuda_operator::Operator::webhooks) and run the operator.
#[must_use]
pub struct WebhookServer {
    webhooks: Webhooks,
    endpoint: Endpoint,
    certificates: Certificates,
    client_certificate: Option<ClientCertificate>,
    address: String,
    timings: Timings,
    exempt: Exemptions,
    metrics: Metrics,
    stop: CancellationToken,
    state: Mutex<RunState>,
}

#[derive(Default)]
struct RunState {
    bound: Option<TcpListener>,
    serving: Option<AbortOnDropHandle<()>>,
    /// Present from the end of the start until the shutdown signal.
    maintaining: Option<(AbortOnDropHandle<std::convert::Infallible>, Arc<Routes>)>,
}

impl WebhookServer {
    /// A server on port 9443 of every interface, which the API server reaches at `endpoint`.
    pub fn new(webhooks: Webhooks, endpoint: Endpoint, certificates: Certificates) -> Self {
        Self {
            webhooks,
            endpoint,
            certificates,
            client_certificate: None,
            address: ":9443".to_owned(),
            timings: Timings::default(),
            exempt: Exemptions::default(),
            metrics: Metrics::new(),
            stop: CancellationToken::new(),
            state: Mutex::default(),
        }
    }

    /// Listens on `HOST:PORT`, or `:PORT` for every interface. The port is bound once there is a certificate to serve.
    pub fn listen(self, address: &str) -> Self {
        Self { address: address.to_owned(), ..self }
    }

    /// Serves on a socket that is already bound, such as one whose port the system chose.
    pub fn listener(mut self, listener: TcpListener) -> Self {
        self.state.get_mut().bound = Some(listener);
        self
    }

    /// Refuses, in the TLS handshake, a caller that lacks this certificate. Configure the API server to present it
    /// first, or else every write that the webhooks cover fails.
    ///
    /// The API server presents no certificate to a conversion webhook. So a server that has one completes the handshake
    /// without a certificate too, and then answers only conversions.
    pub fn require_client_certificate(self, certificate: impl Into<Option<ClientCertificate>>) -> Self {
        Self { client_certificate: certificate.into(), ..self }
    }

    /// Replaces the default times.
    pub fn timings(self, timings: Timings) -> Self {
        Self { timings, ..self }
    }

    /// Keeps webhooks on built-in kinds out of a namespace that the operator needs in order to start.
    ///
    /// The namespaces of the operator's Service, Secret and Lease are always exempt, and so is `kube-system`.
    pub fn exempt_namespace(mut self, namespace: &str) -> Self {
        self.exempt.namespaces.insert(namespace.to_owned());
        self
    }

    /// The objects that the server will keep in the cluster. At the start, the namespace of the operator's Lease and
    /// the operator's CRDs become exempt too.
    pub fn registration(&self) -> Result<Registration, Error> {
        Registration::new(&self.webhooks, &self.endpoint, &self.certificates, self.exempt.clone())
    }

    fn bind(&self) -> Result<tokio::net::TcpListener, OperatorError> {
        let bound = self.state.lock().bound.take();
        let listener = bound.map_or_else(|| remuda_operator::__private::bind(&self.address), Ok)?;
        let failed = |cause| OperatorError::Listen { address: self.address.clone(), cause };
        listener.set_nonblocking(true).map_err(failed)?;
        tracing::info!("serving webhooks on {}", listener.local_addr().map_err(failed)?);
        tokio::net::TcpListener::from_std(listener).map_err(failed)
    }

    /// Stops maintaining the registration, so that a terminating replica cannot undo an upgrade or an uninstall.
    /// Returns false if the server had not started, or was already shutting down.
    fn begin_shutdown(&self) -> bool {
        let maintaining = self.state.lock().maintaining.take();
        maintaining.map(|(_, routes)| routes.is_shutting_down.store(true, Ordering::Relaxed)).is_some()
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
        let registration = self.registration()?;
        Ok(Outline {
            permissions: registration.permissions(),
            name: registration.name,
            address,
            service: self.endpoint.service_port().map(|(key, port)| (key.clone(), port)),
            folder: match registration.certificates {
                Certificates::Files { folder } => Some(folder),
                Certificates::Secret { .. } => None,
            },
            client_ca: self.client_certificate.as_ref().and_then(ClientCertificate::file),
            converted: registration.converted,
            conversion: registration.conversion,
            linger: self.timings.linger,
        })
    }

    fn start<'a>(
        &'a self,
        rest: &'a Rest,
        mut crds: Vec<CustomResourceDefinition>,
        lease_namespace: Option<String>,
    ) -> BoxFuture<'a, Result<Reinstall, OperatorError>> {
        Box::pin(async move {
            self.timings.check()?;
            self.webhooks.conversions.check(&crds)?;
            let mut exempt = self.exempt.clone();
            exempt.namespaces.extend(lease_namespace);
            exempt.crds.extend(crds.iter().map(crd_name));
            let registration = Registration::new(&self.webhooks, &self.endpoint, &self.certificates, exempt)?;
            let clients = match &self.client_certificate {
                Some(required) => required.verifier(!self.converts())?,
                None => Arc::new(NoClientAuth),
            };
            let requires_certificate = self.client_certificate.is_some();

            // Busy handlers must not use up the rate limit that a renewal needs.
            let unlimited = rest.independent()?;
            let mut maintainer =
                Maintainer::start(unlimited, registration, self.timings, self.metrics.expiry.clone()).await?;
            let routes = Arc::new(Routes::new(&self.webhooks, &self.metrics, &rest.independent()?));
            let acceptor = acceptor(maintainer.resolver.clone(), clients)
                .map_err(|error| Error::Certificate(error.to_string()))?;
            let serving = tokio::spawn(http::serve(
                self.bind()?,
                acceptor,
                requires_certificate,
                routes.clone(),
                self.stop.clone(),
            ));
            self.state.lock().serving = Some(AbortOnDropHandle::new(serving));

            crds.iter_mut().for_each(|crd| maintainer.registrar.prepare(crd));
            let reinstall = install_all(rest, crds).await?;
            maintainer.register().await?;
            self.state.lock().maintaining =
                Some((AbortOnDropHandle::new(tokio::spawn(maintainer.run())), routes));
            Ok(reinstall)
        })
    }

    fn linger(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if self.begin_shutdown() {
                tokio::time::sleep(self.timings.linger).await;
            }
        })
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.begin_shutdown();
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
