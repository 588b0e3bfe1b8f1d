//! Spec changes from the schema: an operator with one planted bug at a time.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering},
};

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::CustomResource;
use parking_lot::Mutex;
use remuda_generic::register_children_handler;
use remuda_testenv::explore::SpecChanges;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::*;

async fn env() -> &'static TestEnv {
    static ENV: OnceCell<TestEnv> = OnceCell::const_new();
    started(&ENV).await
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "toys.remuda.test", version = "v1", kind = "Broker", namespaced)]
struct BrokerSpec {
    #[schemars(range(min = 1, max = 8))]
    partitions: u8,
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf"}]))]
    region: String,
    image: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    mode: Option<Mode>,
    #[serde(default)]
    topics: Vec<String>,
    metrics: Option<bool>,
    /// No operator reads this.
    comment: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
enum Mode {
    Fast,
    Safe,
    Legacy,
}

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    None,
    PanicsAtTheMaximum,
    KeepsRemovedTopics,
    FailsSilently,
    NeverRecovers,
    OrphansTheMetrics,
    ChangesAnImmutableChild,
}

fn config_map(name: &str, data: serde_json::Value) -> ConfigMap {
    from_json(json!({"metadata": {"name": name}, "data": data}))
}

fn register(factory: &SharedControllerFactory, bug: Bug) {
    let (config_maps, recorder) = (factory.controller::<ConfigMap>(), factory.recorder("broker"));
    let (apply, has_failed) =
        (factory.apply().with_cache_types(&config_maps), Arc::new(AtomicBool::new(false)));
    let (unowned, known_topics) = (config_maps.clone(), Arc::new(Mutex::new(BTreeSet::new())));
    let children = async move |broker: Arc<Broker>| {
        let (spec, namespace) = (&broker.spec, broker.namespace().unwrap());
        let is_legacy = spec.mode == Some(Mode::Legacy);
        if is_legacy || has_failed.load(Ordering::SeqCst) {
            has_failed.store(bug == Bug::NeverRecovers, Ordering::SeqCst);
            if bug != Bug::FailsSilently {
                recorder.warning(&*broker, "Unsupported", "the mode Legacy is not supported");
            }
            return Err(HandlerError::terminal("the mode Legacy is not supported"));
        }
        if bug == Bug::ChangesAnImmutableChild {
            let live = config_maps.cache().get(&namespace, "settings")?;
            if live.is_some_and(|live| {
                live.data.iter().any(|data| {
                    data.get("image").is_some_and(|it| it == "broker:1") && spec.image != "broker:1"
                })
            }) {
                recorder.warning(&*broker, "Immutable", "the field is immutable");
                return Err("the field is immutable".into());
            }
        }
        let slots = vec!["slot"; if bug == Bug::PanicsAtTheMaximum { 8 } else { 9 }];
        let mut topics = spec.topics.join(",");
        if bug == Bug::KeepsRemovedTopics {
            let mut known = known_topics.lock();
            known.extend(spec.topics.iter().cloned());
            topics = Vec::from_iter(known.iter().cloned()).join(",");
        }
        let partitions = format!("{} {}", spec.partitions, slots[usize::from(spec.partitions)]);
        let data = json!({"partitions": partitions, "topics": topics, "mode": format!("{:?}", spec.mode), "image": spec.image});
        let metrics = (spec.metrics == Some(true) && bug != Bug::OrphansTheMetrics)
            .then(|| config_map("metrics", json!({"on": "yes"})));
        Ok(metrics
            .iter()
            .fold(ObjectSet::new().with(&config_map("settings", data)), |set, child| set.with(child)))
    };
    let brokers = factory.controller::<Broker>();
    register_children_handler(&brokers, apply, "broker", children, Default::default());
    if bug == Bug::OrphansTheMetrics {
        let apply = factory.apply().with_cache_types(&unowned).with_set_id("metrics");
        brokers.on_change("metrics", async move |key, broker| {
            let (Some(broker), Some(namespace)) = (broker, key.namespace()) else { return Ok(None) };
            unowned.cache().get(namespace, "metrics")?;
            let metrics = ObjectSet::new().with(&config_map("metrics", json!({"on": "yes"})));
            let wanted = if broker.spec.metrics == Some(true) { metrics } else { ObjectSet::new() };
            apply.with_set_id(namespace).with_default_namespace(namespace).apply(&wanted).await?;
            Ok(None)
        });
    }
}

