//! What `remuda-condition` writes is accepted by the server, and reads back unchanged. An install keys a CRD's
//! conditions by `type`.

use std::fmt::Debug;

use k8s_openapi::{
    api::{apps::v1::Deployment, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    Api, CustomResource, CustomResourceExt, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use remuda_condition::{
    Cond, GenericCondition, HasConditions, Reporter, Status, condition_shape, has_conditions, kstatus,
};
use remuda_operator::install_crds;
use remuda_rest::Rest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::{controllers::until, support::env};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "condition.example.com", version = "v1", kind = "Gate", namespaced, status = "GateStatus")]
struct GateSpec {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct GateStatus {
    conditions: Option<Vec<GenericCondition>>,
    standard: Option<Vec<Condition>>,
    checks: Option<Vec<Check>>,
}
has_conditions!(GateStatus { conditions: GenericCondition });

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
struct Check {
    name: String,
    status: Status,
    since: Option<String>,
}
condition_shape!(Check { type_: name, status, last_transition_time: since });

/// Every kind of write, with texts that the server would refuse in a `metav1.Condition` as they stand.
fn report<S: HasConditions>(status: &mut S) {
    Cond::new("Bare").create_unknown_if_not_exists(status);
    Cond::new("example.com/2nd").succeeded(status, Some(1));
    Cond::new("Long").failed(status, Some(1), Some(&"a,".repeat(1000)), &"é".repeat(40_000));
    Cond::new("Worded").failed(status, None, Some("404: disk not found."), "broken\n");
    kstatus::set_transitioning(status, "busy");
}

async fn round_trip<K, S>(object: serde_json::Value, status: fn(&mut K) -> &mut S)
where
    K: Resource<DynamicType = (), Scope = kube::core::NamespaceResourceScope>,
    K: Clone + Debug + Serialize + DeserializeOwned,
    S: HasConditions + Clone + Debug + PartialEq,
{
    let env = env().await;
    let api = Api::<K>::namespaced(env.client().unwrap(), &env.namespace().await.unwrap());
    let mut sent = api.create(&Default::default(), &serde_json::from_value(object).unwrap()).await.unwrap();
    report(status(&mut sent));
    let mut stored = api.replace_status(&sent.name_any(), &Default::default(), &sent).await.unwrap();
    assert_eq!(status(&mut stored).conditions().len(), 6);
    assert_eq!(status(&mut stored), status(&mut sent));
    report(status(&mut stored));
    assert_eq!(status(&mut stored), status(&mut sent));
}

#[tokio::test(flavor = "multi_thread")]
async fn standard_conditions_pass_the_servers_validation() {
    let budget = json!({ "metadata": { "name": "budget" }, "spec": { "minAvailable": 1 } });
    round_trip(budget, |budget: &mut PodDisruptionBudget| &mut budget.status).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deployments_own_conditions_read_back_unchanged() {
    let labels = json!({ "app": "web" });
    let template = json!({ "metadata": { "labels": labels }, "spec": { "containers": [{ "name": "a", "image": "a" }] } });
    let spec = json!({ "selector": { "matchLabels": labels }, "template": template });
    round_trip(json!({ "metadata": { "name": "web" }, "spec": spec }), |web: &mut Deployment| {
        &mut web.status
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_shape_reads_back_unchanged_from_a_custom_resource() {
    env().await.install_crds([Gate::crd()]).await.unwrap();
    let gate = json!(Gate::new("gate", GateSpec {}));
    round_trip(gate.clone(), |gate: &mut Gate| &mut gate.status).await;
    round_trip(gate.clone(), |gate: &mut Gate| &mut gate.status.get_or_insert_default().standard).await;
    round_trip(gate, |gate: &mut Gate| &mut gate.status.get_or_insert_default().checks).await;
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "condition.example.com", version = "v1", kind = "Door", namespaced, status = "DoorStatus")]
struct DoorSpec {}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct DoorStatus {
    #[serde(default)]
    conditions: Vec<Condition>,
    lock: Option<GateStatus>,
    history: Option<History>,
}
has_conditions!(DoorStatus { conditions: Condition });

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
struct History {
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    conditions: Vec<Condition>,
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_keys_the_conditions_and_stored_duplicates_stay_usable() {
    let env = env().await;
    env.install_crds([Door::crd()]).await.unwrap();
    let doors = Api::<Door>::namespaced(env.client().unwrap(), &env.namespace().await.unwrap());
    let condition = |name: &str| json!({"type": name, "status": "True", "reason": name, "message": "", "lastTransitionTime": "2030-01-01T00:00:00Z"});
    let twice = json!({"conditions": [condition("Open"), condition("Open")]});
    let write = async |name: &str, params: PatchParams, status: &serde_json::Value| {
        doors.patch_status(name, &params, &Patch::Merge(json!({"status": status}))).await
    };
    for name in ["repeating", "plain"] {
        doors.create(&Default::default(), &Door::new(name, DoorSpec {})).await.unwrap();
    }
    write("repeating", PatchParams::default(), &twice).await.unwrap();
    write("plain", PatchParams::default(), &json!({"conditions": [condition("Open")]})).await.unwrap();

    install_crds(&Rest::new(env.client().unwrap()), [Door::crd()]).await.unwrap();
    for status in [&twice, &json!({"lock": twice})] {
        until("the refusal of a duplicate", async || {
            let written = write("plain", PatchParams::default().dry_run(), status).await;
            written.is_err_and(|error| error.to_string().contains("Duplicate value"))
        })
        .await;
    }
    write("plain", PatchParams::default(), &json!({"history": twice})).await.unwrap();
    for (name, stored) in [("repeating", &["Open", "Open"][..]), ("plain", &["Open"])] {
        let mut door = doors.get(name).await.unwrap();
        Cond::new("Ready").set_true(&mut door.status);
        let mut door = doors.replace_status(name, &Default::default(), &door).await.unwrap();
        door.labels_mut().insert("team".into(), "shop".into());
        doors.replace(name, &Default::default(), &door).await.unwrap();

        // Another controller's apply adds its condition, where it used to replace the list.
        let status = json!({"conditions": [condition("Inspected")]});
        let own = json!({"apiVersion": "condition.example.com/v1", "kind": "Door", "status": status});
        let door =
            doors.patch_status(name, &PatchParams::apply("inspector"), &Patch::Apply(own)).await.unwrap();
        let types = Vec::from_iter(door.status.conditions().iter().map(|condition| &*condition.type_));
        assert_eq!(types, [stored, &["Ready", "Inspected"]].concat());
    }
}
