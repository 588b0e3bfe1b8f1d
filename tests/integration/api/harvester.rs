//! The Harvester types against their own CRDs, and against those that Harvester publishes.

use std::{collections::BTreeMap, path::PathBuf};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use remuda_generic::{Kind, ResourceType};
use remuda_node_harvesterhci_v1beta1::{
    CloudInit, Hugepage, Ksmtuned, KsmtunedSpec, NodeConfig, NodeConfigStatus, Rollout, crds, prelude::*,
};
use remuda_testenv::TestEnv;
use serde_json::{Value, json};

use super::factory_on;
use crate::controllers::{from_json, merge};

/// Checks that neither the Rust type nor the server adds, drops or alters a field of `body`.
async fn round_trip<K: Kind>(env: &TestEnv, body: Value) {
    let (name, resource) = (env.namespace().await.unwrap(), ResourceType::of::<K>());
    let namespace = resource.is_namespaced().then_some(&*name);
    let (client, mut whole) = (factory_on(env).dynamic_controller(&resource), body.clone());
    whole["metadata"] = json!({"name": name, "namespace": namespace});
    let mut stored = client.create(&from_json(json!(from_json::<K>(whole.clone())))).await.unwrap();
    if body.get("status").is_some() {
        whole["metadata"] = json!(stored.metadata);
        stored = client.update_status(&from_json(json!(from_json::<K>(whole)))).await.unwrap();
    }
    assert_eq!(stored.data, body, "{resource}");
    assert_eq!(json!(from_json::<K>(json!(stored))), json!(stored), "{resource}");
}

async fn round_trips(env: &TestEnv) {
    let (time, nowhere) = ("2025-01-02T03:04:05Z", json!({"no": "node"}));
    let condition = json!({
        "type": "Present", "status": "True", "reason": "Why", "message": "", "lastTransitionTime": time, "observedGeneration": 1,
    });
    round_trip::<CloudInit>(env, json!({"spec": {"matchSelector": nowhere, "filename": "", "contents": ""}}))
        .await;
    let spec = json!({"matchSelector": nowhere, "filename": "a.yaml", "contents": "é\r\n", "paused": false});
    let status = json!({"rollouts": {"a": {"conditions": [condition]}, "b": {}, "c": {"conditions": []}}});
    round_trip::<CloudInit>(env, json!({"spec": spec, "status": status})).await;

    round_trip::<Ksmtuned>(env, json!({"spec": KsmtunedSpec::default()})).await;
    let parameters = json!({"sleepMsec": i64::MAX, "boost": -1, "decay": 2, "minPages": 3, "maxPages": 4});
    let spec = json!({"run": "prune", "mode": "customized", "thresCoef": 100, "mergeAcrossNodes": 1, "ksmtunedParameters": parameters});
    let status = json!({
        "ksmdPhase": "Pruned", "shared": 1, "sharing": 2, "unshared": 3, "volatile": 4, "fullScans": 5,
        "stableNodeChains": 6, "stableNodeDups": 7,
    });
    round_trip::<Ksmtuned>(env, json!({"spec": spec, "status": status})).await;

    round_trip::<NodeConfig>(env, json!({"spec": {}})).await;
    let spec = json!({"ntpConfigs": {"ntpServers": "a b"}, "longhornConfig": {"enableV2DataEngine": false, "hugepagesToAllocate": 0}});
    let full = json!({"type": "Applied", "status": "True", "reason": "", "message": "m", "lastProbeTime": time, "lastTransitionTime": time});
    let status = json!({"ntpConditions": [full, {"type": "any text", "status": ""}]});
    round_trip::<NodeConfig>(env, json!({"spec": spec, "status": status})).await;

    round_trip::<Hugepage>(env, json!({"spec": {}})).await;
    let transparent = json!({"enabled": "madvise", "shmemEnabled": "within_size", "defrag": "defer+madvise"});
    let meminfo = json!({
        "anonHugePages": 1, "shmemHugePages": 2, "hugePagesTotal": 3, "hugePagesFree": 4, "hugePagesRsvd": 5,
        "hugePagesSurp": 6, "hugepageSize": 7,
    });
    let status = json!({"transparent": transparent, "meminfo": meminfo});
    round_trip::<Hugepage>(env, json!({"spec": {"transparent": transparent}, "status": status})).await;
}

