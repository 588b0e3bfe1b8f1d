//! Manifests that are derived from the code.

mod examples;
mod refusals;
mod roles;

use k8s_openapi::api::rbac::v1::PolicyRule;
use remuda_generic::prelude::*;
use remuda_operator::{Deploy, Operator};
use serde_json::{Value, json};

use crate::controllers::from_json;

/// The objects as kubectl reads them.
fn objects(yaml: &str) -> Vec<Value> {
    ObjectSet::load(yaml).unwrap().objects().unwrap().iter().map(|object| json!(object)).collect()
}

fn find(yaml: &str, kind: &str) -> Value {
    objects(yaml).into_iter().find(|object| object["kind"] == kind).unwrap()
}

/// Each rule as `NAMESPACE RESOURCE[=NAME]: VERBS`, with `*` for the whole cluster.
fn rules(yaml: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for role in objects(yaml).into_iter().filter(|object| object["rules"].is_array()) {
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

/// The manifests for the ServiceAccount `operator` in `namespace`.
fn manifests(operator: Operator, namespace: &str) -> String {
    operator.manifests(&Deploy::new(namespace, "operator").unwrap()).unwrap().to_string()
}
