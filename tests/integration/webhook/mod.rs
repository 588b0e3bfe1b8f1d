//! The `webhook` crate.

mod admission;
pub mod certificates;
mod client_certificates;
mod conversion;
mod dashboard;
mod hidden_fields;
mod limits;
#[cfg(target_os = "linux")]
mod memory;
mod registration;
pub mod replicas;
mod website;

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{
    api::{
        admissionregistration::v1::ValidatingWebhookConfiguration,
        core::v1::{ConfigMap, Secret, Service},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, PostParams},
    core::Status,
};
use remuda_generic::prelude::*;
use remuda_operator::{Error, Operator};
use remuda_testenv::TestEnv;
use remuda_webhook::{Certificates, Change, Endpoint, Refusal, Rule, Timings, WebhookServer, Webhooks};
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::OnceCell,
    task::JoinHandle,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::sync::CancellationToken;

use crate::{
    controllers::{builder, config_map, from_json, until},
    support::eventually,
};

/// These tests leave webhooks behind that nobody answers, so they share a server with no others.
async fn env() -> &'static TestEnv {
    static ENV: OnceCell<TestEnv> = OnceCell::const_new();
    ENV.get_or_init(async || TestEnv::start().await.unwrap()).await
}

/// A test's own namespace, whose name its webhooks have too.
struct Site {
    name: String,
    client: kube::Client,
}

impl Site {
    async fn new() -> Self {
        Self { name: env().await.namespace().await.unwrap(), client: env().await.client().unwrap() }
    }

    async fn factory(&self) -> SharedControllerFactory {
        builder(&self.name).connect(env().await.config()).await.unwrap()
    }

    fn api<K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.name)
    }

    /// Objects of `K` as plain JSON.
    fn untyped<K: kube::Resource<DynamicType = ()>>(&self) -> Untyped {
        let resource = ApiResource::erase::<K>(&());
        Untyped { api: Api::namespaced_with(self.client.clone(), &self.name, &resource), resource }
    }

    /// `rule`, for this namespace alone.
    fn here<K>(&self, rule: Rule<K>) -> Rule<K> {
        rule.namespace_labels(Selector::from_labels([("kubernetes.io/metadata.name", &self.name)]).unwrap())
    }

    /// Webhooks that refuse a ConfigMap here whose value is `bad`.
    fn guard(&self) -> Webhooks {
        Webhooks::new(&self.name).validate_on(self.here(Rule::new()), async |change: Change<ConfigMap>| {
            match change.object.data.unwrap_or_default().get("value") {
                Some(value) if value == "bad" => Err(Refusal::invalid("data[value]", value, "is guarded")),
                _ => Ok(()),
            }
        })
    }

    /// A dry run of a ConfigMap's creation.
    async fn try_value(&self, value: &str) -> Result<ConfigMap, kube::Error> {
        let dry_run = PostParams { dry_run: true, field_manager: None };
        self.api().create(&dry_run, &config_map(&self.name, "trial", value)).await
    }

    async fn is_guarded(&self) {
        let is_refused =
            async || self.try_value("bad").await.is_err_and(|error| error.to_string().contains("is guarded"));
        until("the guard to be called", is_refused).await;
    }

    fn validating(&self) -> Api<ValidatingWebhookConfiguration> {
        Api::all(self.client.clone())
    }

    async fn bundle(&self) -> Vec<u8> {
        let read = async || {
            self.validating().get(&self.name).await.ok()?.webhooks?.remove(0).client_config.ca_bundle
        };
        eventually("a caBundle", read).await.0
    }

    /// The Secret `certificates` here.
    fn certificates(&self) -> Certificates {
        Certificates::secret(&format!("{}/certificates", self.name)).unwrap()
    }

    async fn secret_entry(&self, name: &str) -> Vec<u8> {
        let read = async || self.api::<Secret>().get("certificates").await.ok()?.data?.remove(name);
        eventually("the Secret's entry", read).await.0
    }

    /// A Service here that leads to `address`, and the name that its certificate needs.
    async fn service(&self, name: &str, address: SocketAddr) -> (Endpoint, String) {
        let spec = json!({"type": "ExternalName", "externalName": "localhost"});
        let service = from_json(json!({"metadata": {"name": name}, "spec": spec}));
        self.api::<Service>().create(&PostParams::default(), &service).await.unwrap();
        let endpoint = Endpoint::service(&format!("{}/{name}:{}", self.name, address.port())).unwrap();
        (endpoint, format!("{name}.{}.svc", self.name))
    }
}

struct Untyped {
    api: Api<DynamicObject>,
    resource: ApiResource,
}

impl Untyped {
    fn typed(&self, mut object: Value) -> Value {
        object["apiVersion"] = self.resource.api_version.as_str().into();
        object["kind"] = self.resource.kind.as_str().into();
        object
    }

    async fn create(&self, object: Value) -> Result<Value, Status> {
        answer(self.api.create(&PostParams::default(), &from_json(self.typed(object))).await)
    }

    async fn get(&self, name: &str) -> Result<Value, Status> {
        answer(self.api.get(name).await)
    }

    async fn edit(&self, name: &str, patch: Value) -> Result<Value, Status> {
        answer(self.api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await)
    }

    async fn apply(&self, manager: &str, name: &str, spec: Value) -> Result<Value, Status> {
        let object = self.typed(json!({"metadata": {"name": name}, "spec": spec}));
        answer(self.api.patch(name, &PatchParams::apply(manager), &Patch::Apply(object)).await)
    }
}

