//! Two replicas behind a Service, under a stream of writes.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use remuda_generic::prelude::*;
use remuda_operator::Operator;
use remuda_webhook::{Certificates, Change, Endpoint, Timings, WebhookServer};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::{Replica, Site, Untyped, certificates_in, serves, socket, widgets};
use crate::controllers::{Journal, merge, until};

widgets!(streamed, "streamed.example.com");

/// Gives each new connection to the next endpoint. As in a cluster, a connection outlives its endpoint's removal.
pub struct KubeProxy {
    pub address: SocketAddr,
    endpoints: Arc<Mutex<Vec<SocketAddr>>>,
    _task: AbortOnDropHandle<()>,
}

impl KubeProxy {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let endpoints = Arc::new(Mutex::new(Vec::<SocketAddr>::new()));
        let known = endpoints.clone();
        let task = tokio::spawn(async move {
            for turn in 0.. {
                let (mut caller, _) = listener.accept().await.unwrap();
                let endpoints = known.lock().clone();
                let Some(&endpoint) = endpoints.get(turn % endpoints.len().max(1)) else { continue };
                tokio::spawn(async move {
                    let mut replica = TcpStream::connect(endpoint).await?;
                    tokio::io::copy_bidirectional(&mut caller, &mut replica).await
                });
            }
        });
        Self { address, endpoints, _task: AbortOnDropHandle::new(task) }
    }

    pub fn add(&self, endpoint: SocketAddr) {
        self.endpoints.lock().push(endpoint);
    }

    pub fn remove(&self, endpoint: SocketAddr) {
        self.endpoints.lock().retain(|other| *other != endpoint);
    }
}

struct Deployment {
    site: Site,
    proxy: KubeProxy,
    endpoint: Endpoint,
    host: String,
}

impl Deployment {
    /// Starts a replica, and routes to it once it is ready.
    async fn add(&self) -> (Replica, SocketAddr) {
        self.add_with(self.site.certificates(), Duration::from_secs(6)).await
    }

    async fn add_with(&self, certificates: Certificates, overlap: Duration) -> (Replica, SocketAddr) {
        use streamed::{Widget, both_versions, old};
        let webhooks = self.site.guard().convert::<old::Widget, Widget>().defaults(
            async |change: &mut Change<Widget>| {
                change.object.spec.size.get_or_insert(1);
                Ok(())
            },
        );
        let (listener, address) = socket();
        let timings = Timings { overlap, ..Timings::default() };
        let server = WebhookServer::new(webhooks, self.endpoint.clone(), certificates);
        let operator = Operator::new(&self.site.factory().await).crds([both_versions()]);
        let replica =
            Replica::spawn(operator.webhooks(server.listener(listener).timings(timings))).ready().await;
        self.proxy.add(address);
        (replica, address)
    }

    /// Waits until the Secret has another certificate than `earlier`, by its only CA, and all replicas serve it.
    async fn moves_on(&self, earlier: &[u8]) -> Vec<u8> {
        until("every replica to serve a new certificate", async || {
            let leaf = self.site.secret_entry("tls.crt").await;
            let cas = self.site.secret_entry("ca.crt").await;
            let endpoints = self.proxy.endpoints.lock().clone();
            let checks = endpoints.into_iter().map(|address| serves(address, &self.host, &cas, &leaf));
            let are_served = futures::future::join_all(checks).await.into_iter().all(|served| served);
            are_served && leaf != earlier && certificates_in(&cas).len() == 1
        })
        .await;
        self.site.secret_entry("tls.crt").await
    }

    async fn drop_entry(&self, name: &str) {
        let patch = merge(json!({"data": {name: null}}));
        self.site.api::<Secret>().patch("certificates", &PatchParams::default(), &patch).await.unwrap();
    }

    async fn delete_secret(&self) {
        self.site.api::<Secret>().delete("certificates", &DeleteParams::default()).await.unwrap();
    }
}

/// Each write goes through the old version, and so through conversion and defaulting.
async fn write_on(widgets: Untyped, name: &str, written: Arc<AtomicUsize>, failures: Journal<String>) {
    for round in 0.. {
        match widgets.edit(name, json!({"spec": {"colour": round.to_string(), "size": null}})).await {
            Ok(widget) if widget["spec"]["size"] == 1 => {}
            other => failures.push(format!("{other:?}")),
        }
        written.fetch_add(1, Ordering::Relaxed);
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_request_fails_through_a_renewal_a_rotation_the_secrets_deletion_and_a_rolling_restart() {
    let site = Site::new().await;
    let proxy = KubeProxy::start().await;
    let (endpoint, host) = site.service("webhooks", proxy.address).await;
    let deployment = Deployment { site, proxy, endpoint, host };
    let site = &deployment.site;
    let (first, second) = tokio::join!(deployment.add(), deployment.add());

    let written = Arc::new(AtomicUsize::new(0));
    let failures = Journal::new();
    let mut writers = Vec::new();
    for name in ["a", "b"] {
        let widgets = site.untyped::<streamed::old::Widget>();
        widgets.create(json!({"metadata": {"name": name}, "spec": {"colour": "red"}})).await.unwrap();
        let edit = json!({"spec": {"colour": "blue"}, "metadata": {"labels": {"a": "b"}}});
        until("the defaulter to be called", async || {
            widgets.edit(name, json!({"spec": {"colour": "red"}})).await.unwrap();
            widgets.edit(name, edit.clone()).await.unwrap()["spec"]["size"] == 1
        })
        .await;
        writers.push(AbortOnDropHandle::new(tokio::spawn(write_on(
            widgets,
            name,
            written.clone(),
            failures.clone(),
        ))));
    }
    let more_writes = async || {
        let enough = written.load(Ordering::Relaxed) + 4;
        until("more writes", async || written.load(Ordering::Relaxed) >= enough).await;
    };

    let mut leaf = deployment.moves_on(b"").await;
    let first_ca = site.secret_entry("ca.crt").await;
    deployment.drop_entry("tls.crt").await;
    leaf = deployment.moves_on(&leaf).await;
    assert_eq!(site.secret_entry("ca.crt").await, first_ca);
    more_writes().await;

    deployment.drop_entry("ca.key").await;
    leaf = deployment.moves_on(&leaf).await;
    assert_ne!(site.secret_entry("ca.crt").await, first_ca);
    more_writes().await;

    // A replica starts at the moment when the Secret goes. It may bring a CA, which a slow server needs time to learn.
    let overlap = Timings::default().overlap;
    let ((), third) =
        tokio::join!(deployment.delete_secret(), deployment.add_with(site.certificates(), overlap));
    deployment.moves_on(&leaf).await;
    // This one knows nothing of the others' CA, as if it had been the first to find the Secret gone.
    let other = Certificates::secret(&format!("{}/other", site.name)).unwrap();
    let fourth = deployment.add_with(other, overlap).await;
    more_writes().await;

    for (replica, address) in [first, second] {
        replica.shutdown.cancel();
        until("the replica to be unready", async || replica.get("/readyz").await.contains("shutting down"))
            .await;
        deployment.proxy.endpoints.lock().retain(|endpoint| *endpoint != address);
        replica.stop().await;
        more_writes().await;
    }
    drop(writers);
    assert_eq!(failures.all(), [""; 0]);
    third.0.task.abort();
    fourth.0.task.abort();
}