async fn create_broker(cluster: &Cluster) -> Outcome {
    let spec =
        BrokerSpec { partitions: 2, region: "north".into(), image: "broker:1".into(), ..Default::default() };
    cluster.create(&Broker::new("main", spec)).await
}

async fn explore(bug: Bug) -> Exploration<'static> {
    env().await.install_crds([Broker::crd()]).await.unwrap();
    env().await.explore(move |factory| register(factory, bug), create_broker)
}

/// Changes only these fields.
async fn changes_of(bug: Bug, fields: &[&str]) -> SpecChanges<'static> {
    let all = ["partitions", "region", "image", "mode", "topics", "metrics", "comment"];
    let others = all.into_iter().filter(|field| !fields.contains(field));
    let changes = explore(bug).await.change_spec::<Broker>("main").changes(10);
    others.fold(changes, |changes, field| changes.leave(&format!("spec.{field}")))
}

async fn finding_of(changes: SpecChanges<'_>) -> Finding {
    match changes.await {
        Err(ExploreError::Found(mut report)) => report.findings.remove(0),
        other => panic!("nothing was found: {other:?}"),
    }
}

#[track_caller]
fn assert_says(finding: &Finding, changes: &str, texts: &[&str]) {
    let printed = finding.to_string();
    assert!(printed.starts_with(&format!("FAILED: {changes}")), "{printed}");
    assert!(texts.iter().all(|text| printed.contains(text)), "{printed}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_correct_operator_passes_and_a_field_that_changes_nothing_is_reported() {
    let report = explore(Bug::None).await.change_spec::<Broker>("main").changes(30).await.unwrap();
    assert_eq!(
        (report.changes, &report.fields_without_effect[..]),
        (30, &["spec.comment".to_owned()][..]),
        "{report}"
    );
    assert!(report.refused_changes > 0 && report.passed.len() > 30, "{report}");
    assert!(report.to_string().contains("fields that no change has reached: spec.region"), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_at_a_bound_is_shrunk_to_one_change() {
    let finding = finding_of(changes_of(Bug::PanicsAtTheMaximum, &["partitions", "metrics"]).await).await;
    assert_says(
        &finding,
        "set spec.partitions to 8\n",
        &["the operator panics", "specs.rs", "index out of bounds"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_that_never_shrinks_is_shrunk_to_two_changes_and_replayed() {
    let finding = finding_of(changes_of(Bug::KeepsRemovedTopics, &["topics", "partitions"]).await).await;
    let difference = r#"configmaps settings: data.topics is "" after a fresh create, and ""#;
    assert_says(&finding, "", &["the update differs from a fresh create", difference]);
    let changes = finding.changes.unwrap();
    assert_eq!(serde_json::from_str::<json_patch::Patch>(&changes).unwrap().len(), 2, "{changes}");
    assert!(finding.replay.unwrap().starts_with(&format!("REMUDA_EXPLORE_CHANGES='{changes}' ")));

    let replay = async |bug| explore(bug).await.change_spec::<Broker>("main").replay(&changes);
    assert_says(&finding_of(replay(Bug::KeepsRemovedTopics).await).await, "", &[difference]);
    assert_eq!(replay(Bug::None).await.await.unwrap().changes, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_that_nothing_reports_is_found() {
    let finding = finding_of(changes_of(Bug::FailsSilently, &["mode"]).await).await;
    let texts = [
        "neither the status nor a Warning Event",
        "is not supported",
        r#".skip(Check::SilentFailure, "Broker")"#,
    ];
    assert_says(&finding, "set spec.mode to \"Legacy\"\n", &texts);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_that_stays_failed_after_a_good_spec_is_found() {
    let finding = finding_of(changes_of(Bug::NeverRecovers, &["mode"]).await).await;
    assert_says(
        &finding,
        "set spec.mode to \"Legacy\"\n",
        &["does not recover after step 3 (go back from: set spec.mode"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_update_that_fails_for_ever_is_found_if_a_fresh_create_works() {
    let change = r#"[{"op":"replace","path":"/spec/image","value":"broker:2"}]"#;
    let finding = finding_of(changes_of(Bug::ChangesAnImmutableChild, &[]).await.replay(change)).await;
    let texts =
        ["a fresh create works, but the update keeps failing", "is immutable", r#".leave("spec.image")"#];
    assert_says(&finding, r#"set spec.image to "broker:2""#, &texts);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_delete_is_checked_for_a_child_that_only_some_specs_have() {
    let finding = finding_of(changes_of(Bug::OrphansTheMetrics, &["metrics"]).await.changes(3)).await;
    assert_says(&finding, "set spec.metrics to true [", &["configmaps metrics: it is left after the delete"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_that_awaits_a_stuck_rollout_does_not_recover() {
    let env = crate::support::workloads_env().await;
    env.install_crds([Broker::crd()]).await.unwrap();
    let register = |factory: &SharedControllerFactory, awaits_rollout: bool| {
        let sets = factory.controller::<StatefulSet>();
        let cache = sets.cache();
        let children = async move |broker: Arc<Broker>| {
            let live = cache.get(&broker.namespace().unwrap(), "main")?;
            if awaits_rollout
                && live.is_some_and(|live| live.status.iter().any(|it| it.ready_replicas != Some(1)))
            {
                return Err(HandlerError::skip());
            }
            let pod = json!({"containers": [{"name": "main", "image": broker.spec.image}]});
            let template = json!({"metadata": {"labels": {"app": "main"}}, "spec": pod});
            let spec = json!({"selector": {"matchLabels": {"app": "main"}}, "template": template});
            Ok(ObjectSet::new()
                .with(&from_json::<StatefulSet>(json!({"metadata": {"name": "main"}, "spec": spec}))))
        };
        register_children_handler(
            &factory.controller::<Broker>(),
            factory.apply().with_cache_types(&sets),
            "broker",
            children,
            Default::default(),
        )
    };
    let changes = |awaits_rollout| {
        let changes = env
            .explore(move |factory| register(factory, awaits_rollout), create_broker)
            .change_spec::<Broker>("main");
        let others = ["partitions", "region", "mode", "topics", "metrics", "comment"];
        others.iter().fold(changes.changes(3), |changes, field| changes.leave(&format!("spec.{field}")))
    };
    let (fixed, finding) = tokio::join!(changes(false).into_future(), finding_of(changes(true)));
    assert_eq!(fixed.unwrap().changes, 3);
    assert_says(&finding, r#"set spec.image to "remuda-testenv.invalid/missing""#, &["go back from"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mistake_in_the_options_is_named() {
    let error = async |changes: SpecChanges<'_>| changes.await.unwrap_err().to_string();
    let changes = async |name| explore(Bug::None).await.change_spec::<Broker>(name);
    assert!(error(changes("other").await).await.contains("must leave a Broker named other"));
    assert!(error(changes("main").await.leave("spec.topic")).await.contains("no field `spec.topic`"));
    assert!(error(changes("main").await.replay("set it")).await.contains("no JSON patch"));
    assert!(error(changes("main").await.changes(usize::MAX)).await.contains("the limit is 10000"));
    assert!(
        error(explore(Bug::None).await.change_spec::<Widget>("toy")).await.contains("describes no field")
    );
    assert!(error(explore(Bug::None).await.change_spec::<ConfigMap>("toy")).await.contains("has no CRD"));
}
