//! The `operator` crate.

mod catch_up;
mod crd_changes;
mod crds;
mod election;
mod endpoints;
mod explain;
mod handover;
mod manifests;
mod metrics;
mod preview;
mod reference;
mod retire;
mod shard_chaos;
mod sharding;
mod tasks;
mod traces;

use std::{net::SocketAddr, time::Duration};

use k8s_openapi::api::{
    coordination::v1::{Lease, LeaseSpec},
    core::v1::ConfigMap,
};
use kube::Api;
use remuda_generic::prelude::*;
use remuda_operator::{Error, LeaderElection, Operator, Sharding, Timings};
use remuda_testenv::TestEnv;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinHandle,
};
use tokio_util::sync::CancellationToken;

use crate::{
    controllers::{config_map, from_json, merge},
    support::{env, eventually},
};

/// In milliseconds. Short enough to wait out, and long enough for a loaded machine.
pub const BRISK: [u64; 3] = [8000, 6000, 200];
/// Longer than any test waits, so that only a release and the watch can explain a handover.
const GLACIAL: [u64; 3] = [900_000, 600_000, 300_000];

fn timings(millis: [u64; 3]) -> Timings {
    let [lease_duration, renew_deadline, retry_period] = millis.map(Duration::from_millis);
    Timings { lease_duration, renew_deadline, retry_period }
}

/// A namespace with the Lease `lock`, as an outsider sees it.
pub struct Arena {
    namespace: String,
    leases: Api<Lease>,
    config_maps: Api<ConfigMap>,
}

impl Arena {
    pub async fn new() -> Self {
        Self::on(env().await).await
    }

    async fn on(env: &TestEnv) -> Self {
        let (namespace, client) = (env.namespace().await.unwrap(), env.client().unwrap());
        let leases = Api::namespaced(client.clone(), &namespace);
        Self { leases, config_maps: Api::namespaced(client, &namespace), namespace }
    }

    fn election(&self, millis: [u64; 3]) -> LeaderElection {
        LeaderElection::new(&self.namespace, "lock").unwrap().timings(timings(millis)).unwrap()
    }

    pub fn sharding(&self, millis: [u64; 3]) -> Sharding {
        Sharding::new(&self.namespace, "lock").unwrap().timings(timings(millis)).unwrap()
    }

    async fn set(&self, name: &str, value: &str) {
        let change = merge(json!({"data": {"value": value}}));
        self.config_maps.patch(name, &PatchParams::default(), &change).await.unwrap();
    }

    async fn add(&self, name: &str) {
        self.config_maps
            .create(&Default::default(), &config_map(&self.namespace, name, "old"))
            .await
            .unwrap();
    }

    async fn record(&self) -> LeaseSpec {
        eventually("the Lease", async || self.leases.get("lock").await.ok()?.spec).await
    }

    async fn holder(&self) -> String {
        self.record().await.holder_identity.unwrap_or_default()
    }

    /// Creates the Lease for a holder whose clock is far behind ours.
    async fn give_to_rival(&self, seconds: i32) {
        let spec = json!({
            "holderIdentity": "rival", "leaseDurationSeconds": seconds, "leaseTransitions": 7,
            "renewTime": "2001-01-01T00:00:00.000000Z",
        });
        let lease = json!({"metadata": {"name": "lock", "labels": {"team": "shop"}}, "spec": spec});
        self.leases.create(&Default::default(), &from_json(lease)).await.unwrap();
    }

    async fn edit(&self, spec: Value) {
        self.leases.patch("lock", &PatchParams::default(), &merge(json!({"spec": spec}))).await.unwrap();
    }

    /// Waits until the holder has renewed the Lease this often.
    async fn renewals(&self, count: usize) {
        let mut last = self.record().await.renew_time;
        for _ in 0..count {
            let renewed = async || Some(self.record().await.renew_time).filter(|time| *time != last);
            last = eventually("a renewal", renewed).await;
        }
    }
}

/// An operator that runs in the background.
pub struct Operating {
    shutdown: CancellationToken,
    task: JoinHandle<Result<(), Error>>,
}

impl Operating {
    pub fn spawn(operator: Operator) -> Self {
        let shutdown = CancellationToken::new();
        Self { task: tokio::spawn(operator.run(shutdown.clone().cancelled_owned())), shutdown }
    }

    pub async fn stop(self) -> Result<(), Error> {
        self.shutdown.cancel();
        self.ended().await
    }

    pub async fn ended(self) -> Result<(), Error> {
        tokio::time::timeout(Duration::from_secs(60), self.task).await.unwrap().unwrap()
    }
}

/// The status code and the body of the answer to a GET.
pub async fn fetch(address: SocketAddr, path: &str) -> (u16, String) {
    let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

/// Waits until `path` answers with `code` and a body that holds `part`, and returns the body.
pub async fn answers(address: SocketAddr, path: &str, code: u16, part: &str) -> String {
    let fitting =
        async || Some(fetch(address, path).await).filter(|got| got.0 == code && got.1.contains(part));
    eventually(&format!("{path} to answer {code} with {part:?}"), fitting).await.1
}

/// The value of a gauge of the Lease `lock`.
async fn gauge(address: SocketAddr, name: &str) -> f64 {
    let prefix = format!("{name}{{name=\"lock\"}} ");
    let metrics = fetch(address, "/metrics").await.1;
    metrics.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
}

async fn share_of(address: SocketAddr) -> f64 {
    gauge(address, "remuda_shard_share").await
}

/// Blocks this thread, and with it the test's runtime, until `work` has run on another.
fn block_on_another_thread<Fut: Future<Output = ()>>(work: impl FnOnce() -> Fut + Send) {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::scope(|scope| drop(scope.spawn(|| runtime().block_on(work()))));
}
