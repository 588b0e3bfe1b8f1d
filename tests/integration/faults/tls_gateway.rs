//! A gateway that checks client certificates in the TLS handshake, and picks the cluster by the certificate.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{Config, client::ConfigExt};
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, CertifiedKey, IsCa, KeyPair};
use remuda_testenv::User;
use rustls::{RootCertStore, ServerConfig, pki_types::PrivatePkcs8KeyDer, server::WebPkiClientVerifier};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};
use tokio_util::task::AbortOnDropHandle;

pub struct TlsGateway {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    _task: AbortOnDropHandle<()>,
}

struct State {
    protocol: &'static str,
    identity: CertifiedKey<KeyPair>,
    client_ca: CertifiedIssuer<'static, KeyPair>,
    clusters: HashMap<Vec<u8>, Config>,
    refusals: usize,
}

/// Both are PEM.
pub struct ClientCertificate {
    pub certificate: String,
    pub key: String,
}

fn new_ca() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

impl TlsGateway {
    /// `protocol` is `h2` or `http/1.1`.
    pub async fn start(protocol: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let state = State { protocol, identity, client_ca: new_ca(), clusters: HashMap::new(), refusals: 0 };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, shared.clone()));
            }
        });
        Self { address, state, _task: AbortOnDropHandle::new(task) }
    }

    /// A certificate that the gateway exchanges for `user`, and that expires within a second before `lifetime` is over.
    pub fn issue(&self, user: &User, lifetime: Duration) -> ClientCertificate {
        let mut params = CertificateParams::default();
        params.not_after = (SystemTime::now() + lifetime).into();
        let key = KeyPair::generate().unwrap();
        let mut state = self.state.lock();
        let certificate = params.signed_by(&key, &state.client_ca).unwrap();
        state.clusters.insert(certificate.der().to_vec(), user.config());
        ClientCertificate { certificate: certificate.pem(), key: key.serialize_pem() }
    }

    /// Makes later handshakes refuse every certificate that was issued so far.
    pub fn replace_client_ca(&self) {
        self.state.lock().client_ca = new_ca();
    }

    /// How many handshakes have failed.
    pub fn refusals(&self) -> usize {
        self.state.lock().refusals
    }

    pub fn kubeconfig(&self, client: &ClientCertificate) -> Vec<u8> {
        let ca = BASE64_STANDARD.encode(self.state.lock().identity.cert.pem());
        let cluster =
            json!({"server": format!("https://{}", self.address), "certificate-authority-data": ca});
        let user = json!({
            "client-certificate-data": BASE64_STANDARD.encode(&client.certificate),
            "client-key-data": BASE64_STANDARD.encode(&client.key),
        });
        let file = json!({
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        });
        file.to_string().into_bytes()
    }
}

impl State {
    fn acceptor(&self) -> TlsAcceptor {
        let mut roots = RootCertStore::empty();
        roots.add(self.client_ca.der().clone()).unwrap();
        let key = PrivatePkcs8KeyDer::from(self.identity.signing_key.serialize_der());
        #[allow(deprecated, reason = "ring is the provider that kube uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let mut tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(vec![self.identity.cert.der().clone()], key.into())
            .unwrap();
        tls.alpn_protocols = vec![self.protocol.into()];
        Arc::new(tls).into()
    }
}

async fn carry(client: TcpStream, state: Arc<Mutex<State>>) -> io::Result<()> {
    let protocol = state.lock().protocol;
    let acceptor = state.lock().acceptor();
    let mut client = match acceptor.accept(client).into_fallible().await {
        Ok(client) => client,
        Err((error, mut socket)) => {
            state.lock().refusals += 1;
            // Over HTTP/1.1 only the alert tells a refusal from a lost write, so no reset may overtake it.
            if protocol != "h2" {
                tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?;
            }
            return Err(error);
        }
    };
    let cluster = state.lock().clusters[&*client.get_ref().1.peer_certificates().unwrap()[0]].clone();
    tokio::io::copy_bidirectional(&mut client, &mut connect(&cluster, protocol).await?).await.map(drop)
}

/// A connection to the API server, with the client certificate in `config` if it has one.
pub async fn connect(config: &Config, protocol: &str) -> io::Result<TlsStream<TcpStream>> {
    let server: SocketAddr = config.cluster_url.authority().unwrap().as_str().parse().unwrap();
    let mut tls = config.rustls_client_config().unwrap();
    tls.alpn_protocols = vec![protocol.into()];
    TlsConnector::from(Arc::new(tls)).connect(server.ip().into(), TcpStream::connect(server).await?).await
}
