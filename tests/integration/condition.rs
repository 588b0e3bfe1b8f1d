//! What `remuda-condition` writes is accepted by the server, and reads back unchanged.

use std::fmt::Debug;

use k8s_openapi::{
    api::{apps::v1::Deployment, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{Api, CustomResource, CustomResourceExt, Resource, ResourceExt};
use remuda_condition::{
    Cond, GenericCondition, HasConditions, Reporter, Status, condition_shape, has_conditions, kstatus,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::support::env;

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
