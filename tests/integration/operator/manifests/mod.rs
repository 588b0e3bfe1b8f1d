//! Manifests that are derived from the code.

mod chart;
mod examples;
mod helm;
mod objects;
mod refusals;
mod roles;

use k8s_openapi::{
    api::rbac::v1::PolicyRule,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use remuda_generic::prelude::*;
use remuda_operator::{Deploy, LeaderElection, Operator};
use serde_json::{Value, json};

use crate::controllers::from_json;

/// The objects as kubectl reads them.
fn objects(yaml: &str) -> Vec<Value> {
    ObjectSet::load(yaml).unwrap().objects().unwrap().iter().map(|object| json!(object)).collect()
}

fn find(yaml: &str, kind: &str) -> Value {
    objects(yaml).into_iter().find(|object| object["kind"] == kind).unwrap()
}

/// Each rule of a role that is bound, as `NAMESPACE RESOURCE[=NAME]: VERBS`, with `*` for the whole cluster.
fn rules(yaml: &str) -> Vec<String> {
    let mut lines = Vec::new();
    let objects = objects(yaml);
    let is_bound =
        |role: &Value| objects.iter().any(|one| one["roleRef"]["name"] == role["metadata"]["name"]);
    for role in objects.iter().filter(|object| object["rules"].is_array() && is_bound(object)) {
        let namespace = role["metadata"]["namespace"].as_str().unwrap_or("*");
        for rule in from_json::<Vec<PolicyRule>>(role["rules"].clone()) {
            let resource = rule.resources.unwrap().concat();
            let name = rule.resource_names.map(|names| format!("={}", names.concat())).unwrap_or_default();
            lines.push(format!("{namespace} {resource}{name}: {}", rule.verbs.join(" ")));
        }
    }
    lines.sort();
    lines
}

/// The CRD of the kind `Relic`, with a status and a scale.
fn relics(group: &str, scope: &str, description: &str) -> CustomResourceDefinition {
    let version = json!({
        "name": "v1", "served": true, "storage": true,
        "schema": {"openAPIV3Schema": {"type": "object", "description": description}},
        "subresources": {"status": {}, "scale": {"specReplicasPath": ".spec.n", "statusReplicasPath": ".status.n"}},
    });
    let spec = json!({"group": group, "scope": scope, "names": {"kind": "Relic", "plural": "relics"}, "versions": [version]});
    from_json(json!({"metadata": {"name": format!("relics.{group}")}, "spec": spec}))
}

/// An operator with no handlers that can run in a pod.
fn listening() -> Operator {
    Operator::new(&SharedControllerFactory::builder().offline()).listen(":8080").unwrap()
}

/// The same with the Lease `ops/lock`, and how it is deployed as `ops/shop`.
fn elected() -> (Operator, Deploy) {
    let deploy = Deploy::new("ops", "shop").unwrap().image("example.com:5000/shop:1.10".to_owned());
    (
        listening().leader_election(LeaderElection::new("ops", "lock").unwrap()),
        deploy.args(["--leader-elect", "ops/lock"]),
    )
}

/// The manifests for the ServiceAccount `operator` in `namespace`.
fn manifests(operator: Operator, namespace: &str) -> String {
    operator.manifests(&Deploy::new(namespace, "operator").unwrap()).unwrap().to_string()
}
