//! The handlers, with mocks in place of a server.

use std::{
    fs,
    os::unix::fs::symlink,
    sync::{Arc, Mutex},
};

use harvester::{
    MockCloudInitCache, MockCloudInitController, MockKsmtunedController, MockNodeConfigController,
    NodeConfigStatus, Rollout,
    generic::{Handler, Object, Registration, condition::Timestamp},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use remuda_core_v1::MockNodeCache;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

/// An agent whose root is one of two folders in a temporary one.
struct Host {
    folder: TempDir,
    agent: Agent,
}

impl Host {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        ["root/oem", "outside"].iter().for_each(|path| fs::create_dir_all(folder.path().join(path)).unwrap());
        let root = folder.path().join("root");
        Self {
            folder,
            agent: Agent { node: "n1".into(), root, namespace: "system".into(), repair_seconds: 1 },
        }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok()
    }

    fn count(&self, folder: &str) -> usize {
        fs::read_dir(self.path(folder)).unwrap().count()
    }

    /// The CloudInit handlers, on a node with the label `zone=a`, beside the CloudInits in `cached`.
    fn cloud_inits(&self, cached: Vec<CloudInit>) -> Chain<CloudInit> {
        let mut nodes = MockNodeCache::new();
        let node = ObjectMeta { labels: Some([("zone".into(), "a".into())].into()), ..ObjectMeta::default() };
        nodes.expect_get_metadata().withf(|name| name == "n1").returning(move |_| Ok(Some(node.clone())));
        self.cloud_inits_on(nodes, cached)
    }

    fn cloud_inits_on(&self, nodes: MockNodeCache, cached: Vec<CloudInit>) -> Chain<CloudInit> {
        let mut cache = MockCloudInitCache::new();
        let find =
            move |name: &str| Ok(cached.iter().find(|other| other.name_any() == name).cloned().map(Arc::new));
        cache.expect_get().returning(find);
        let (mut controller, chain) = chain!(MockCloudInitController);
        controller.expect_cache().return_once(move || Arc::new(cache));
        controller.expect_enqueue().return_const(());
        cloud_init::register(&self.agent, &(Arc::new(controller) as _), Arc::new(nodes)).unwrap();
        chain
    }
}

/// The handlers that a mock controller was given.
struct Chain<K>(Arc<Mutex<Vec<Handler<K>>>>);

/// A mock controller that collects its handlers and accepts every write.
macro_rules! chain {
    ($mock:ty) => {{
        let (mut controller, handlers) = (<$mock>::new(), Arc::new(Mutex::new(Vec::new())));
        let chain = Chain(handlers.clone());
        controller.expect_add_handler().returning(move |_, handler| {
            handlers.lock().unwrap().push(handler);
            Registration::default()
        });
        controller.expect_update().returning(|object| Ok(object.clone()));
        controller.expect_update_status().returning(|object| Ok(object.clone()));
        (controller, chain)
    }};
}
use chain;

impl<K: Object> Chain<K> {
    /// Passes the object down the chain. Gives it as last saved, with the failures.
    async fn run(&self, object: K) -> (K, String) {
        let (mut object, mut failures, handlers) =
            (Arc::new(object), String::new(), self.0.lock().unwrap().clone());
        for handler in handlers {
            match handler.call(Key::of(&*object), Some(object.clone())).await {
                Ok(saved) => object = saved.unwrap_or(object),
                Err(error) if error.is_skip() => {}
                Err(error) => failures += &error.to_string(),
            }
        }
        (K::clone(&object), failures)
    }

    async fn pass(&self, object: K) -> K {
        let (object, failures) = self.run(object).await;
        assert_eq!(failures, "");
        object
    }
}

fn object<K: Object>(name: &str, spec: Value) -> K {
    serde_json::from_value(json!({"metadata": {"name": name, "uid": name}, "spec": spec})).unwrap()
}

fn cloud_init(name: &str, filename: &str) -> CloudInit {
    object(name, json!({"matchSelector": {"zone": "a"}, "filename": filename, "contents": name}))
}

fn deleting<K: Object>(mut object: K) -> K {
    object.meta_mut().deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
    object
}

