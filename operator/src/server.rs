//! The operator's HTTP server for `/metrics`, `/healthz`, `/readyz` and `/explain`, which runs on a thread of its own.

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use axum::{
    Router,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use prometheus_client::{encoding::prometheus_text, registry::Registry};

use crate::{
    Error,
    connections::{self, Connections, Limits},
    explain,
    health::Health,
    thread::Thread,
};

const LIMITS: Limits =
    Limits { connections: 64, headers: Duration::from_secs(10), lifetime: Duration::from_secs(60) };

/// A socket that is bound and not yet served.
pub(crate) struct Server {
    listener: TcpListener,
    pub address: SocketAddr,
}

impl Server {
    pub fn bind(address: &str) -> Result<Self, Error> {
        let listener = connections::bind(address)?;
        let bound =
            listener.local_addr().map_err(|cause| Error::Listen { address: address.to_owned(), cause })?;
        Ok(Self { listener, address: bound })
    }

    pub fn serve(
        self,
        registry: Registry,
        health: Arc<Health>,
        explain_to_all: bool,
    ) -> Result<Thread<()>, Error> {
        let Self { listener, address } = self;
        let registry = Arc::new(registry);
        let (live, explainer) = (health.clone(), health.factory.explainer());
        let routes = Router::new()
            .route("/metrics", get(async move || scrape(&registry)))
            .route("/healthz", get(async move || probe_response(live.liveness_failures())))
            .route("/readyz", get(async move || probe_response(health.readiness_failures())));
        tracing::info!("serving /explain, /metrics, /healthz and /readyz on {address}");
        Thread::spawn("remuda-http", async move |stop| {
            let listener = tokio::net::TcpListener::from_std(listener)
                .map_err(|cause| Error::Listen { address: address.to_string(), cause })?;
            let mut connections = Connections::new(LIMITS);
            let open = async move |stream| {
                let explain = explain::routes(explainer, &stream, explain_to_all);
                Some((stream, routes.merge(explain)))
            };
            tokio::select! {
                _ = stop => Ok(()),
                never = connections.serve(listener, open) => match never {},
            }
        })
    }
}

fn scrape(registry: &Registry) -> impl IntoResponse + use<> {
    let mut text = String::new();
    match prometheus_text::encode(&mut text, registry) {
        Ok(()) => Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text)),
        Err(_) => Err((StatusCode::INTERNAL_SERVER_ERROR, "a collector failed to encode its metrics\n")),
    }
}

fn probe_response(failures: Vec<String>) -> (StatusCode, String) {
    match failures.is_empty() {
        true => (StatusCode::OK, "ok\n".to_owned()),
        false => (StatusCode::SERVICE_UNAVAILABLE, failures.join("\n") + "\n"),
    }
}
