//! Derives an operator's Kubernetes manifests from its registered handlers and settings, and prints them as YAML. No
//! I/O.
//!
//! The same program and settings give the same text. Each object comes after the objects that it needs.

mod deploy;
mod roles;
mod workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

pub use deploy::Deploy;
use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::Secret},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use remuda_generic::{
    __private::{Needs, gather_needs},
    Permission, SharedControllerFactory, Verb,
    apply::name::safe_concat_name,
};
use serde_json::{Value, json};

use crate::{Clusters, LeaderElection, Sharding, webhooks::Outline};

/// Every cluster has these namespaces. They are not printed, so that deleting the manifests does not try to delete
/// them.
const BUILT_IN_NAMESPACES: [&str; 4] = ["default", "kube-node-lease", "kube-public", "kube-system"];

/// All that an operator needs in order to be deployed. It displays as YAML for `kubectl apply -f`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Manifests {
    notes: BTreeSet<String>,
    objects: Vec<Value>,
}

/// What the manifests depend on: how an [`Operator`](crate::Operator) is deployed, and its settings.
pub(crate) struct Inputs<'a> {
    pub deploy: &'a Deploy,
    pub factory: &'a SharedControllerFactory,
    pub crds: &'a [CustomResourceDefinition],
    pub election: Option<&'a LeaderElection>,
    pub sharding: Option<&'a Sharding>,
    pub address: Option<&'a str>,
    pub metrics: Option<crate::metrics::MetricsOutline>,
    pub webhooks: Option<Outline>,
    pub clusters: Option<&'a Clusters>,
}

