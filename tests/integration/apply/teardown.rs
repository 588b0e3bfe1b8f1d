//! The deletion of a parent that has a teardown.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use k8s_openapi::api::core::v1::Pod;
use remuda_apply::HASH_LABEL;
use remuda_generic::{SKIP_TEARDOWN_ANNOTATION, prelude::*, remove_generating_finalizer};
use remuda_testenv::PodState;
use serde_json::{Value, json};

use super::{
    Bench, config_map, deployment, dynamic, object,
    rollout::{Cluster, Parent, Wanted, a_job, parent, version, version_of},
    set,
    stages::named_job,
    with, within,
};
use crate::{
    controllers::{Journal, Running, start, until},
    logs::Logs,
    toys::{self, READY, Widget},
};

const UNORDERED: i32 = 2;
const MID_ROLLOUT: i32 = 3;
const NO_TEARDOWN: i32 = 4;
const BROKEN: i32 = 5;
const PAUSED: i32 = 6;
const WITH_PODS: i32 = 7;
const WITH_STATEFUL_PODS: i32 = 8;
const ELSEWHERE: i32 = 9;

fn maps() -> [Value; 3] {
    ["first", "second", "third"].map(config_map)
}

/// Three ConfigMaps in three stages, and a Job that asks to be cleaned up the moment that it ends. The version picks a variant.
fn app(parent: &Parent) -> Wanted {
    let [first, second, third] = maps().map(|map| dynamic(&map));
    let begun = ObjectSet::new().with(&first).then();
    let children = match version_of(parent) {
        UNORDERED => set(&maps()),
        MID_ROLLOUT => begun.with(&dynamic(&named_job("migrate", "app"))).then().with(&third),
        WITH_PODS => begun.with(&dynamic(&deployment(json!({})))),
        WITH_STATEFUL_PODS => {
            begun.with(&dynamic(&with(&deployment(json!({})), json!({"kind": "StatefulSet"}))))
        }
        NO_TEARDOWN => return Ok(set(&maps()).into()),
        BROKEN => return Err("its Secret is missing".into()),
        PAUSED => return Ok(Children::Unchanged.into()),
        _ => begun.with(&second).then().with(&third),
    };
    let uninstall = with(&named_job("uninstall", "app"), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    let uninstall = if version_of(parent) == ELSEWHERE { within("long-gone", &uninstall) } else { uninstall };
    Ok(Generated::new(children).with_teardown(set([&uninstall])))
}

async fn installed() -> (Cluster, Running) {
    let cluster = Cluster::new().await;
    let running = cluster.run(app).await;
    cluster.bench.create(&parent()).await;
    cluster.says("Ready", "").await;
    (cluster, running)
}

impl Cluster {
    async fn maps_left(&self) -> usize {
        let mut left = 0;
        for map in maps() {
            left += usize::from(self.bench.exists(&map).await);
        }
        left
    }

    async fn hold(&self, object: &Value, held: bool) {
        let finalizers = held.then_some(["example.com/hold"]);
        self.bench.edit(object, json!({"metadata": {"finalizers": finalizers}})).await;
    }

    async fn uninstall(&self, state: PodState) {
        self.says("TearingDown", "Job uninstall: 0 of 1 completed").await;
        self.end("uninstall", state).await;
    }

    async fn assert_all_goes(&self) {
        self.bench.gone(&parent()).await;
        assert_eq!(self.maps_left().await, 0);
        assert!(!self.bench.exists(&a_job("uninstall")).await);
    }

    /// Also waits for the parent to go. The namespace controller first waits, and then empties one kind after another.
    async fn delete_namespace(&self) {
        self.bench.delete(&object("v1", "Namespace", &self.bench.namespace, json!({}))).await;
        let is_gone = async || (!self.bench.exists(&parent()).await).then_some(());
        remuda_testenv::eventually_within(std::time::Duration::from_secs(180), "the parent to go", is_gone)
            .await
            .unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_teardown_runs_once_and_the_stages_go_in_reverse_through_restarts_and_a_changed_spec() {
    let (cluster, running) = installed().await;
    let bench = &cluster.bench;
    let [first, second, third] = maps();
    cluster.hold(&third, true).await;
    cluster.hold(&second, true).await;
    running.stop().await.unwrap();
    bench.edit(&parent(), version(UNORDERED)).await;
    bench.delete(&parent()).await;

    let running = cluster.run(app).await;
    cluster.says("TearingDown", "Job uninstall").await;
    running.stop().await.unwrap();
    cluster.end("uninstall", PodState::Succeeded).await;
    let is_complete = async || !bench.get(&a_job("uninstall")).await["status"]["completionTime"].is_null();
    until("the Job to complete", is_complete).await;
    assert!(bench.get(&third).await["metadata"]["deletionTimestamp"].is_null());

    for (going, next) in [(&third, &second), (&second, &first)] {
        let running = cluster.run(app).await;
        let name = going["metadata"]["name"].as_str().unwrap();
        let message = format!("ConfigMap {name}: it is being deleted, and the finalizer example.com/hold");
        cluster.says("Deleting", &message).await;
        assert!(bench.get(next).await["metadata"]["deletionTimestamp"].is_null());
        running.stop().await.unwrap();
        cluster.hold(going, false).await;
    }
    let _running = cluster.run(app).await;
    cluster.assert_all_goes().await;
    assert_eq!(cluster.jobs_created(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deletion_in_mid_rollout_writes_no_further_stage() {
    let cluster = Cluster::new().await;
    let _running = cluster.run(app).await;
    cluster.bench.create(&version(MID_ROLLOUT)).await;
    cluster.says("Waiting", "Job migrate").await;
    cluster.bench.delete(&parent()).await;
    cluster.says("TearingDown", "Job uninstall").await;
    cluster.end("migrate", PodState::Succeeded).await;
    cluster.uninstall(PodState::Succeeded).await;
    cluster.assert_all_goes().await;
    assert!(!cluster.bench.exists(&a_job("migrate")).await);
    let creates = remuda_testenv::Match::method(http::Method::POST).path_contains("/configmaps");
    assert_eq!(cluster.bench.proxy.count(creates), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_earlier_stage_outlives_the_pods_of_a_later_one() {
    let stateless = Box::pin(outlives_the_pods(WITH_PODS, "Deployment"));
    let stateful = Box::pin(outlives_the_pods(WITH_STATEFUL_PODS, "StatefulSet"));
    tokio::join!(stateless, stateful);
}

async fn outlives_the_pods(variant: i32, kind: &str) {
    let cluster = Cluster::new().await;
    let bench = &cluster.bench;
    let _running = cluster.run(app).await;
    bench.create(&version(variant)).await;
    let names = bench.env.pods(&bench.namespace).make(PodState::Ready).await.unwrap();
    let pod = object("v1", "Pod", &names[0], json!({}));
    cluster.hold(&pod, true).await;
    cluster.says("Ready", "").await;
    bench.delete(&parent()).await;
    cluster.uninstall(PodState::Succeeded).await;

    cluster.says("Deleting", &format!("{kind} web: it is being deleted, after its dependents")).await;
    assert_eq!(cluster.maps_left().await, 1);
    cluster.hold(&pod, false).await;
    cluster.assert_all_goes().await;
    let pods = kube::Api::<Pod>::namespaced(bench.env.client().unwrap(), &bench.namespace);
    assert!(pods.get_opt(&names[0]).await.unwrap().is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dynamic_cache_stays_for_as_long_as_a_child_is_awaited_to_go() {
    let mut cluster = Cluster::new().await;
    cluster.options.dynamic_lookup = true;
    cluster.options.dynamic_caches = true;
    let _running = cluster.run(app).await;
    cluster.bench.create(&parent()).await;
    cluster.says("Ready", "").await;
    cluster.bench.delete(&parent()).await;
    cluster.says("TearingDown", "Job uninstall: 0 of 1 completed").await;
    cluster.hold(&a_job("uninstall"), true).await;
    cluster.end("uninstall", PodState::Succeeded).await;
    cluster.says("Deleting", "Job uninstall: it is being deleted").await;
    // A cache that no parent holds would be dropped by then.
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    cluster.hold(&a_job("uninstall"), false).await;
    cluster.assert_all_goes().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn remove_handlers_finish_before_the_teardown_begins() {
    let cluster = Cluster::new().await;
    let factory = cluster.operator(app).await;
    let may_finish = Arc::new(AtomicBool::new(false));
    let attempts = Journal::new();
    let parents = factory.controller::<Parent>();
    let allowed = may_finish.clone();
    let noted = attempts.clone();
    let cleanup = async move |_, _| {
        noted.push(());
        if allowed.load(Ordering::SeqCst) { Ok(None) } else { Err("not yet".into()) }
    };
    parents.on_remove("dns", cleanup).unwrap();
    let _running = start(&factory).await;
    cluster.bench.create(&parent()).await;
    cluster.says("Ready", "").await;
    let finalizers = async || cluster.bench.get(&parent()).await["metadata"]["finalizers"].to_string();
    until("the remove handler's finalizer", async || finalizers().await.contains("dns")).await;

    cluster.bench.delete(&parent()).await;
    attempts.until(|attempts| attempts.len() >= 3).await;
    assert_eq!(cluster.jobs_created(), 0);
    may_finish.store(true, Ordering::SeqCst);
    cluster.uninstall(PodState::Succeeded).await;
    cluster.assert_all_goes().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_teardown_is_reported_and_can_be_retried_or_skipped() {
    let logs = Logs::capture();
    let (cluster, _running) = installed().await;
    cluster.bench.delete(&parent()).await;
    cluster.uninstall(PodState::Failed).await;
    let status = cluster.says("TeardownFailed", "Job uninstall: BackoffLimitExceeded").await;
    assert!(format!("{status:?}").contains(SKIP_TEARDOWN_ANNOTATION));
    logs.has(&["WARN", "BackoffLimitExceeded", SKIP_TEARDOWN_ANNOTATION]).await;
    assert_eq!(cluster.maps_left().await, 3);

    cluster.bench.delete(&a_job("uninstall")).await;
    cluster.says("TearingDown", "Job uninstall: 0 of 1 completed").await;
    let names = cluster.bench.env.pods(&cluster.bench.namespace).make(PodState::Ready).await.unwrap();
    let pod = object("v1", "Pod", &names[0], json!({}));
    cluster.hold(&pod, true).await;
    let is_active = async || cluster.bench.get(&a_job("uninstall")).await["status"]["active"] == 1;
    until("the Job to count its Pod", is_active).await;
    let skip = json!({"metadata": {"annotations": {SKIP_TEARDOWN_ANNOTATION: "true"}}});
    cluster.bench.edit(&parent(), skip).await;
    cluster.says("Deleting", "Job uninstall: it is being deleted, after its dependents").await;
    cluster.hold(&pod, false).await;
    cluster.assert_all_goes().await;
    assert_eq!(cluster.jobs_created(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_foreground_delete_leaves_the_children_to_the_collector_and_still_runs_the_teardown() {
    let (cluster, _running) = installed().await;
    let bench = &cluster.bench;
    // This dependent keeps the parent in the foreground for as long as the test needs.
    let reference = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "name": "p", "uid": bench.uid(&parent()).await,
        "blockOwnerDeletion": true,
    });
    let blocker = with(&config_map("blocker"), json!({"metadata": {"ownerReferences": [reference]}}));
    bench.create(&blocker).await;
    cluster.hold(&blocker, true).await;
    bench.await_the_collector().await;
    bench.delete_with(&parent(), DeleteParams::foreground()).await;
    until("the collector", async || cluster.maps_left().await == 0).await;
    cluster.uninstall(PodState::Succeeded).await;
    bench.gone(&a_job("uninstall")).await;
    cluster.hold(&blocker, false).await;
    cluster.assert_all_goes().await;
    assert_eq!(cluster.jobs_created(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_orphaning_delete_runs_no_teardown_even_while_the_operator_is_down() {
    for is_down in [false, true] {
        let (cluster, running) = installed().await;
        let bench = &cluster.bench;
        let mut running = Some(running);
        if let Some(running) = running.take_if(|_| is_down) {
            running.stop().await.unwrap();
        }
        bench.await_the_collector().await;
        bench.delete_with(&parent(), DeleteParams::orphan()).await;
        if is_down {
            let finalizers = async || bench.get(&parent()).await["metadata"]["finalizers"].to_string();
            until("the collector", async || !finalizers().await.contains("orphan")).await;
            running = Some(cluster.run(app).await);
        }
        bench.gone(&parent()).await;
        running.unwrap().stop().await.unwrap();
        assert_eq!((cluster.maps_left().await, cluster.jobs_created()), (3, 0));
        assert!(bench.get(&maps()[0]).await["metadata"]["labels"][HASH_LABEL].is_null());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_terminating_namespace_ends_the_deletion_whatever_the_teardown_is_doing() {
    let not_begun = async {
        let (cluster, _running) = installed().await;
        cluster.delete_namespace().await;
        cluster.assert_all_goes().await;
    };
    let under_way = async {
        let (cluster, _running) = installed().await;
        cluster.bench.delete(&parent()).await;
        cluster.says("TearingDown", "Job uninstall").await;
        cluster.delete_namespace().await;
        cluster.assert_all_goes().await;
    };
    let without_handler = async |variant, message: &str| {
        let (cluster, _running) = installed().await;
        cluster.bench.edit(&parent(), version(variant)).await;
        cluster.bench.delete(&parent()).await;
        cluster.says("TeardownFailed", &format!("the teardown failed: {message}")).await;
        cluster.delete_namespace().await;
        cluster.assert_all_goes().await;
    };
    let broken = without_handler(BROKEN, "its Secret is missing");
    let paused = without_handler(PAUSED, "the handler returned Children::Unchanged");
    tokio::join!(Box::pin(not_begun), Box::pin(under_way), Box::pin(broken), Box::pin(paused));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_teardown_whose_namespace_is_gone_is_skipped_with_a_warning() {
    let logs = Logs::capture();
    let mut cluster = Cluster::new().await;
    cluster.options.allow_cross_namespace = true;
    let _running = cluster.run(app).await;
    cluster.bench.create(&version(ELSEWHERE)).await;
    cluster.says("Ready", "").await;
    cluster.bench.delete(&parent()).await;
    cluster.assert_all_goes().await;
    logs.has(&["WARN", "the teardown is skipped", "does not exist"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_is_held_only_while_it_wants_a_teardown() {
    let cluster = Cluster::new().await;
    let bench = &cluster.bench;
    let factory = cluster.operator(app).await;
    let running = start(&factory).await;
    bench.create(&parent()).await;
    let finalizers = async || bench.get(&parent()).await["metadata"]["finalizers"].take();
    let held = json!(["objectset.rio.cattle.io/teardown-app", "objectset.rio.cattle.io/ordered-app"]);
    for (variant, expected) in [(1, &held), (NO_TEARDOWN, &Value::Null), (1, &held)] {
        bench.edit(&parent(), version(variant)).await;
        cluster.says("Ready", "").await;
        assert_eq!(finalizers().await, *expected);
    }
    running.stop().await.unwrap();
    assert_eq!(remove_generating_finalizer::<Parent>(&factory, "app").await.unwrap(), 1);
    assert_eq!(finalizers().await, Value::Null);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_that_no_longer_fits_its_type_stays_until_its_teardown_is_skipped() {
    let logs = Logs::capture();
    toys::namespace().await;
    let bench = Bench::new().await;
    let factory = toys::factory_on(bench.proxy.config(), &bench.namespace).await;
    toys::register_widget_generating_handler(
        &factory.controller::<Widget>(),
        factory.apply().with_cache_types(&factory.controller::<k8s_openapi::api::core::v1::ConfigMap>()),
        READY,
        "app",
        async |_, status| Ok((Generated::new(set(&maps())).with_teardown(set([&config_map("bye")])), status)),
        GeneratingHandlerOptions::default(),
    );
    let _running = start(&factory).await;
    let widget = object("toys.remuda.test/v1", "Widget", "w", json!({"spec": {"size": 1}}));
    bench.create(&widget).await;
    until("the children", async || bench.exists(&maps()[2]).await).await;
    bench.edit(&widget, json!({"spec": {"size": "huge"}})).await;
    bench.delete(&widget).await;
    logs.has(&["ERROR", "spec.size", SKIP_TEARDOWN_ANNOTATION]).await;
    assert!(bench.exists(&maps()[2]).await);

    bench.edit(&widget, json!({"metadata": {"annotations": {SKIP_TEARDOWN_ANNOTATION: "true"}}})).await;
    bench.gone(&widget).await;
    assert!(!bench.exists(&maps()[2]).await);
}
