//! Taking over from a Go controller, and handing back.

use k8s_openapi::api::{
    apps::v1::Deployment,
    batch::v1::Job,
    core::v1::{ConfigMap, Secret, Service},
    rbac::v1::ClusterRole,
};
use kube::CustomResource;
use remuda_apply::APPLIED_ANNOTATION;
use remuda_condition::{GenericCondition, has_conditions};
use remuda_generic::{prelude::*, register_generating_handler, remove_generating_finalizer};
use remuda_testenv::Match;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc::unbounded_channel;

use super::{
    Bench, object, set,
    wrangler::{bench, fixture, items, portable, record, remove, text},
};
use crate::{controllers::Running, support::eventually};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "Widget", namespaced, schema = "disabled")]
#[kube(status = "WidgetStatus")]
struct WidgetSpec {
    size: u32,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct WidgetStatus {
    children: usize,
    conditions: Vec<GenericCondition>,
}
has_conditions!(WidgetStatus { conditions: GenericCondition });

/// Runs the port of the recorded controller until it has handled the parent twice, and returns its writes.
async fn run_port(bench: &Bench, recorded: &Value, desired: ObjectSet) -> Vec<String> {
    let before = bench.proxy.requests().len();
    let factory = bench.factory(KindOptions::new().namespace(text(&recorded["namespace"]))).await;
    let widgets = factory.controller::<Widget>();
    widgets.on_remove(text(&recorded["onRemoveName"]), async |_, _| Ok(None)).unwrap();
    let apply = factory.apply().with_kind::<ConfigMap>().with_kind::<Secret>().with_kind::<Service>();
    register_generating_handler(
        &widgets,
        |widget: &mut Widget| &mut widget.status,
        apply.with_kind::<Deployment>().with_kind::<ClusterRole>().with_kind::<Job>(),
        Cond::new("Ready"),
        text(&recorded["setId"]),
        async move |_, status| Ok((desired.clone(), WidgetStatus { children: desired.len(), ..status })),
        GeneratingHandlerOptions { allow_cluster_scoped: true, dynamic_lookup: true, ..Default::default() },
    );
    let (ran, mut runs) = unbounded_channel();
    widgets.on_change("report", async move |key, _| {
        ran.send(key).ok();
        Ok(None)
    });
    let running = Running::spawn(&factory);
    for _ in 0..2 {
        widgets.enqueue_key(eventually("a run", async || runs.recv().await).await);
    }
    running.stop().await.unwrap();
    let writes =
        bench.proxy.requests().into_iter().skip(before).filter(|request| request.matches(&Match::writes()));
    writes.map(|request| format!("{} {}", request.method, request.path)).collect()
}

fn to_children(mut writes: Vec<String>) -> Vec<String> {
    writes.retain(|write| !write.contains("/widgets/"));
    writes
}

fn without_bookkeeping(live: Value) -> Value {
    let mut live = portable(live);
    remove(&mut live, "/metadata", &["ownerReferences"]);
    remove(&mut live, "/metadata/annotations", &[APPLIED_ANNOTATION]);
    live
}

#[tokio::test(flavor = "multi_thread")]
async fn a_port_takes_over_without_disturbing_a_child_and_can_hand_back() {
    let (bench, recorded) = (bench().await, fixture("takeover"));
    let (parent, children) = (&recorded["parent"], items(&recorded["children"]));
    bench.create(&object("v1", "Namespace", text(&recorded["namespace"]), json!({}))).await;
    bench.create(&portable(parent.clone())).await;
    let ((resource, key), status) = (bench.locate(parent).await, json!({"status": parent["status"]}));
    let status = kube::api::Patch::Merge(status);
    bench.admin.patch(&resource, &key, Some("status"), &status, &Default::default()).await.unwrap();
    let mut before = Vec::new();
    for child in children {
        let mut live = portable(child["live"].clone());
        if live["kind"] == "Job" {
            remove(&mut live, "/spec/template/metadata", &["labels"]);
        }
        before.push(bench.create(&live).await);
    }

    let desired = set(children.iter().map(|child| &child["desired"]));
    // With no owner references to add, the only write takes the Secret's values out of its record.
    let as_go_did = bench.apply().with_set_id(text(&recorded["setId"])).with_owner_key(key, resource);
    let as_go_did =
        children.iter().fold(as_go_did, |apply, child| apply.with_gvk(super::gvk(&child["desired"])));
    let report = as_go_did.with_strict_caching().apply(&desired).await.unwrap();
    let written: Vec<_> = report.changes().iter().map(|change| &*change.object.resource.api().kind).collect();
    assert_eq!((written, bench.writes()), (vec!["Secret"], 1));

    let writes = to_children(run_port(&bench, &recorded, desired.clone()).await);
    let distinct: std::collections::BTreeSet<_> =
        writes.iter().filter(|write| write.starts_with("PATCH")).collect();
    assert_eq!(distinct.len(), writes.len(), "{writes:?}");
    for (child, before) in children.iter().zip(before) {
        let after = bench.get(&before).await;
        assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
        assert_eq!(after["metadata"]["ownerReferences"].is_array(), after["kind"] != "ClusterRole");
        match text(&after["kind"]) {
            "Secret" => assert_eq!(record(&after)["data"], json!({"long": "", "password": ""})),
            "ConfigMap" => assert_eq!(record(&after)["data"], child["applied"]["data"]),
            // Go deletes a Job whose record is cut in any other way.
            "Job" => {
                let env = "/spec/template/spec/containers/0/env";
                assert_eq!(record(&after).pointer(env), child["applied"].pointer(env));
            }
            _ => {}
        }
        assert_eq!(without_bookkeeping(after), without_bookkeeping(before));
    }
    assert_eq!(bench.get(parent).await["status"], parent["status"]);
    assert_eq!(run_port(&bench, &recorded, desired).await, Vec::<String>::new());

    let next = &recorded["next"];
    let writes = run_port(&bench, &recorded, set(items(&next["desired"]))).await;
    let expected = items(&next["writes"])
        .iter()
        .map(|write| format!("{} {}", text(&write["method"]), text(&write["path"])));
    assert_eq!(to_children(writes), to_children(expected.collect()));
    for expected in items(&next["live"]) {
        assert_eq!(without_bookkeeping(bench.get(expected).await), *expected);
    }
    assert!(!bench.exists(&next["absent"][0]).await);

    let factory = bench.factory(KindOptions::new()).await;
    assert_eq!(remove_generating_finalizer::<Widget>(&factory, text(&recorded["setId"])).await.unwrap(), 1);
    assert_eq!(bench.get(parent).await["metadata"]["finalizers"], parent["metadata"]["finalizers"]);
}