pub(crate) fn make(inputs: &Inputs<'_>) -> Result<Manifests, String> {
    let deploy = inputs.deploy;
    let needs = needs_of(inputs)?;
    let mut notes = needs.notes.clone();
    let mut objects = Vec::new();
    if !BUILT_IN_NAMESPACES.contains(&&*deploy.namespace) {
        objects
            .push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": deploy.namespace}}));
    }
    objects.extend(crds(inputs)?);
    let metadata = json!({"name": deploy.name, "namespace": deploy.namespace});
    objects.push(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    objects.extend(roles::with_bindings(&needs, deploy));
    objects.extend(inputs.webhooks.iter().flat_map(|webhooks| roles::for_webhooks(&webhooks.name, deploy)));
    objects.extend(workload::objects(inputs, &mut notes)?);
    objects.iter_mut().for_each(|object| add_labels(object, deploy));

    for namespace in objects.iter().filter_map(|object| object["metadata"]["namespace"].as_str()) {
        deploy::check_namespace(namespace)?;
        if namespace != deploy.namespace && !BUILT_IN_NAMESPACES.contains(&namespace) {
            notes.insert(format!("The namespace {namespace} must exist."));
        }
    }
    Ok(Manifests { notes, objects })
}

/// The labels let an upgrade apply the roles and the CRDs separately, and let an uninstall find what earlier releases
/// printed.
fn add_labels(object: &mut Value, deploy: &Deploy) {
    let component = match object["kind"].as_str().unwrap_or_default() {
        "Namespace" => "namespace",
        "CustomResourceDefinition" => "crd",
        "ClusterRole" | "ClusterRoleBinding" | "Role" | "RoleBinding" => "rbac",
        _ => "workload",
    };
    let labels = &mut object["metadata"]["labels"];
    labels["remuda/component"] = component.into();
    labels["remuda/operator"] = safe_concat_name([&*deploy.full_name()]).into();
}

fn needs_of(inputs: &Inputs<'_>) -> Result<Needs, String> {
    let parents = inputs.clusters.map(Clusters::parent_kinds).unwrap_or_default();
    let mut needs = gather_needs(inputs.factory, &parents)
        .ok_or("the factory is connected; register the handlers on one from `FactoryBuilder::offline`")?;
    match (inputs.election, inputs.sharding) {
        (Some(LeaderElection { lease, .. }), None) => {
            // The Lease is created by an update, so RBAC can limit `create` to its name.
            let verbs = [Verb::Get, Verb::Watch, Verb::Create, Verb::Update];
            let namespace = lease.namespace().unwrap_or_default();
            needs.add(Permission::on::<Lease>(verbs).named(lease.name()).in_namespace(namespace));
        }
        (None, Some(Sharding(LeaderElection { lease, .. }))) => {
            // Each replica has a Lease with a random name, so the rule cannot name them.
            let verbs = [Verb::Get, Verb::List, Verb::Watch, Verb::Create, Verb::Update, Verb::Delete];
            needs.add(Permission::on::<Lease>(verbs).in_namespace(lease.namespace().unwrap_or_default()));
        }
        (None, None) => {}
        (Some(_), Some(_)) => return Err("call only one of `leader_election` and `sharding`".to_owned()),
    }
    for crd in inputs.crds {
        let install = Permission::on::<CustomResourceDefinition>([Verb::Create, Verb::Patch]);
        needs.add(install.named(name_of(crd)?));
    }
    for permission in inputs.webhooks.iter().flat_map(|webhooks| &webhooks.permissions) {
        needs.add(permission.clone());
    }
    if let Some(clusters) = inputs.clusters {
        if let Some(namespace) = clusters.secrets_namespace() {
            needs.add(Permission::on::<Secret>([Verb::List, Verb::Watch]).in_namespace(namespace));
        }
        let note = "Each cluster's handlers are set up at run time. What they need there is left out.";
        needs.notes.insert(note.to_owned());
    }
    match needs.faults.is_empty() {
        true => Ok(needs),
        false => Err(needs.faults.join("; ")),
    }
}

fn name_of(crd: &CustomResourceDefinition) -> Result<&str, String> {
    crd.metadata.name.as_deref().ok_or_else(|| format!("the CRD of {:?} has no name", crd.spec.names.kind))
}

/// A converted CRD names its webhook from the start, so that no object is ever stored without its conversion. The operator
/// adds the `caBundle`.
fn crds(inputs: &Inputs<'_>) -> Result<Vec<Value>, String> {
    let mut by_name = BTreeMap::new();
    for crd in inputs.deploy.crds.iter().chain(inputs.crds) {
        let name = name_of(crd)?;
        let mut crd = CustomResourceDefinition { status: None, ..crd.clone() };
        let webhooks = inputs.webhooks.as_ref().filter(|webhooks| webhooks.converted.contains(name));
        if let Some(webhooks) = webhooks.filter(|_| crd.spec.versions.len() > 1) {
            crd.spec.conversion = Some(webhooks.conversion.clone());
        }
        by_name.insert(name, serde_json::to_value(crd).map_err(|error| format!("the CRD {name}: {error}"))?);
    }
    Ok(by_name.into_values().collect())
}

impl fmt::Display for Manifests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Derived from the operator's code. After a change to that, print it again.")?;
        // A YAML reader takes these characters for a line break, or refuses them.
        let is_unprintable =
            |c: char| c.is_control() || "\u{a0}\u{2028}\u{2029}\u{feff}\u{fffe}\u{ffff}".contains(c);
        self.notes.iter().try_for_each(|note| writeln!(f, "# {}", note.replace(is_unprintable, " ")))?;
        self.objects.iter().try_for_each(|object| {
            // By default the writer quotes what YAML 1.1, which kubectl reads, takes for no string: `on`, `0644`, `1e3`.
            let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
            writeln!(f, "---")?;
            serde_saphyr::to_fmt_writer_with_options(f, object, options).map_err(|_| fmt::Error)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_yaml_1_1_would_read_as_something_else_is_quoted() {
        let objects = vec![json!({"on": ["yes", "1e3", "0644", "12:30", "", "a\n---\nb"]})];
        let yaml = Manifests { notes: BTreeSet::new(), objects }.to_string();
        let expected = [
            r#""on":"#,
            r#"- "yes""#,
            r#"- "1e3""#,
            r#"- "0644""#,
            r#"- "12:30""#,
            r#"- """#,
            r#"- "a\n---\nb""#,
        ];
        assert_eq!(yaml.lines().skip(2).collect::<Vec<_>>(), expected);
    }
}