/// Applicable, present, and out of sync.
fn report(cloud_init: &CloudInit) -> [bool; 3] {
    let rollout = &cloud_init.status.as_ref().unwrap().rollouts.as_ref().unwrap()["n1"];
    [Rollout::APPLICABLE, Rollout::PRESENT, Rollout::OUT_OF_SYNC].map(|condition| condition.is_true(rollout))
}

#[tokio::test]
async fn a_file_is_written_renamed_across_a_restart_and_removed() {
    let host = Host::new();
    let mut saved = host.cloud_inits(Vec::new()).pass(cloud_init("a", "one.yaml")).await;
    assert_eq!((host.read("root/oem/one.yaml").unwrap(), report(&saved)), ("a".into(), [true, true, false]));
    assert_eq!(saved.finalizers(), ["wrangler.cattle.io/node-manager-n1"]);

    let restarted = host.cloud_inits(Vec::new());
    saved.spec.filename = "two.yaml".into();
    let mut saved = restarted.pass(saved).await;
    assert_eq!((host.read("root/oem/two.yaml").unwrap(), host.count("root/oem")), ("a".into(), 1));

    saved.finalizers_mut().push("wrangler.cattle.io/node-manager-n2".into());
    assert_eq!(restarted.pass(deleting(saved)).await.finalizers(), ["wrangler.cattle.io/node-manager-n2"]);
    assert_eq!((host.count("root/oem"), host.count("root/owners")), (0, 0));
}

#[tokio::test]
async fn a_file_name_cannot_leave_the_root_and_a_bad_one_loses_nothing() {
    let host = Host::new();
    let chain = host.cloud_inits(Vec::new());
    let mut saved = chain.pass(cloud_init("a", "good.yaml")).await;
    let absolute = host.path("outside/x").display().to_string();
    for filename in
        ["../../outside/x", &absolute, "..", ".", "", "a/b", "a\0b", ".incoming", &"x".repeat(256)]
    {
        saved.spec.filename = filename.into();
        assert!(chain.run(saved.clone()).await.1.contains("the file name must"), "{filename}");
    }
    assert_eq!((host.count("outside"), host.count("root/oem"), host.count("root")), (0, 1, 2));
}

#[tokio::test]
async fn no_symlink_is_followed() {
    let host = Host::new();
    let chain = host.cloud_inits(Vec::new());
    let saved = chain.pass(cloud_init("a", "x")).await;
    fs::write(host.path("outside/x"), "precious").unwrap();
    fs::remove_file(host.path("root/oem/x")).unwrap();
    ["x", ".incoming"]
        .iter()
        .for_each(|name| symlink("../../outside/x", host.path("root/oem").join(name)).unwrap());
    let saved = chain.pass(saved).await;
    assert!(!host.path("root/oem/x").is_symlink() && host.read("root/oem/x").unwrap() == "a");

    fs::remove_dir_all(host.path("root/oem")).unwrap();
    symlink("../outside", host.path("root/oem")).unwrap();
    assert!(chain.run(saved.clone()).await.1.contains("must be a real folder"));
    assert!(host.agent.holds(&chain.run(deleting(saved)).await.0));
    assert_eq!((host.read("outside/x").unwrap(), host.count("outside")), ("precious".into(), 1));
}

#[tokio::test]
async fn a_file_of_somebody_else_is_neither_overwritten_nor_removed() {
    let host = Host::new();
    fs::write(host.path("root/oem/by-hand"), "precious").unwrap();
    let chain = host.cloud_inits(vec![cloud_init("first", "shared")]);
    chain.pass(cloud_init("first", "shared")).await;
    for (filename, complaint, text) in
        [("shared", "CloudInit first", "first"), ("by-hand", "did not write", "precious")]
    {
        let (saved, failures) = chain.run(cloud_init("second", filename)).await;
        assert!(failures.contains(complaint), "{failures}");
        assert!(chain.pass(deleting(saved)).await.finalizers().is_empty());
        assert_eq!(host.read(&format!("root/oem/{filename}")).unwrap(), text);
    }
}

