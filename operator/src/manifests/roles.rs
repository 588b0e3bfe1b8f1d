//! Builds the roles: the operator's own with their bindings, and those for the users of its kinds and of its metrics.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use remuda_generic::__private::Needs;
use serde_json::{Value, json};

use super::Deploy;
use crate::webhooks::ROLE_SUFFIX;

const RBAC: &str = "rbac.authorization.k8s.io";
/// The order in which people usually write verbs. Any other verb comes last.
const VERBS: [&str; 8] = ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];
/// The suffix of the name of the ClusterRole for scrapers.
pub(super) const SCRAPERS_SUFFIX: &str = ":metrics-reader";

/// The verbs by group, resource and name.
type Rules<'a> = BTreeMap<(&'a str, &'a str, Option<&'a str>), Vec<&'a str>>;

pub(super) fn with_bindings(needs: &Needs, deploy: &Deploy) -> Vec<Value> {
    let mut roles = BTreeMap::<Option<&str>, Rules<'_>>::new();
    for grant in needs.grants() {
        let rules = roles.entry(grant.namespace.as_deref()).or_default();
        rules.entry((&*grant.group, &*grant.resource, grant.name.as_deref())).or_default().push(&grant.verb);
    }

    let name = deploy.full_name();
    roles.into_iter().flat_map(|(namespace, rules)| with_binding(&name, namespace, rules, deploy)).collect()
}

/// The ClusterRole that owns the webhook configurations called `webhooks`, and that lets a later release delete them.
pub(super) fn for_webhooks(webhooks: &str, deploy: &Deploy) -> [Value; 2] {
    let name = deploy.full_name() + ROLE_SUFFIX;
    let mut rules = Rules::from([((RBAC, "clusterroles", Some(&*name)), vec!["get"])]);
    // Both kinds are named, since an earlier release may have left the one that this release lacks.
    for resource in ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"] {
        let verbs = vec!["get", "watch", "patch", "delete"];
        rules.insert(("admissionregistration.k8s.io", resource, Some(webhooks)), verbs);
    }
    with_binding(&name, None, rules, deploy)
}

/// The ClusterRoles that add the operator's kinds to the built-in roles `view`, `edit` and `admin`.
///
/// Only the operator writes a status. `edit` is meant for the contents of namespaces, so it writes no cluster-scoped kind.
pub(super) fn for_users(crds: &[CustomResourceDefinition], deploy: &Deploy) -> Vec<Value> {
    let (mut view, mut edit) = (Vec::new(), Vec::new());
    for spec in crds.iter().map(|crd| &crd.spec) {
        let rule =
            |resource: &str, verbs: &[&str]| policy_rule((&spec.group, resource, None), verbs.to_vec());
        let subresources = || spec.versions.iter().filter_map(|version| version.subresources.as_ref());
        let plural = &spec.names.plural;
        let status = subresources().any(|one| one.status.is_some()).then(|| format!("{plural}/status"));
        let scale = subresources().any(|one| one.scale.is_some()).then(|| format!("{plural}/scale"));
        view.push(rule(plural, &["get", "list", "watch"]));
        view.extend(status.iter().chain(&scale).map(|subresource| rule(subresource, &["get"])));
        if spec.scope == "Namespaced" {
            edit.push(rule(plural, &VERBS));
            edit.extend(scale.map(|scale| rule(&scale, &["get", "update", "patch"])));
        }
    }
    // Kubernetes itself aggregates `view` to `edit`, and `edit` to `admin`.
    let roles = [("view", view, &["view"][..]), ("edit", edit, &["edit", "admin"])];
    let roles = roles.into_iter().filter(|(_, rules, _)| !rules.is_empty()).map(|(name, rules, targets)| {
        let mut role = unbound_role(&format!(":{name}"), &rules, deploy);
        for target in targets {
            role["metadata"]["labels"][format!("{RBAC}/aggregate-to-{target}")] = "true".into();
        }
        role
    });
    roles.collect()
}

/// The ClusterRole that a scraper's account must be bound to.
pub(super) fn for_scrapers(deploy: &Deploy) -> Value {
    unbound_role(SCRAPERS_SUFFIX, &[json!({"nonResourceURLs": ["/metrics"], "verbs": ["get"]})], deploy)
}

fn unbound_role(suffix: &str, rules: &[Value], deploy: &Deploy) -> Value {
    let metadata = json!({"name": deploy.full_name() + suffix});
    json!({"apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRole", "metadata": metadata, "rules": rules})
}

fn with_binding(name: &str, namespace: Option<&str>, rules: Rules<'_>, deploy: &Deploy) -> [Value; 2] {
    let (kind, metadata) = match namespace {
        Some(namespace) => ("Role", json!({"name": name, "namespace": namespace})),
        None => ("ClusterRole", json!({"name": name})),
    };
    let version = format!("{RBAC}/v1");
    let rules: Vec<_> = rules.into_iter().map(|(target, verbs)| policy_rule(target, verbs)).collect();
    let role = json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules});
    let binding = json!({
        "apiVersion": version,
        "kind": format!("{kind}Binding"),
        "metadata": metadata,
        "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": deploy.name, "namespace": deploy.namespace}],
    });
    [role, binding]
}

fn policy_rule((group, resource, name): (&str, &str, Option<&str>), mut verbs: Vec<&str>) -> Value {
    verbs.sort_by_key(|verb| VERBS.iter().position(|known| known == verb).unwrap_or(VERBS.len()));
    let mut rule = json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    if let Some(name) = name {
        rule["resourceNames"] = json!([name]);
    }
    rule
}
