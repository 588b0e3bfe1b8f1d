//! A user's patch of a child, compared with what the API server makes of the same strategic merge patch.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::api::{Patch, PatchParams};
use remuda_apply::{HASH_LABEL, ObjectSet};
use serde_json::{Value, json};

use super::{Bench, config_map, deployment, set, with};
use crate::controllers::from_json;

fn web() -> Value {
    let env = json!([{"name": "A", "value": "1"}, {"name": "B", "value": "2"}]);
    let web = deployment(json!({"env": env, "args": ["a", "b"], "ports": [{"containerPort": 80}]}));
    let pod =
        json!({"volumes": [{"name": "data", "emptyDir": {}}], "nodeSelector": {"disk": "ssd", "zone": "a"}});
    with(&web, json!({"spec": {"template": {"spec": pod}}}))
}

fn in_pod(spec: Value) -> Value {
    json!({"spec": {"template": {"spec": spec}}})
}

fn in_container(fields: Value) -> Value {
    in_pod(json!({"containers": [with(&fields, json!({"name": "app"}))]}))
}

fn only(set: ObjectSet) -> Value {
    serde_json::to_value(&set.objects().unwrap()[0]).unwrap()
}

/// The server puts new items first, and `patched` last.
fn sorted(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), sorted(value))).collect(),
        Value::Array(items) => {
            let mut items = Vec::from_iter(items.iter().map(sorted));
            items.sort_by_key(|item| (item["name"].to_string(), item["containerPort"].as_i64()));
            items.into()
        }
        other => other.clone(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_patch_gives_what_the_server_makes_of_it() {
    let bench = Bench::new().await;
    let (resource, key) = bench.locate(&web()).await;
    bench.create(&web()).await;
    for patch in [
        json!({"spec": {"replicas": 0}, "metadata": {"labels": {"team": "a"}}}),
        in_container(
            json!({"env": [{"name": "B", "value": "3"}, {"name": "C", "value": "4"}], "args": ["c"]}),
        ),
        in_container(json!({"env": [{"name": "A", "$patch": "delete"}], "ports": [{"containerPort": 81}]})),
        in_container(json!({"env": [{"$patch": "replace"}, {"name": "Z", "value": "9"}]})),
        in_container(
            json!({"resources": {"limits": {"cpu": "1"}}, "securityContext": {"privileged": false}}),
        ),
        in_pod(
            json!({"containers": [{"name": "proxy", "image": "proxy:1"}], "tolerations": [{"operator": "Exists"}]}),
        ),
        in_pod(json!({"nodeSelector": {"zone": null, "arch": "arm64"}, "volumes": null})),
        in_pod(json!({"nodeSelector": {"$patch": "replace", "arch": "arm64"}})),
        in_pod(
            json!({"volumes": [{"name": "data", "emptyDir": {"medium": "Memory"}}, {"name": "b", "emptyDir": {}}]}),
        ),
    ] {
        let (theirs, params) = (Patch::Strategic(&patch), PatchParams::default().dry_run());
        let theirs: Value =
            bench.admin.patch(&resource, &key, None, &theirs, &params).await.unwrap().decode().unwrap();
        let ours = with(&only(set([&web()]).patched(&patch)), json!({"metadata": {"name": "ours"}}));
        let params = kube::api::PostParams { dry_run: true, field_manager: None };
        let ours: Value =
            bench.admin.create(&resource, &key, &ours, &params).await.unwrap().decode().unwrap();
        assert_eq!(sorted(&ours["spec"]), sorted(&theirs["spec"]), "{patch}");
        assert_eq!(ours["metadata"]["labels"], theirs["metadata"]["labels"], "{patch}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_typed_patch_displaces_alternatives_and_is_undone_when_it_goes() {
    let bench = Bench::new().await;
    let env = json!([{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}, {"name": "0", "value": "$(B)"}]);
    let pod = json!({"containers": [{"name": "app", "env": env}], "volumes": [{"name": "data", "secret": {"secretName": "s"}}]});
    let patch: Option<PodTemplateSpec> = Some(from_json(json!({"spec": pod})));
    let apply = bench.apply();
    apply.apply(&set([&web()])).await.unwrap();
    let before = bench.get(&web()).await["spec"].take();

    apply.apply(&set([&web()]).pod_template_patched(&patch)).await.unwrap();
    let pod = bench.get(&web()).await["spec"]["template"]["spec"].take();
    let env = pod["containers"][0]["env"].as_array().unwrap();
    assert_eq!(Vec::from_iter(env.iter().map(|it| it["name"].as_str().unwrap())), ["A", "B", "0"]);
    assert!(env[0]["value"].is_null() && pod["volumes"][0]["emptyDir"].is_null());
    assert_eq!(pod["containers"][0]["image"], "example.com/app:1");

    apply.apply(&set([&web()]).pod_template_patched(&None::<PodTemplateSpec>)).await.unwrap();
    assert_eq!(bench.get(&web()).await["spec"], before);
}

#[test]
fn a_bad_patch_is_refused_with_its_cause() {
    let deep = (0..70).fold(json!(1), |inner, _| json!({"a": inner}));
    for (patch, cause) in [
        (json!("text"), "its patch is not a map"),
        (
            in_pod(json!({"containers": [{"image": "a"}]})),
            "at .spec.template.spec.containers: an item lacks its name",
        ),
        (in_pod(json!({"containers": {"name": "app"}})), "it must be a list"),
        (in_pod(json!({"tolerations": [{"$patch": "delete"}]})), "this list is replaced whole"),
        (in_pod(json!({"$setElementOrder/containers": []})), "only $patch is supported"),
        (json!({"$patch": "delete"}), "$patch must be merge or replace"),
        (json!({"$patch": "replace"}), "neither the kind"),
        (json!({"metadata": {"namespace": "kube-system"}}), "neither the kind"),
        (json!({"metadata": {"labels": {HASH_LABEL: "a"}}}), "neither the kind"),
        (deep, "more than 64 levels"),
    ] {
        let error = set([&web()]).patched(&patch).objects().unwrap_err().to_string();
        assert!(error.starts_with("cannot apply Deployment web: ") && error.contains(cause), "{error}");
    }
    let error = set([&config_map("a")]).pod_template_patched(&json!({})).objects().unwrap_err();
    assert!(error.to_string().ends_with("the object has no pod template"), "{error}");
}
