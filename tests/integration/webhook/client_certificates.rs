//! A server that requires the API server's client certificate.

use std::{fs, net::SocketAddr, path::Path, sync::Arc};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use remuda_operator::Operator;
use remuda_testenv::TestEnv;
use remuda_webhook::ClientCertificate;
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{Replica, Site, by_url, certificates_in, exchange, limits::post, widgets};
use crate::{
    controllers::{builder, until},
    support::eventually,
};

widgets!(guarded, "guarded.example.com");

const GUARD: &str = "/validate.v1.configmaps.core";
const API_SERVER: &str = "kube-apiserver";

struct Ca(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
type Identity = (String, String);

impl Ca {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn client(&self, name: &str) -> Identity {
        self.issue(name, ExtendedKeyUsagePurpose::ClientAuth, 2999)
    }

    fn issue(&self, name: &str, purpose: ExtendedKeyUsagePurpose, last_year: i32) -> Identity {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        params.extended_key_usages = vec![purpose];
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }
}

/// The status code of a review that is posted to `path`, or `None` if TLS refuses the caller.
#[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum algorithms")]
async fn call(address: SocketAddr, bundle: &[u8], identity: Option<&Identity>, path: &str) -> Option<u16> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(certificates_in(bundle));
    let config =
        rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = match identity {
        Some((certificate, key)) => {
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
            config.with_client_auth_cert(certificates_in(certificate.as_bytes()), key).unwrap()
        }
        None => config.with_no_client_auth(),
    };
    let stream = TcpStream::connect(address).await.unwrap();
    // In TLS 1.3 the client ends its handshake before the server has checked it.
    let stream = TlsConnector::from(Arc::new(config)).connect(address.ip().into(), stream).await.unwrap();
    let review = json!({"request": {"uid": "u", "operation": "CREATE", "object": {}}}).to_string();
    exchange(stream, &post(path, "1.0", &review)).await.split(' ').nth(1).map(|code| code.parse().unwrap())
}

/// A control plane that presents `identity` to every admission webhook.
async fn presenting(identity: &Identity, folder: &Path) -> TestEnv {
    let write = |name: &str, text: &str| {
        fs::write(folder.join(name), text).unwrap();
        folder.join(name).display().to_string()
    };
    let user = json!({"client-certificate": write("tls.crt", &identity.0), "client-key": write("tls.key", &identity.1)});
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "users": [{"name": "*", "user": user}]});
    let configuration = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "WebhookAdmissionConfiguration",
        "kubeConfigFile": write("kubeconfig", &kubeconfig.to_string()),
    });
    let plugins = ["ValidatingAdmissionWebhook", "MutatingAdmissionWebhook"]
        .map(|name| json!({"name": name, "configuration": configuration}));
    let admission = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins});
    let flag = format!("--admission-control-config-file={}", write("admission", &admission.to_string()));
    TestEnv::builder().apiserver_arg(flag).start().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_api_server_presents_its_certificate_for_admission_and_converts_without_one() {
    use guarded::{Widget, both_versions, old};
    let (ca, folder) = (Ca::new(), TempDir::new().unwrap());
    let env = presenting(&ca.client(API_SERVER), folder.path()).await;
    let new_site = async || Site { name: env.namespace().await.unwrap(), client: env.client().unwrap() };
    let start = async |site: &Site, webhooks, name, crds: Vec<_>| {
        let (server, address) = by_url(webhooks, new_site().await.certificates());
        let required = ClientCertificate::signed_by(ca.0.pem()).common_name(name);
        let factory = builder(&site.name).connect(env.config()).await.unwrap();
        let operator =
            Operator::new(&factory).crds(crds).webhooks(server.require_client_certificate(required));
        (Replica::spawn(operator).ready().await, address)
    };

    let site = new_site().await;
    let (replica, address) = start(&site, site.guard(), API_SERVER, vec![]).await;
    site.is_guarded().await;
    site.try_value("good").await.unwrap();
    assert_eq!(call(address, &site.bundle().await, None, GUARD).await, None);
    replica.stop().await;

    let site = new_site().await;
    let converting = || site.guard().convert::<old::Widget, Widget>();
    let (replica, _) = start(&site, converting(), API_SERVER, vec![both_versions()]).await;
    site.is_guarded().await;
    let widget = json!({"metadata": {"name": "w"}, "spec": {"color": "red"}});
    eventually("a Widget", async || site.untyped::<Widget>().create(widget.clone()).await.ok()).await;
    replica.stop().await;

    // This server would refuse the API server's certificate, so a conversion succeeds only because it comes with none.
    let (replica, address) = start(&site, converting(), "somebody else", vec![both_versions()]).await;
    let converted =
        eventually("a conversion", async || site.untyped::<old::Widget>().get("w").await.ok()).await;
    assert_eq!(converted["spec"]["colour"], "red");
    let bundle = site.bundle().await;
    assert_eq!(call(address, &bundle, None, GUARD).await, Some(403));
    assert_eq!(call(address, &bundle, Some(&ca.client("somebody else")), GUARD).await, Some(200));
    assert_eq!(call(address, &bundle, Some(&ca.client(API_SERVER)), "/convert").await, None);
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_valid_client_certificate_of_the_files_present_ca_passes() {
    let (site, folder) = (Site::new().await, TempDir::new().unwrap());
    let (old, new, file) = (Ca::new(), Ca::new(), folder.path().join("ca.crt"));
    fs::write(&file, old.0.pem()).unwrap();
    let (server, address) = by_url(site.guard(), Site::new().await.certificates());
    let replica =
        Replica::start(&site, server.require_client_certificate(ClientCertificate::signed_by_file(&file)))
            .await;
    let bundle = site.bundle().await;
    let passes = async |identity: Identity| call(address, &bundle, Some(&identity), GUARD).await == Some(200);
    let both = async || [passes(old.client("a")).await, passes(new.client("b")).await];

    assert_eq!(both().await, [true, false]);
    assert!(!passes(old.issue("expired", ExtendedKeyUsagePurpose::ClientAuth, 2001)).await);
    assert!(!passes(old.issue("server", ExtendedKeyUsagePurpose::ServerAuth, 2999)).await);
    fs::write(&file, "damaged").unwrap();
    assert_eq!(both().await, [true, false]);
    fs::write(&file, old.0.pem() + &new.0.pem()).unwrap();
    assert_eq!(both().await, [true, true]);
    fs::write(&file, new.0.pem()).unwrap();
    assert_eq!(both().await, [false, true]);

    // The shared API server has no certificate.
    let is_refused = async || {
        site.try_value("good").await.is_err_and(|error| error.to_string().contains("failed calling"))
    };
    until("the API server to be refused", is_refused).await;
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unusable_ca_fails_the_start_before_anything_is_registered() {
    let (site, folder) = (Site::new().await, TempDir::new().unwrap());
    let key = KeyPair::generate().unwrap().serialize_pem();
    for (required, cause) in [
        (ClientCertificate::signed_by_file(folder.path().join("absent")), "absent: No such file"),
        (ClientCertificate::signed_by(key), "certificates: it is damaged, or holds no PEM certificate"),
    ] {
        let server = by_url(site.guard(), site.certificates()).0.require_client_certificate(required);
        let operator = Operator::new(&site.factory().await).webhooks(server);
        let error = operator.run(std::future::pending()).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(site.validating().get_opt(&site.name).await.unwrap(), None);
}
