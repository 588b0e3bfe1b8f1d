//! Turns grants into one ClusterRole and one Role for each namespace, with their bindings.

use std::collections::BTreeMap;

use remuda_generic::__private::Needs;
use serde_json::{Value, json};

use super::Deploy;

const RBAC: &str = "rbac.authorization.k8s.io";
/// The order in which people write them. Any other verb comes last.
const VERBS: [&str; 8] = ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];

/// The verbs by group, resource and name.
type Rules<'a> = BTreeMap<(&'a str, &'a str, Option<&'a str>), Vec<&'a str>>;

pub(super) fn with_bindings(needs: &Needs, deploy: &Deploy) -> Vec<Value> {
    let mut roles = BTreeMap::<Option<&str>, Rules<'_>>::new();
    for grant in needs.grants() {
        let rules = roles.entry(grant.namespace.as_deref()).or_default();
        rules.entry((&*grant.group, &*grant.resource, grant.name.as_deref())).or_default().push(&grant.verb);
    }

    // A namespace has no dot, so no two accounts share a role.
    let name = format!("{}.{}", deploy.namespace, deploy.name);
    let mut objects = Vec::new();
    for (namespace, rules) in roles {
        let (kind, metadata) = match namespace {
            Some(namespace) => ("Role", json!({"name": name, "namespace": namespace})),
            None => ("ClusterRole", json!({"name": name})),
        };
        let version = format!("{RBAC}/v1");
        objects
            .push(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": spell(rules)}));
        objects.push(json!({
            "apiVersion": version,
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": deploy.name, "namespace": deploy.namespace}],
        }));
    }
    objects
}

fn spell(rules: Rules<'_>) -> Vec<Value> {
    let mut spelled = Vec::new();
    for ((group, resource, name), mut verbs) in rules {
        verbs.sort_by_key(|verb| VERBS.iter().position(|known| known == verb).unwrap_or(VERBS.len()));
        let mut rule = json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
        if let Some(name) = name {
            rule["resourceNames"] = json!([name]);
        }
        spelled.push(rule);
    }
    spelled
}