#[allow(clippy::result_large_err)]
fn answer(result: Result<impl serde::Serialize, kube::Error>) -> Result<Value, Status> {
    match result {
        Ok(object) => Ok(json!(object)),
        Err(kube::Error::Api(status)) => Err(*status),
        Err(other) => panic!("{other}"),
    }
}

fn fields(status: &Status) -> Vec<&str> {
    assert_eq!((status.code, &*status.reason), (422, "Invalid"), "{status:?}");
    status.details.iter().flat_map(|details| &details.causes).map(|cause| &*cause.field).collect()
}

/// `crd` with schemas that take anything, as if they were newer than the Rust types.
fn lax(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    for version in &mut crd.spec.versions {
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        version.schema = from_json(json!({"openAPIV3Schema": schema}));
    }
    crd
}

fn socket() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn brisk() -> Timings {
    Timings { overlap: Duration::from_millis(200), linger: Duration::ZERO, ..Timings::default() }
}

/// A server that is reached by URL, and its address.
fn by_url(webhooks: Webhooks, certificates: Certificates) -> (WebhookServer, SocketAddr) {
    let (listener, address) = socket();
    let endpoint = Endpoint::url(&format!("https://{address}")).unwrap();
    (WebhookServer::new(webhooks, endpoint, certificates).listener(listener).timings(brisk()), address)
}

/// An operator that runs in the background.
struct Replica {
    probes: SocketAddr,
    shutdown: CancellationToken,
    task: JoinHandle<Result<(), Error>>,
}

impl Replica {
    fn spawn(operator: Operator) -> Self {
        let operator = operator.listen("127.0.0.1:0").unwrap();
        let shutdown = CancellationToken::new();
        let probes = operator.local_addr().unwrap();
        Self { probes, task: tokio::spawn(operator.run(shutdown.clone().cancelled_owned())), shutdown }
    }

    async fn start(site: &Site, server: WebhookServer) -> Self {
        Self::spawn(Operator::new(&site.factory().await).webhooks(server)).ready().await
    }

    async fn ready(self) -> Self {
        until("readiness", async || self.task.is_finished() || self.get("/readyz").await.contains("200 OK"))
            .await;
        assert!(!self.task.is_finished(), "{:?}", self.task.await);
        self
    }

    async fn get(&self, path: &str) -> String {
        let Ok(stream) = TcpStream::connect(self.probes).await else { return String::new() };
        exchange(stream, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await
    }

    async fn stop(self) {
        self.shutdown.cancel();
        self.task.await.unwrap().unwrap();
    }
}

/// All that comes back for `request`.
pub async fn exchange(mut stream: impl AsyncReadExt + AsyncWriteExt + Unpin, request: &[u8]) -> String {
    let mut answer = Vec::new();
    if stream.write_all(request).await.is_ok() && stream.flush().await.is_ok() {
        drop(stream.read_to_end(&mut answer).await);
    }
    String::from_utf8_lossy(&answer).into_owned()
}

fn certificates_in(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).map(Result::unwrap).collect()
}

/// A new connection, if `address` shows a certificate for `host` that `bundle` trusts.
#[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum algorithms")]
pub async fn connect(address: SocketAddr, host: &str, bundle: &[u8]) -> Option<TlsStream<TcpStream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(certificates_in(bundle));
    let config =
        rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let stream = TcpStream::connect(address).await.ok()?;
    let host = ServerName::try_from(host.to_owned()).unwrap();
    TlsConnector::from(Arc::new(config.with_no_client_auth())).connect(host, stream).await.ok()
}

/// Whether `address` serves the certificate `pem`, and `bundle` trusts it.
async fn serves(address: SocketAddr, host: &str, bundle: &[u8], pem: &[u8]) -> bool {
    let stream = connect(address, host, bundle).await;
    stream.is_some_and(|stream| stream.get_ref().1.peer_certificates().unwrap()[0] == certificates_in(pem)[0])
}

/// A module with the kind `Widget` in a group of its own, and its version `old::Widget`.
macro_rules! widgets {
    ($module:ident, $group:literal) => {
        #[allow(dead_code)]
        mod $module {
            use kube::{CustomResource, CustomResourceExt, core::crd::merge_crds};
            use schemars::JsonSchema;
            use serde::{Deserialize, Serialize};

            #[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
            #[kube(group = $group, version = "v1", kind = "Widget", namespaced)]
            pub struct WidgetSpec {
                pub color: String,
                pub size: Option<i32>,
                pub note: Option<String>,
                #[serde(default)]
                pub parts: Vec<Part>,
            }

            #[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
            pub struct Part {
                pub name: String,
                pub count: Option<i32>,
            }

            pub mod old {
                use super::*;

                #[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
                #[kube(group = $group, version = "v1alpha1", kind = "Widget", namespaced)]
                pub struct WidgetSpec {
                    pub colour: String,
                    pub size: Option<i32>,
                    /// The parts' names.
                    #[serde(default)]
                    pub parts: Vec<String>,
                }
            }

            impl From<old::Widget> for Widget {
                fn from(old::Widget { spec, .. }: old::Widget) -> Self {
                    let parts = spec.parts.into_iter().map(|name| Part { name, count: None }).collect();
                    Self::new("", WidgetSpec { color: spec.colour, size: spec.size, note: None, parts })
                }
            }

            impl From<Widget> for old::Widget {
                fn from(Widget { spec, .. }: Widget) -> Self {
                    let parts = spec.parts.into_iter().map(|part| part.name).collect();
                    Self::new("", old::WidgetSpec { colour: spec.color, size: spec.size, parts })
                }
            }

            pub fn both_versions()
            -> k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition
            {
                merge_crds(vec![Widget::crd(), old::Widget::crd()], "v1").unwrap()
            }
        }
    };
}
use widgets;
