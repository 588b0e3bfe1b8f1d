//! The server's side of a TLS handshake, with a certificate that can be replaced while the server runs.

use std::{sync::Arc, time::Duration};

use parking_lot::RwLock;
use rustls::{
    ServerConfig,
    server::{ClientHello, ResolvesServerCert, danger::ClientCertVerifier},
    sign::CertifiedKey,
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::{ServingCert, provider};

const HANDSHAKE: Duration = Duration::from_secs(10);

/// Gives rustls the current certificate for each TLS handshake.
#[derive(Debug, Default)]
pub struct CertificateResolver(RwLock<Option<Arc<CertifiedKey>>>);

impl CertificateResolver {
    pub fn set(&self, serving: &ServingCert) {
        *self.0.write() = Some(serving.certified.clone());
    }
}

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

pub fn acceptor(
    certificate: Arc<CertificateResolver>,
    clients: Arc<dyn ClientCertVerifier>,
) -> Result<TlsAcceptor, rustls::Error> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_cert_resolver(certificate);
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    // Neither the API server nor Prometheus resumes TLS sessions, and a resumed one would skip the check of the client.
    config.send_tls13_tickets = 0;
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    Ok(Arc::new(config).into())
}

/// `None` if the handshake fails or takes too long.
pub async fn handshake(acceptor: TlsAcceptor, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
    stream.set_nodelay(true).ok()?;
    let handshake = timeout(HANDSHAKE, acceptor.accept(stream)).await.ok()?;
    handshake.inspect_err(|error| tracing::debug!("a TLS handshake failed: {error}")).ok()
}
