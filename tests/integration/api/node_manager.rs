//! The `node_manager` example: two agents, each a process.

use std::{fs, path::PathBuf};

use remuda_core_v1::Node;
use remuda_node_harvesterhci_v1beta1::{
    CloudInit, KsmdPhase, Ksmtuned, NodeConfig, NodeConfigStatus, Rollout, prelude::*,
};
use remuda_testenv::User;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{factory_on, quiet_env};
use crate::{
    controllers::{from_json, merge, until},
    program::Program,
};

struct Host {
    name: String,
    namespace: String,
    root: TempDir,
}

impl Host {
    /// A Node with the label `test=<namespace>`.
    async fn new(namespace: &str, name: String) -> Self {
        let node = from_json(json!({"metadata": {"name": name, "labels": {"test": namespace}}}));
        factory_on(quiet_env().await).controller::<Node>().create(&node).await.unwrap();
        Self { name, namespace: namespace.into(), root: tempfile::tempdir().unwrap() }
    }

    async fn start_as(&self, user: &User, repair_seconds: &str) -> Program {
        let root = self.root.path().to_str().unwrap();
        let args = [
            "--node",
            &self.name,
            "--root",
            root,
            "--namespace",
            &self.namespace,
            "--repair-seconds",
            repair_seconds,
        ];
        let program = Program::start(user.kubeconfig(), &[&["node_manager"], &args[..]].concat());
        program.stdout.has("ready").await;
        program
    }

