//! `/metrics`: what it holds, and the server that gives it a port of its own.

#[cfg(feature = "secure-metrics")]
mod authorizer;
mod process;
mod scrape;
#[cfg(feature = "secure-metrics")]
mod server;

use std::net::SocketAddr;

use axum::routing::MethodRouter;
use remuda_rest::Rest;
pub(crate) use scrape::scrape;
#[cfg(feature = "secure-metrics")]
pub use server::MetricsServer;

use crate::{Error, thread::Thread};

#[cfg(feature = "secure-metrics")]
const METRICS_PATH: &str = "/metrics";

/// What the manifests need to know about the metrics' own port.
#[derive(Clone)]
pub(crate) struct MetricsOutline {
    /// `HOST:PORT` or `:PORT`.
    pub address: String,
    pub has_tls: bool,
    /// The folder that holds `tls.crt` and `tls.key`. Without one, the operator makes a certificate of its own.
    pub certificate_folder: Option<std::path::PathBuf>,
    /// Whether a scrape needs a token that may `get` the path `/metrics`.
    pub is_authorized: bool,
}

/// The metrics' own port, which is bound and not yet served.
pub(crate) struct MetricsPort {
    pub address: SocketAddr,
    pub serve: Serve,
}

/// Starts the server. It is a closure, so that a program without a metrics server does not link one.
type Serve = Box<dyn FnOnce(MethodRouter, Rest) -> Result<Thread<()>, Error> + Send + Sync>;