#[tokio::test]
async fn two_cloud_inits_can_swap_their_file_names() {
    let (host, swapped) = (Host::new(), [cloud_init("a", "two"), cloud_init("b", "one")]);
    let chain = host.cloud_inits(swapped.to_vec());
    for cloud_init in [cloud_init("a", "one"), cloud_init("b", "two")] {
        host.cloud_inits(Vec::new()).pass(cloud_init).await;
    }
    for cloud_init in swapped {
        chain.pass(cloud_init).await;
    }
    assert_eq!(["root/oem/one", "root/oem/two"].map(|path| host.read(path).unwrap()), ["b", "a"]);
}

#[tokio::test]
async fn a_paused_cloud_init_is_reported_and_left_alone() {
    let host = Host::new();
    let chain = host.cloud_inits(Vec::new());
    let mut saved = chain.pass(cloud_init("a", "x")).await;
    (saved.spec.paused, saved.spec.contents) = (Some(true), "new".into());
    saved.spec.match_selector.insert("zone".into(), "b".into());
    let mut saved = chain.pass(saved).await;
    assert_eq!((host.read("root/oem/x").unwrap(), report(&saved)), ("a".into(), [false, true, true]));

    saved.spec.paused = None;
    let saved = chain.pass(saved).await;
    assert_eq!((host.read("root/oem/x"), report(&saved), saved.finalizers().len()), (None, [false; 3], 0));
}

#[tokio::test]
async fn a_node_that_cannot_be_read_costs_no_file() {
    let host = Host::new();
    let saved = host.cloud_inits(Vec::new()).pass(cloud_init("a", "x")).await;
    let (mut nodes, resource) = (MockNodeCache::new(), harvester::generic::ResourceType::of::<Node>());
    let unfilled = harvester::generic::CacheError::NotFilled { resource, started: true };
    nodes.expect_get_metadata().returning(move |_| Err(unfilled.clone()));
    let (saved, failures) = host.cloud_inits_on(nodes, Vec::new()).run(saved).await;
    assert!(failures.contains("not filled") && host.agent.holds(&saved) && host.read("root/oem/x").is_some());
}

#[tokio::test]
async fn only_this_nodes_ksmtuned_is_written() {
    let (host, (controller, chain)) = (Host::new(), chain!(MockKsmtunedController));
    settings::register_ksmtuned(&host.agent, &(Arc::new(controller) as _)).unwrap();
    let spec = json!({"run": "run", "mode": "customized", "ksmtunedParameters": {"boost": 7}});
    let other: Ksmtuned = object("n2", spec.clone());
    assert_eq!((chain.pass(other.clone()).await, host.read("root/settings/ksmtuned.conf")), (other, None));

    let saved = chain.pass(object("n1", spec)).await;
    let written = host.read("root/settings/ksmtuned.conf").unwrap();
    assert!(
        written.starts_with("run=run\nmode=customized\nthres_coef=20\n") && written.contains("\nboost=7\n")
    );
    assert_eq!(saved.status.as_ref().unwrap().ksmd_phase, harvester::KsmdPhase::Running);
    chain.pass(deleting(saved)).await;
    assert_eq!(host.count("root/settings"), 0);
}

#[tokio::test]
async fn ntp_servers_stay_one_setting() {
    let (host, (controller, chain)) = (Host::new(), chain!(MockNodeConfigController));
    settings::register_node_config(&host.agent, &(Arc::new(controller) as _)).unwrap();
    let config = |servers| object("n1", json!({"ntpConfigs": {"ntpServers": servers}}));
    assert!(NodeConfigStatus::APPLIED.is_true(&chain.pass(config(" a.example\r\nfd00::1")).await.status));
    assert!(chain.run(config("a\nFallbackNTP=b")).await.1.contains("FallbackNTP=b"));
    assert_eq!(host.read("root/settings/timesyncd.conf").unwrap(), "[Time]\nNTP=a.example fd00::1\n");
    chain.pass(config("")).await;
    assert_eq!(host.count("root/settings"), 0);
}

#[test]
fn long_node_names_get_finalizers_of_their_own() {
    let agent = Host::new().agent;
    let name = |end| Agent { node: format!("{}{end}", "n.".repeat(126)), ..agent.clone() }.handler_name();
    assert!(name("a") != name("b") && name("a").len() == 63);
}
