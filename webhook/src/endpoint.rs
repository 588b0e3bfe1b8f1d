//! Where the API server finds the webhooks.

use axum::http::Uri;
use k8s_openapi::api::admissionregistration::v1::{ServiceReference, WebhookClientConfig};
use remuda_generic::Key;
use remuda_rest::__private::{is_dns_label, is_dns_subdomain};
use rustls::pki_types::ServerName;

use crate::Error;

/// Where the API server finds the webhooks.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Endpoint {
    /// A Service in front of the replicas.
    #[non_exhaustive]
    Service {
        /// The Service.
        key: Key,
        /// The Service's own port.
        port: u16,
    },
    /// An address that the API server reaches by itself.
    #[non_exhaustive]
    Url {
        /// The URL, with no slash at its end.
        url: String,
        /// Its DNS name or IP address.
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
        // The text is not quoted, since a refused one may hold a password.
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

    /// The name that the API server demands of the certificate.
    pub(crate) fn host(&self) -> String {
        match self {
            Self::Service { key, .. } => {
                format!("{}.{}.svc", key.name(), key.namespace().unwrap_or_default())
            }
            Self::Url { host, .. } => host.clone(),
        }
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        match self {
            Self::Service { key, .. } => key.namespace(),
            Self::Url { .. } => None,
        }
    }

    pub(crate) fn client_config(&self, webhook: &str) -> WebhookClientConfig {
        match self {
            Self::Service { key, port } => {
                let service = ServiceReference {
                    namespace: key.namespace().unwrap_or_default().to_owned(),
                    name: key.name().to_owned(),
                    port: Some((*port).into()),
                    path: Some(format!("/{webhook}")),
                };
                WebhookClientConfig { service: Some(service), ..Default::default() }
            }
            Self::Url { url, .. } => {
                WebhookClientConfig { url: Some(format!("{url}/{webhook}")), ..Default::default() }
            }
        }
    }
}

/// The key in `NAMESPACE/NAME`, if both are valid.
pub(crate) fn namespaced(text: &str) -> Option<Key> {
    let (namespace, name) = text.split_once('/')?;
    (is_dns_label(namespace) && is_dns_subdomain(name)).then(|| Key::namespaced(namespace, name))
}
