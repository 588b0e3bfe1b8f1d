//! [`Endpoint`], the Service or URL through which the API server calls the webhooks.

use axum::http::Uri;
use remuda_generic::Key;
use remuda_rest::__private::{is_dns_label, is_dns_subdomain};
use rustls::pki_types::ServerName;
use serde_json::{Value, json};

use crate::Error;

/// Where the API server finds the webhooks.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Endpoint {
    /// A Service in front of the replicas.
    #[non_exhaustive]
    Service {
        /// The Service's namespace and name.
        key: Key,
        /// The Service's port, which need not be the port that the replicas listen on.
        port: u16,
    },
    /// A URL, for an operator that runs outside the cluster.
    #[non_exhaustive]
    Url {
        /// The URL, with no slash at its end.
        url: String,
        /// The URL's DNS name or IP address.
        host: String,
    },
}

impl Endpoint {
    /// The Service `NAMESPACE/NAME[:PORT]`. The default port is 443.
    pub fn service(text: &str) -> Result<Self, Error> {
        let (name, port) = text.split_once(':').unwrap_or((text, "443"));
        let key = namespaced(name).filter(|key| is_dns_label(key.name()));
        match (key, port.parse()) {
            (Some(key), Ok(port @ 1..)) => Ok(Self::Service { key, port }),
            _ => Err(Error::Invalid(format!("{text:?} names no Service; write NAMESPACE/NAME[:PORT]"))),
        }
    }

    /// `https://HOST[:PORT][/PATH]`, with no user, query or fragment.
    pub fn url(text: &str) -> Result<Self, Error> {
        // The error does not quote the URL, which may hold a password.
        let invalid = || {
            let form = "https://HOST[:PORT][/PATH], with no user, query or fragment";
            Error::Invalid(format!("the webhooks' URL must have the form {form}"))
        };
        let uri: Uri = text.parse().map_err(|_| invalid())?;
        let authority = uri.authority().ok_or_else(invalid)?;
        let host = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
        let has_fitting_port = authority.as_str() == authority.host() || matches!(uri.port_u16(), Some(1..));
        let is_plain = uri.scheme_str() == Some("https") && !text.contains(['@', '?', '#']);
        if !is_plain || !has_fitting_port || ServerName::try_from(&*host).is_err() {
            return Err(invalid());
        }
        Ok(Self::Url { url: text.trim_end_matches('/').to_owned(), host })
    }

    /// The host name for which the API server verifies the certificate.
    pub(crate) fn host(&self) -> String {
        match self {
            Self::Service { key, .. } => {
                format!("{}.{}.svc", key.name(), key.namespace().unwrap_or_default())
            }
            Self::Url { host, .. } => host.clone(),
        }
    }

    pub(crate) fn service_port(&self) -> Option<(&Key, u16)> {
        match self {
            Self::Service { key, port } => Some((key, *port)),
            Self::Url { .. } => None,
        }
    }

    /// The `clientConfig` of the webhook with this name. Admission and conversion webhooks share its format.
    pub(crate) fn client_config(&self, webhook: &str) -> Value {
        match self {
            Self::Service { key, port } => json!({"service": {
                "namespace": key.namespace(), "name": key.name(), "port": port, "path": format!("/{webhook}"),
            }}),
            Self::Url { url, .. } => json!({"url": format!("{url}/{webhook}")}),
        }
    }
}

/// The key in `NAMESPACE/NAME`, if both are valid.
pub(crate) fn namespaced(text: &str) -> Option<Key> {
    let (namespace, name) = text.split_once('/')?;
    (is_dns_label(namespace) && is_dns_subdomain(name)).then(|| Key::namespaced(namespace, name))
}