/// Sets a condition in each nested list, beside one with the null times that Go writes.
async fn set_conditions(env: &TestEnv) {
    let (factory, name) = (factory_on(env), env.namespace().await.unwrap());
    let (cloud_inits, configs) = (factory.controller::<CloudInit>(), factory.controller::<NodeConfig>());
    let cloud_init =
        from_json(json!({"metadata": {"name": name}, "spec": {"matchSelector": {"no": "node"}}}));
    cloud_inits.create(&cloud_init).await.unwrap();
    let mut rollout = Rollout::default();
    Rollout::PRESENT.set_result(&mut rollout, Some("disk is full"), &Err::<(), _>("no room"));
    let patch = merge(json!({"status": {"rollouts": {"a": rollout}}}));
    let saved = cloud_inits.patch_status(&name, &patch, &PatchParams::default()).await.unwrap();
    assert_eq!(
        Rollout::PRESENT.get_reason(&saved.status.unwrap().rollouts.unwrap()["a"]),
        Some("DiskIsFull")
    );

    configs
        .create(&from_json(json!({"metadata": {"namespace": name, "name": "a"}, "spec": {}})))
        .await
        .unwrap();
    let from_go =
        json!({"type": "Modified", "status": "False", "lastProbeTime": null, "lastTransitionTime": null});
    let patch = merge(json!({"status": {"ntpConditions": [from_go]}}));
    let mut config = configs.patch_status(&name, "a", &patch, &PatchParams::default()).await.unwrap();
    NodeConfigStatus::APPLIED.set_true(&mut config.status);
    let status = configs.update_status(&config).await.unwrap().status;
    assert!(
        NodeConfigStatus::APPLIED.get_last_transition(&status).is_some()
            && Cond::new("Modified").is_false(&status)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn objects_round_trip_and_take_conditions_under_the_generated_crds() {
    // On the other server, agents report on each CloudInit.
    let env = crate::support::env().await;
    env.install_crds(crds()).await.unwrap();
    round_trips(env).await;
    set_conditions(env).await;
}

/// Each leaf of a CRD's spec by its path, but for those that cannot affect what is stored.
fn facts(path: String, value: &Value, all: &mut BTreeMap<String, String>) {
    let (parent, field) = path.rsplit_once('/').unwrap_or_default();
    let implied = ["apiVersion", "kind", "metadata", "status/nullable"]
        .map(|field| format!("openAPIV3Schema/properties/{field}"));
    let prose = ["description", "title"].contains(&field) && !parent.ends_with("properties");
    match value {
        _ if prose || implied.iter().any(|end| path.ends_with(end)) || path == "/names/listKind" => {}
        // An integer with no format has 64 bits as well.
        _ if field == "format" && value == "int64" => {}
        Value::Array(items) if ["required", "enum"].contains(&field) => {
            all.extend(items.iter().map(|item| (format!("{path}/{item}"), String::new())));
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, item)| facts(format!("{path}/{at}"), item, all))
        }
        Value::Object(fields) if !fields.is_empty() => {
            fields.iter().for_each(|(field, value)| facts(format!("{path}/{field}"), value, all));
        }
        _ => drop(all.insert(path, value.to_string())),
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the folder manifests/crds of github.com/harvester/node-manager in HARVESTER_CRDS"]
async fn the_types_agree_with_the_crds_that_harvester_publishes() {
    let folder = PathBuf::from(std::env::var_os("HARVESTER_CRDS").expect("HARVESTER_CRDS is not set"));
    let mut published = Vec::new();
    for ours in crds() {
        let file = folder.join(format!("{}_{}.yaml", ours.spec.group, ours.spec.names.plural));
        let theirs: CustomResourceDefinition =
            serde_saphyr::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let [mut left, mut right] = [BTreeMap::new(), BTreeMap::new()];
        facts(String::new(), &json!(ours.spec), &mut left);
        facts(String::new(), &json!(theirs.spec), &mut right);
        let only = |these: &BTreeMap<String, String>, not: &BTreeMap<String, String>| -> Vec<_> {
            these.clone().into_iter().filter(|(path, value)| not.get(path) != Some(value)).collect()
        };
        assert_eq!(
            (only(&left, &right), only(&right, &left)),
            (Vec::new(), Vec::new()),
            "only ours, only theirs"
        );
        assert!(right.len() > 25 && ours.name_any() == theirs.name_any());
        published.push(theirs);
    }
    let env = TestEnv::start().await.unwrap();
    env.install_crds(published).await.unwrap();
    round_trips(&env).await;
    set_conditions(&env).await;
}
