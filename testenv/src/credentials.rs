//! Certificates, tokens, and the kubeconfigs that carry them.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier,
};
use serde_json::{Value, json};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Result, error::Context, folder::Folder};

/// `N` bytes from the operating system's generator.
pub(crate) fn random_hex<const N: usize>() -> Result<String> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).cannot("get random bytes")?;
    Ok(hex::encode(bytes))
}

/// kube's default provider. With a second one in the build, rustls could not choose for kube and would panic.
#[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum algorithms")]
pub(crate) fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A certificate authority whose key stays in this process.
pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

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

    pub(crate) fn server(&self) -> Result<Issued> {
        self.issue(loopback()?, &[ExtendedKeyUsagePurpose::ServerAuth])
    }

    /// A certificate for either end of a connection on loopback.
    pub(crate) fn peer(&self) -> Result<Issued> {
        self.issue(loopback()?, &[ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth])
    }

    /// Both ends of an HTTP/2 connection on which each side shows a certificate from this authority.
    pub(crate) fn mutual_http2(&self) -> Result<(TlsAcceptor, TlsConnector)> {
        const ACTION: &str = "set up TLS";
        let Issued { certificate, key } = self.peer()?;
        let chain = vec![certificate.der().clone()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).cannot(ACTION)?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), cryptography());
        let server =
            ServerConfig::builder_with_provider(cryptography()).with_safe_default_protocol_versions();
        let server = server.cannot(ACTION)?.with_client_cert_verifier(verifier.build().cannot(ACTION)?);
        let mut server = server.with_single_cert(chain.clone(), key.clone_key()).cannot(ACTION)?;
        let client =
            ClientConfig::builder_with_provider(cryptography()).with_safe_default_protocol_versions();
        let client = client.cannot(ACTION)?.with_root_certificates(roots);
        let mut client = client.with_client_auth_cert(chain, key).cannot(ACTION)?;
        server.alpn_protocols = vec![b"h2".to_vec()];
        client.alpn_protocols = vec![b"h2".to_vec()];
        Ok((Arc::new(server).into(), Arc::new(client).into()))
    }

    /// The configuration of a client of `server`, whose certificate is from this authority.
    pub(crate) fn config(&self, server: SocketAddr, credential: &Credential) -> Result<kube::Config> {
        let mut config =
            kube::Config::new(format!("https://{server}").parse().cannot("make the server's URL")?);
        config.root_cert = Some(vec![self.0.der().to_vec()]);
        config.auth_info = serde_json::from_value(credential.user()).cannot("make a client configuration")?;
        Ok(config)
    }

    pub(crate) fn client(&self, user: &str, group: Option<&str>) -> Result<Credential> {
        let issued = self.issue(subject(user, group), &[ExtendedKeyUsagePurpose::ClientAuth])?;
        Ok(Credential::Certificate { certificate: issued.certificate.pem(), key: issued.key.serialize_pem() })
    }

    fn issue(&self, mut params: CertificateParams, purposes: &[ExtendedKeyUsagePurpose]) -> Result<Issued> {
        params.extended_key_usages = purposes.to_vec();
        let key = KeyPair::generate().cannot("generate a key")?;
        Ok(Issued { certificate: params.signed_by(&key, &self.0).cannot("sign a certificate")?, key })
    }
}

fn loopback() -> Result<CertificateParams> {
    CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()]).cannot("name a certificate")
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

pub(crate) enum Credential {
    Token(String),
    Certificate { certificate: String, key: String },
}

impl Credential {
    /// The `user` of a kubeconfig.
    fn user(&self) -> Value {
        match self {
            Self::Token(token) => json!({ "token": token }),
            Self::Certificate { certificate, key } => json!({
                "client-certificate-data": STANDARD.encode(certificate),
                "client-key-data": STANDARD.encode(key),
            }),
        }
    }
}

/// One identity's way to one server, both as a value and as a file.
#[derive(Clone)]
pub(crate) struct Access {
    config: kube::Config,
    kubeconfig: PathBuf,
}

impl Access {
    pub(crate) fn new(
        folder: &Folder,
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
            "users": [{ "name": "testenv", "user": credential.user() }],
            "contexts": [{ "name": "testenv", "context": context }],
            "current-context": "testenv",
        });
        let kubeconfig =
            folder.write(&format!("kubeconfig-{}", random_hex::<8>()?), format!("{document:#}\n"))?;

        // Not loaded from the file, which would let HTTPS_PROXY divert it.
        let mut config = authority.config(server, &credential)?;
        config.default_namespace = namespace.to_owned();
        Ok(Self { config, kubeconfig })
    }

    pub(crate) fn config(&self) -> kube::Config {
        self.config.clone()
    }

    pub(crate) fn client(&self) -> Result<kube::Client> {
        client(self.config())
    }

    pub(crate) fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }
}

pub(crate) fn client(config: kube::Config) -> Result<kube::Client> {
    tokio::runtime::Handle::try_current().cannot("make a client")?;
    kube::Client::try_from(config).cannot("make a client")
}
