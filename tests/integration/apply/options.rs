//! Hooks, ignored fields and limits.

use std::time::Duration;

use futures::FutureExt;
use kube::api::Patch;
use remuda_apply::{Error, Patched, Reconciled};
use remuda_rest::Key;
use remuda_testenv::Match;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Bench, config_map, deployment, dynamic, gvk, secret, set, with};

#[tokio::test(flavor = "multi_thread")]
async fn an_ignored_field_is_set_on_creation_and_then_left_to_others() {
    let bench = Bench::new().await;
    let web = |image: &str| {
        with(&deployment(json!({"image": image, "workingDir": "/a"})), json!({"spec": {"replicas": 2}}))
    };
    let mask =
        json!([{"op": "replace", "path": "/spec/template/spec/containers/0/workingDir", "value": "any"}]);
    let plain = bench.apply();
    let apply = plain.with_ignored_field(gvk(&web("")), ["spec", "replicas"]).with_diff_patch(
        gvk(&web("")),
        Some(Key::namespaced(&bench.namespace, "web")),
        serde_json::from_value(mask).unwrap(),
    );
    apply.apply(&set([&web("1")])).await.unwrap();
    assert_eq!(bench.get(&web("")).await["spec"]["replicas"], 2);
    let theirs =
        with(&deployment(json!({"image": "1", "workingDir": "/b"})), json!({"spec": {"replicas": 7}}));
    bench.edit(&theirs, theirs.clone()).await;
    assert!(bench.run(&apply, &set([&web("1")])).await.is_empty());

    bench.run(&apply, &set([&web("2")])).await;
    let spec = &bench.get(&theirs).await["spec"];
    let container = &spec["template"]["spec"]["containers"][0];
    assert_eq!(json!([spec["replicas"], container["workingDir"], container["image"]]), json!([7, "/b", "2"]));
    assert_eq!(
        bench.run(&plain, &set([&web("2")])).await.len(),
        1,
        "the builder it came from ignores nothing"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn ignoring_the_record_removes_no_field() {
    let bench = Bench::new().await;
    let apply = bench.apply().with_ignore_previous_applied();
    apply.apply(&set([&config_map("c")])).await.unwrap();
    bench.run(&apply, &set([&with(&config_map("c"), json!({"data": {"a": null, "b": "2"}}))])).await;
    assert_eq!(bench.get(&config_map("c")).await["data"], json!({"a": "1", "b": "2"}));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_injectors_add_is_a_member_like_any_other() {
    let bench = Bench::new().await;
    let plain = bench.apply().with_owner(&bench.owner().await);
    let apply = plain.with_injector_name("rename").with_injector(|objects| {
        objects.push(dynamic(&secret("added")));
        Ok(())
    });
    let desired = set([&config_map("c")]);
    assert!(bench.refused(&apply, &desired).await.to_string().contains("register_injector"));
    plain.register_injector("rename", |objects| {
        objects.last_mut().ok_or("nothing to rename")?.metadata.name = Some("renamed".into());
        Ok(())
    });
    assert_eq!(bench.run(&apply, &desired).await, ["create ConfigMap c", "create Secret renamed"]);
    assert_eq!(bench.run(&plain, &desired).await, ["delete Secret renamed"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reconciler_decides_about_each_real_update() {
    let bench = Bench::new().await;
    let child = |value: &str| with(&config_map("c"), json!({"data": {"a": value}}));
    let apply = bench.apply().with_reconciler(gvk(&child("")), async |update| {
        assert_eq!(update.recorded.unwrap().data["data"], update.live.data["data"]);
        match update.desired.data["data"]["a"].as_str() {
            Some("handled") => Ok(Reconciled::Handled),
            Some("patch") => Ok(Reconciled::Patch),
            Some("replace") => Ok(Reconciled::Replace),
            _ => Err("unexpected".into()),
        }
    });
    let mut lines = Vec::new();
    for value in ["first", "first", "handled", "patch", "replace"] {
        let report = apply.apply(&set([&child(value)])).await.unwrap();
        lines.push(report.changes().iter().map(|change| change.action.to_string()).collect::<String>());
    }
    assert_eq!(lines, ["create", "", "", "update", "replace"]);
    assert!(apply.dry_run(&set([&child("other")])).await.is_ok());
    assert!(matches!(apply.apply(&set([&child("other")])).await, Err(Error::Hook { .. })));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_patcher_sends_the_patch_or_asks_for_a_replacement() {
    let bench = Bench::new().await;
    let child = |value: &str| with(&config_map("c"), json!({"data": {"a": value}}));
    let admin = bench.admin.clone();
    let apply = bench.apply().with_patcher(gvk(&child("")), async move |request| {
        if request.patch["data"]["a"] == "replace" {
            return Ok(Patched::Replace);
        }
        let (id, patch) = (request.object, Patch::Merge(request.patch));
        Ok(Patched::Done(
            admin.patch(&id.resource, &id.key, None, &patch, &Default::default()).await?.decode()?,
        ))
    });
    apply.apply(&set([&child("1")])).await.unwrap();
    assert_eq!(bench.run(&apply, &set([&child("2")])).await, ["update ConfigMap c"]);
    assert_eq!((bench.writes(), &bench.get(&child("")).await["data"]["a"]), (1, &json!("2")));
    assert!(apply.apply(&set([&child("replace")])).await.unwrap().to_string().starts_with("replace"));
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_wait_only_when_a_rate_limit_is_asked_for() {
    let bench = Bench::new().await;
    // A refused child needs no request, so a pass that does not wait is ready at once.
    let (free, desired) = (bench.strict(), set([&config_map("c")]));
    let ready = |apply: &remuda_apply::Apply| {
        (0..20).filter(|_| tokio::task::unconstrained(apply.apply(&desired)).now_or_never().is_some()).count()
    };
    let limited = free.with_rate_limiting(Duration::from_secs(3600));
    assert_eq!([ready(&free), ready(&limited), ready(&limited.with_set_id("other"))], [20, 10, 10]);
    assert!(limited.apply(&set([])).now_or_never().is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn cancelling_ends_a_pass() {
    let bench = Bench::new().await;
    let (token, hold) = (CancellationToken::new(), bench.proxy.hold(Match::writes()));
    let (apply, desired) = (bench.apply().with_cancellation(token.clone()), set([&config_map("c")]));
    let (result, ()) = tokio::join!(apply.apply(&desired), async {
        hold.arrived().await.unwrap();
        token.cancel();
    });
    assert!(matches!(result, Err(Error::Cancelled)));
}