    async fn start(&self, repair_seconds: &str) -> Program {
        self.start_as(&quiet_env().await.admin("agent").await.unwrap(), repair_seconds).await
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    async fn expect(&self, path: &str, text: Option<&str>) {
        let what = format!("{path} to hold {text:?}");
        until(&what, async || fs::read_to_string(self.path(path)).ok().as_deref() == text).await;
    }

    fn reports(&self, cloud_init: &CloudInit, condition: &Cond) -> Option<bool> {
        Some(condition.is_true(cloud_init.status.as_ref()?.rollouts.as_ref()?.get(&self.name)?))
    }
}

fn cloud_init(namespace: &str, name: &str, filename: &str) -> CloudInit {
    let spec = json!({"matchSelector": {"test": namespace}, "filename": filename, "contents": name});
    from_json(json!({"metadata": {"name": name}, "spec": spec}))
}

async fn patch<K: remuda_generic::Kind>(name: &str, json: Value) {
    let client = factory_on(quiet_env().await).dynamic_controller(&remuda_generic::ResourceType::of::<K>());
    client.patch("", name, &merge(json), &PatchParams::default()).await.unwrap();
}

async fn stop(mut agent: Program) {
    agent.signal("TERM").await;
    assert_eq!(agent.exit().await.code(), Some(0), "{:?}", agent.stderr);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_agents_roll_out_repair_and_each_release_only_their_own_finalizer() {
    let env = quiet_env().await;
    let (name, cloud_inits) = (env.namespace().await.unwrap(), factory_on(env).controller::<CloudInit>());
    // The names differ only far past what a finalizer can hold.
    let long = |end| format!("{name}{}.{end}", ".node".repeat(40));
    let (one, two) = (Host::new(&name, long("one")).await, Host::new(&name, long("two")).await);
    let (_first, second) = tokio::join!(one.start("1"), two.start("1"));
    let live = async || cloud_inits.get(&name).await.unwrap();

    cloud_inits.create(&cloud_init(&name, &name, "a.yaml")).await.unwrap();
    until("both reports", async || {
        let live = live().await;
        [&one, &two].iter().all(|host| host.reports(&live, &Rollout::PRESENT) == Some(true))
    })
    .await;
    assert_eq!(live().await.finalizers().len(), 2);
    fs::write(one.path("oem/a.yaml"), "tampered").unwrap();
    fs::rename(two.path("oem"), two.path("lost")).unwrap();
    tokio::join!(one.expect("oem/a.yaml", Some(&name)), two.expect("oem/a.yaml", Some(&name)));

    stop(second).await;
    patch::<CloudInit>(&name, json!({"spec": {"filename": "b.yaml"}})).await;
    tokio::join!(one.expect("oem/b.yaml", Some(&name)), one.expect("oem/a.yaml", None));
    cloud_inits.delete(&name, &DeleteParams::default()).await.unwrap();
    until("the first agent to let go", async || live().await.finalizers().len() == 1).await;
    assert!(!one.path("oem/b.yaml").exists() && two.path("oem/a.yaml").exists());

    let _second = two.start("1").await;
    until("the object to go", async || cloud_inits.get(&name).await.is_err_and(|error| error.is_not_found()))
        .await;
    assert_eq!(fs::read_dir(two.path("oem")).unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn files_follow_the_nodes_labels_and_pass_to_the_next_cloud_init_without_a_resync() {
    let env = quiet_env().await;
    let (name, cloud_inits) = (env.namespace().await.unwrap(), factory_on(env).controller::<CloudInit>());
    let (host, rival) = (Host::new(&name, name.clone()).await, format!("{name}-rival"));
    let agent = host.start("3600").await;
    let report = async |name, condition| host.reports(&cloud_inits.get(name).await.unwrap(), &condition);

    cloud_inits.create(&cloud_init(&name, &name, "a.yaml")).await.unwrap();
    host.expect("oem/a.yaml", Some(&name)).await;
    patch::<Node>(&name, json!({"metadata": {"labels": {"test": null}}})).await;
    until("the report", async || report(&name, Rollout::APPLICABLE).await == Some(false)).await;
    assert!(!host.path("oem/a.yaml").exists());
    // A run that sees the label go between two of its handlers reports first, and the next takes the finalizer off.
    until("the finalizer to go", async || cloud_inits.get(&name).await.unwrap().finalizers().is_empty())
        .await;
    patch::<Node>(&name, json!({"metadata": {"labels": {"test": name}}})).await;
    host.expect("oem/a.yaml", Some(&name)).await;

    cloud_inits.create(&cloud_init(&name, &rival, "a.yaml")).await.unwrap();
    until("the refusal", async || report(&rival, Rollout::OUT_OF_SYNC).await == Some(true)).await;
    host.expect("oem/a.yaml", Some(&name)).await;
    cloud_inits.delete(&name, &DeleteParams::default()).await.unwrap();
    host.expect("oem/a.yaml", Some(&rival)).await;

    // Somebody forces the object out while the agent is down.
    stop(agent).await;
    patch::<CloudInit>(&rival, json!({"metadata": {"finalizers": null}})).await;
    cloud_inits.delete(&rival, &DeleteParams::default()).await.unwrap();
    let _agent = host.start("3600").await;
    host.expect("oem/a.yaml", None).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn settings_are_written_reported_repaired_without_a_write_and_removed() {
    let env = quiet_env().await;
    let (name, user) = (env.namespace().await.unwrap(), factory_on(env));
    let (ksmtuneds, configs) = (user.controller::<Ksmtuned>(), user.controller::<NodeConfig>());
    let (host, identity) = (Host::new(&name, name.clone()).await, env.admin("agent").await.unwrap());
    let _agent = host.start_as(&identity, "1").await;

    ksmtuneds.create(&from_json(json!({"metadata": {"name": name}, "spec": {"run": "run"}}))).await.unwrap();
    let spec = json!({"ntpConfigs": {"ntpServers": "a b"}, "longhornConfig": {"enableV2DataEngine": true}});
    configs
        .create(&from_json(json!({"metadata": {"namespace": name, "name": name}, "spec": spec})))
        .await
        .unwrap();
    until("both statuses", async || {
        let phase = ksmtuneds.get(&name).await.unwrap().status.map(|status| status.ksmd_phase);
        phase == Some(KsmdPhase::Running)
            && NodeConfigStatus::APPLIED.is_true(&configs.get(&name, &name).await.unwrap().status)
    })
    .await;

    let files = [
        ("settings/ksmtuned.conf", "run=run\nmode=standard\nthres_coef=20\nmerge_across_nodes=0\n"),
        ("settings/timesyncd.conf", "[Time]\nNTP=a b\n"),
        ("settings/longhorn.conf", "enable_v2_data_engine=true\nhugepages_to_allocate=0\n"),
    ];
    fs::rename(host.path("settings"), host.path("lost")).unwrap();
    for (path, text) in files {
        host.expect(path, Some(text)).await;
    }
    let writes = async || {
        let requests = env.requests_by(&identity).await.unwrap();
        requests.into_iter().filter(|request| request.is_write() && request.resource != "cloudinits").count()
    };
    // A write can be read a moment before it is in the audit log.
    until("the audit log", async || writes().await >= 4).await;
    assert_eq!(writes().await, 4, "a finalizer and a status for each");

    ksmtuneds.delete(&name, &DeleteParams::default()).await.unwrap();
    configs.delete(&name, &name, &DeleteParams::default()).await.unwrap();
    until("both to go", async || {
        ksmtuneds.get(&name).await.is_err() && configs.get(&name, &name).await.is_err()
    })
    .await;
    assert_eq!(fs::read_dir(host.path("settings")).unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_root_is_named_and_not_made() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("missing");
    let args = ["node_manager", "--node", "a", "--root", root.to_str().unwrap()];
    let mut agent = Program::start(quiet_env().await.kubeconfig(), &args);
    assert_eq!(agent.exit().await.code(), Some(1));
    assert!(agent.stderr.all().concat().contains("missing: cannot open the root folder") && !root.exists());
}
