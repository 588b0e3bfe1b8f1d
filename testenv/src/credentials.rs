//! Generates the environment's certificates, and the kubeconfigs with which clients reach its servers.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth},
    IsCa, KeyPair,
};
use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};
use serde_json::{Value, json};

use crate::{Result, cleanup::TempFolder, error::Context, support::random_hex};

/// The same provider as kube's. With a second provider in the build, rustls could not choose one for kube, and would panic.
#[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum algorithms")]
pub(crate) fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A certificate authority whose key stays in this process.
pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate that an [`Authority`] has signed, and its private key.
pub(crate) struct Issued {
    pub(crate) certificate: Certificate,
    pub(crate) key: KeyPair,
}

impl Authority {
    pub(crate) fn generate() -> Result<Self> {
        let mut params = subject("remuda-testenv", None);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(params, key));
        issuer.map(Self).cannot("make a certificate authority")
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for a server on loopback. With `is_also_client`, the certificate is valid for a client too.
    pub(crate) fn loopback(&self, is_also_client: bool) -> Result<Issued> {
        let params = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()]);
        let purposes: &[_] = if is_also_client { &[ServerAuth, ClientAuth] } else { &[ServerAuth] };
        self.issue(params.cannot("name a certificate")?, purposes)
    }

    /// The TLS settings of a proxy on loopback. With `is_mutual`, clients must present a certificate from this authority.
    pub(crate) fn server_tls(&self, is_mutual: bool) -> Result<ServerConfig> {
        const ACTION: &str = "set up TLS";
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).cannot(ACTION)?;
        let verifier = match is_mutual {
            true => WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider()).build(),
            false => Ok(WebPkiClientVerifier::no_client_auth()),
        };
        let Issued { certificate, key } = self.loopback(false)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let tls =
            ServerConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
        let tls = tls.cannot(ACTION)?.with_client_cert_verifier(verifier.cannot(ACTION)?);
        tls.with_single_cert(vec![certificate.der().clone()], key).cannot(ACTION)
    }

    /// The configuration of a client of `server`, which must present a certificate from this authority.
    pub(crate) fn config(&self, server: SocketAddr, credential: Credential) -> Result<kube::Config> {
        let mut config =
            kube::Config::new(format!("https://{server}").parse().cannot("make the server's URL")?);
        config.root_cert = Some(vec![self.0.der().to_vec()]);
        config.auth_info = serde_json::from_value(credential.0).cannot("make a client configuration")?;
        Ok(config)
    }

    pub(crate) fn client(&self, user: &str, group: Option<&str>) -> Result<Credential> {
        let issued = self.issue(subject(user, group), &[ClientAuth])?;
        Ok(Credential(json!({
            "client-certificate-data": STANDARD.encode(issued.certificate.pem()),
            "client-key-data": STANDARD.encode(issued.key.serialize_pem()),
        })))
    }

    fn issue(&self, mut params: CertificateParams, purposes: &[ExtendedKeyUsagePurpose]) -> Result<Issued> {
        params.extended_key_usages = purposes.to_vec();
        let key = KeyPair::generate().cannot("generate a key")?;
        Ok(Issued { certificate: params.signed_by(&key, &self.0).cannot("sign a certificate")?, key })
    }
}

fn subject(name: &str, organization: Option<&str>) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    if let Some(organization) = organization {
        params.distinguished_name.push(DnType::OrganizationName, organization);
    }
    params
}

/// A token or a client certificate, in the form of a kubeconfig's `user`.
pub(crate) struct Credential(Value);

impl Credential {
    pub(crate) fn token(token: &str) -> Self {
        Self(json!({ "token": token }))
    }
}

/// How one user reaches one server, both as a `kube::Config` and as a file.
#[derive(Clone)]
pub(crate) struct Kubeconfig {
    config: kube::Config,
    pub(crate) path: PathBuf,
}

impl Kubeconfig {
    pub(crate) fn new(
        folder: &TempFolder,
        server: SocketAddr,
        authority: &Authority,
        credential: Credential,
        namespace: Option<&str>,
    ) -> Result<Self> {
        let url = format!("https://{server}");
        let namespace = namespace.unwrap_or("default");
        let cluster =
            json!({ "server": url, "certificate-authority-data": STANDARD.encode(authority.pem()) });
        let context = json!({ "cluster": "testenv", "user": "testenv", "namespace": namespace });
        let document = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "testenv", "cluster": cluster }],
            "users": [{ "name": "testenv", "user": credential.0 }],
            "contexts": [{ "name": "testenv", "context": context }],
            "current-context": "testenv",
        });
        let path = folder.write(&format!("kubeconfig-{}", random_hex::<8>()?), format!("{document:#}\n"))?;

        // Not loaded from the file, because kube would then send the requests through any HTTPS_PROXY.
        let mut config = authority.config(server, credential)?;
        config.default_namespace = namespace.to_owned();
        Ok(Self { config, path })
    }

    pub(crate) fn config(&self) -> kube::Config {
        self.config.clone()
    }

    pub(crate) fn client(&self) -> Result<kube::Client> {
        client(self.config())
    }
}

/// Makes a client. Outside a runtime this returns an error, where kube would panic.
pub(crate) fn client(config: kube::Config) -> Result<kube::Client> {
    tokio::runtime::Handle::try_current().cannot("make a client")?;
    kube::Client::try_from(config).cannot("make a client")
}

/// Makes the client with which a proxy forwards. Retries, deadlines and compression are left to the proxy's own clients.
pub(crate) fn forwarding_client(mut config: kube::Config) -> Result<kube::Client> {
    config.default_retry = false;
    config.read_timeout = None;
    config.disable_compression = true;
    client(config)
}
