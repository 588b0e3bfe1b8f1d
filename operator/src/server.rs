//! The operator's HTTP server for `/metrics`, `/healthz`, `/readyz` and `/explain`, which runs on a thread of its own.

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use axum::{
    Router,
    http::StatusCode,
    routing::{MethodRouter, get},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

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

    /// `scrape` answers `/metrics`, unless the metrics have a port of their own.
    pub fn serve(
        self,
        scrape: Option<MethodRouter>,
        health: Arc<Health>,
        explain_to_all: bool,
    ) -> Result<Thread<()>, Error> {
        let (live, explainer) = (health.clone(), health.factory.explainer());
        let metrics = if scrape.is_some() { " /metrics," } else { "" };
        tracing::info!("serving /explain,{metrics} /healthz and /readyz on {}", self.address);
        let routes = scrape
            .map_or_else(Router::new, |scrape| Router::new().route("/metrics", scrape))
            .route("/healthz", get(async move || probe_response(live.liveness_failures())))
            .route("/readyz", get(async move || probe_response(health.readiness_failures())));
        let open = async move |stream| {
            let explain = explain::routes(explainer, &stream, explain_to_all);
            Some((stream, routes.merge(explain)))
        };
        Thread::spawn("remuda-http", async move |stop| self.accept_until(stop, open).await)
    }

    /// Serves the connections that `open` accepts, with the routes that it gives for each, until `stop` ends.
    pub async fn accept_until<Stream, Fut>(
        self,
        stop: impl Future,
        open: impl FnOnce(TcpStream) -> Fut + Clone,
    ) -> Result<(), Error>
    where
        Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        Fut: Future<Output = Option<(Stream, Router)>> + Send + 'static,
    {
        let listener = tokio::net::TcpListener::from_std(self.listener)
            .map_err(|cause| Error::Listen { address: self.address.to_string(), cause })?;
        let mut connections = Connections::new(LIMITS);
        tokio::select! {
            _ = stop => Ok(()),
            never = connections.serve(listener, open) => match never {},
        }
    }
}

fn probe_response(failures: Vec<String>) -> (StatusCode, String) {
    match failures.is_empty() {
        true => (StatusCode::OK, "ok\n".to_owned()),
        false => (StatusCode::SERVICE_UNAVAILABLE, failures.join("\n") + "\n"),
    }
}
