//! Metrics on a port of their own.

/// What the manifests need to know about the metrics' own port.
pub(crate) struct MetricsOutline {
    /// `HOST:PORT` or `:PORT`.
    pub address: String,
    pub has_tls: bool,
    /// The folder that holds `tls.crt` and `tls.key`. Without one, the operator makes a certificate of its own.
    pub certificate_folder: Option<std::path::PathBuf>,
    /// Whether a scrape needs a token that may `get` the path `/metrics`.
    pub is_authorized: bool,
}
