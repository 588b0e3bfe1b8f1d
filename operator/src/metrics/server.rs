//! [`MetricsServer`], which serves `/metrics` on a port and a thread of its own, so that no scraper can hold up a probe.

use std::{convert::Infallible, future::pending, path::PathBuf, sync::Arc};

use axum::{Router, middleware::from_fn_with_state, routing::MethodRouter};
use remuda_rest::Rest;
use rustls::server::NoClientAuth;
use tokio_rustls::TlsAcceptor;

use super::{
    METRICS_PATH, MetricsOutline, MetricsPort,
    authorizer::{Authorizer, authorize},
};
use crate::{
    Error,
    server::Server,
    thread::Thread,
    tls::{self, CertificateFiles, CertificateResolver, ServingCert},
};

/// A port for `/metrics` alone. Give it to [`Operator::metrics_server`](crate::Operator::metrics_server).
///
/// By default it serves HTTPS with a self-signed certificate, and a scrape needs the bearer token of a user who may `get`
/// the non-resource URL `/metrics`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct MetricsServer {
    address: String,
    has_tls: bool,
    certificate_folder: Option<PathBuf>,
    is_authorized: bool,
}

impl MetricsServer {
    /// A server on `HOST:PORT`, or `:PORT` for every interface.
    pub fn new(address: &str) -> Self {
        Self { address: address.to_owned(), has_tls: true, certificate_folder: None, is_authorized: true }
    }

    /// Serves `tls.crt` and `tls.key` from `folder`, and reads them again when they change.
    pub fn certificate_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { certificate_folder: Some(folder.into()), ..self }
    }

    /// Answers any client that can reach the port.
    pub fn without_authorization(self) -> Self {
        Self { is_authorized: false, ..self }
    }

    /// Serves plain HTTP to any client. Authorization is off too, because a token must not travel unencrypted.
    pub fn insecure(self) -> Self {
        Self { has_tls: false, is_authorized: false, ..self }
    }

    pub(crate) fn outline(self) -> Result<MetricsOutline, Error> {
        let Self { address, has_tls, certificate_folder, is_authorized } = self;
        if !has_tls && certificate_folder.is_some() {
            return Err(Error::Metrics(
                "an insecure server has no TLS, so it takes no certificate folder".into(),
            ));
        }
        Ok(MetricsOutline { address, has_tls, certificate_folder, is_authorized })
    }
}

impl MetricsOutline {
    /// Gets the certificate, and binds the port.
    pub(crate) fn bind(self) -> Result<MetricsPort, Error> {
        let tls = self.has_tls.then(|| Tls::new(self.certificate_folder)).transpose()?;
        let server = Server::bind(&self.address)?;
        Ok(MetricsPort {
            address: server.address,
            serve: Box::new(move |scrape, rest| {
                serve(server, tls, scrape, self.is_authorized.then_some(rest))
            }),
        })
    }
}

/// `reviews` is the client that reviews tokens, if scrapes need one.
fn serve(
    server: Server,
    tls: Option<Tls>,
    mut scrape: MethodRouter,
    reviews: Option<Rest>,
) -> Result<Thread<()>, Error> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    tracing::info!("serving {scheme}://{}{METRICS_PATH}", server.address);
    Thread::spawn("remuda-metrics", async move |stop| {
        if let Some(rest) = reviews {
            // Reviews must not wait for the handlers' rate limit, or for the handlers' runtime.
            let authorizer = Arc::new(Authorizer::new(rest.independent()?));
            scrape = scrape.route_layer(from_fn_with_state(authorizer, authorize));
        }
        let routes = Router::new().route(METRICS_PATH, scrape);
        let Some(tls) = tls else {
            return server.accept_until(stop, async move |stream| Some((stream, routes))).await;
        };
        let acceptor = tls.acceptor.clone();
        let open = async move |stream| Some((tls::handshake(acceptor, stream).await?, routes));
        tokio::select! {
            outcome = server.accept_until(stop, open) => outcome,
            never = tls.reload() => match never {},
        }
    })
}

struct Tls {
    acceptor: TlsAcceptor,
    resolver: Arc<CertificateResolver>,
    files: Option<CertificateFiles>,
}

impl Tls {
    fn new(folder: Option<PathBuf>) -> Result<Self, Error> {
        let files = folder.map(CertificateFiles::open);
        let resolver = Arc::new(CertificateResolver::default());
        resolver.set(&files.as_ref().map_or_else(self_signed, load).map_err(Error::Metrics)?);
        let acceptor = tls::acceptor(resolver.clone(), Arc::new(NoClientAuth))
            .map_err(|error| Error::Metrics(error.to_string()))?;
        Ok(Self { acceptor, resolver, files })
    }

    async fn reload(self) -> Infallible {
        let Some(mut files) = self.files else { return pending().await };
        loop {
            files.changed().await;
            match load(&files) {
                Ok(serving) => self.resolver.set(&serving),
                Err(error) => tracing::warn!("the metrics server keeps its current certificate: {error}"),
            }
        }
    }
}

fn load(files: &CertificateFiles) -> Result<ServingCert, String> {
    let failed = |cause| format!("cannot use the certificate in {}: {cause}", files.folder().display());
    files.parse().map(|(serving, _)| serving).map_err(failed)
}

/// No scraper can verify this certificate, so it only encrypts. It lasts longer than any process.
fn self_signed() -> Result<ServingCert, String> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])
        .map_err(|error| format!("cannot make a certificate: {error}"))?;
    Ok(ServingCert::new(made.cert.pem().as_bytes(), made.signing_key.serialize_pem().as_bytes(), &[])?)
}
