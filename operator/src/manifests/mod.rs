//! Derives an operator's Kubernetes manifests from its registered handlers and settings. They can be changed, printed as
//! YAML, or written as a Helm chart.
//!
//! The same program and settings give the same text. Each object comes after the objects that it needs.

mod chart;
mod deploy;
mod network;
mod objects;
mod roles;
mod workload;

use std::collections::{BTreeMap, BTreeSet};

pub use deploy::Deploy;
use k8s_openapi::{
    api::{
        authentication::v1::TokenReview, authorization::v1::SubjectAccessReview, coordination::v1::Lease,
        core::v1::Secret,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
pub use objects::Manifests;
use remuda_generic::{
    __private::{Needs, gather_needs},
    Key, Permission, SharedControllerFactory, Verb,
};
use serde_json::{Value, json};

use crate::{Clusters, LeaderElection, Sharding, crds::key_conditions, webhooks::Outline};

/// Every cluster has these namespaces. They are not printed, so that deleting the manifests does not try to delete
/// them.
const BUILT_IN_NAMESPACES: [&str; 4] = ["default", "kube-node-lease", "kube-public", "kube-system"];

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

impl Inputs<'_> {
    /// The Lease of the election, or of the shards.
    fn lease(&self) -> Option<&Key> {
        self.election.or(self.sharding.map(|sharding| &sharding.0)).map(|election| &election.lease)
    }

    fn authorizes_scrapes(&self) -> bool {
        self.metrics.as_ref().is_some_and(|metrics| metrics.is_authorized)
    }
}

/// What a chart must know about the operator, and the objects do not show.
#[derive(Debug, Clone, PartialEq, Eq)]
struct ChartInputs {
    has_lease: bool,
    /// The names of the CRDs that the operator installs when it starts.
    installed_crds: BTreeSet<String>,
    /// What the running program uses in its own namespace: each resource, with the object's name if there is one.
    own_objects: BTreeSet<(String, Option<String>)>,
    metrics_have_tls: bool,
    /// The Secret with the metrics' certificate, unless the operator makes its own.
    metrics_secret: Option<String>,
    authorizes_scrapes: bool,
    /// The objects that a value of the chart can turn on, or why the operator cannot run in a pod.
    optional: Result<OptionalObjects, String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct OptionalObjects {
    metrics_service: Value,
    network_policy: Value,
}

pub(crate) fn make(inputs: &Inputs<'_>) -> Result<Manifests, String> {
    let deploy = inputs.deploy;
    let needs = needs_of(inputs)?;
    let crds = shipped_crds(deploy.crds.iter().chain(inputs.crds), inputs.webhooks.as_ref())?;
    let mut objects = Vec::new();
    if !BUILT_IN_NAMESPACES.contains(&&*deploy.namespace) {
        objects
            .push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": deploy.namespace}}));
    }
    for crd in &crds {
        objects.push(objects::encode(crd)?);
    }
    let metadata = json!({"name": deploy.name, "namespace": deploy.namespace});
    objects.push(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    objects.extend(roles::with_bindings(&needs, deploy));
    objects.extend(inputs.webhooks.iter().flat_map(|webhooks| roles::for_webhooks(&webhooks.name, deploy)));
    objects.extend(roles::for_users(&crds, deploy));
    objects.extend(inputs.authorizes_scrapes().then(|| roles::for_scrapers(deploy)));
    objects.extend(network::services(inputs)?);
    if deploy.has_network_policy {
        objects.push(network::policy(&network::pod_ports(inputs)?, deploy));
    }

    // A chart takes its image from a value, so the Deployment is also made without one, if the settings allow that.
    let mut notes = needs.notes.clone();
    let optional = network::pod_ports(inputs).and_then(|ports| {
        objects.extend(workload::objects(inputs, &ports, &mut notes)?);
        let metrics_service =
            network::metrics_service(ports.metrics.unwrap_or(ports.http), ports.scraped(), deploy);
        Ok(OptionalObjects { metrics_service, network_policy: network::policy(&ports, deploy) })
    });
    if let (Err(why), Some(_)) = (&optional, &deploy.image) {
        return Err(why.clone());
    }
    let chart = ChartInputs {
        has_lease: inputs.lease().is_some(),
        installed_crds: inputs.crds.iter().filter_map(|crd| crd.metadata.name.clone()).collect(),
        own_objects: own_objects(inputs, &needs),
        metrics_have_tls: inputs.metrics.as_ref().is_some_and(|metrics| metrics.has_tls),
        metrics_secret: workload::metrics_secret(inputs),
        authorizes_scrapes: inputs.authorizes_scrapes(),
        optional,
    };
    Manifests::new(deploy, notes, objects, chart)
}

/// The roles show most of these. But a permission for the whole cluster hides one for a single object, and no role names
/// the webhooks' Service.
fn own_objects(inputs: &Inputs<'_>, needs: &Needs) -> BTreeSet<(String, Option<String>)> {
    let own = Some(&*inputs.deploy.namespace);
    let mut of_webhooks = gather_needs(&SharedControllerFactory::builder().offline(), &[]);
    for (needs, webhooks) in of_webhooks.iter_mut().zip(&inputs.webhooks) {
        webhooks.permissions.iter().for_each(|permission| needs.add(permission.clone()));
    }
    let grants = needs.grants().chain(of_webhooks.iter().flat_map(Needs::grants));
    let mut objects: BTreeSet<_> = grants
        .filter(|grant| grant.namespace.as_deref() == own)
        .map(|grant| (grant.resource.split('/').next().unwrap_or_default().to_owned(), grant.name.clone()))
        .collect();
    let service = inputs.webhooks.as_ref().and_then(|webhooks| webhooks.service.as_ref());
    for (resource, key) in [("leases", inputs.lease()), ("services", service.map(|(key, _)| key))] {
        let name = key.filter(|key| key.namespace() == own).map(|key| key.name().to_owned());
        objects.extend(name.map(|name| (resource.to_owned(), Some(name))));
    }
    if inputs.sharding.is_some() && inputs.lease().and_then(Key::namespace) == own {
        // The replicas' Leases are in the namespace of the one that is named.
        objects.remove(&("leases".to_owned(), None));
    }
    if inputs.clusters.and_then(Clusters::secrets_namespace) == own {
        objects.insert(("secrets".to_owned(), None));
    }
    objects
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
    if inputs.authorizes_scrapes() {
        needs.add(Permission::on::<TokenReview>([Verb::Create]));
        needs.add(Permission::on::<SubjectAccessReview>([Verb::Create]));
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

/// Each CRD is as the operator would install it. A converted CRD names its webhook from the start, so that no
/// object is ever stored without its conversion. The operator adds the `caBundle`.
pub(crate) fn shipped_crds<'a>(
    given: impl Iterator<Item = &'a CustomResourceDefinition>,
    webhooks: Option<&Outline>,
) -> Result<Vec<CustomResourceDefinition>, String> {
    let mut by_name = BTreeMap::new();
    for crd in given {
        let name = name_of(crd)?;
        let mut crd = CustomResourceDefinition { status: None, ..crd.clone() };
        key_conditions(&mut crd);
        let webhooks = webhooks.filter(|webhooks| webhooks.converted.contains(name));
        if let Some(webhooks) = webhooks.filter(|_| crd.spec.versions.len() > 1) {
            crd.spec.conversion = Some(webhooks.conversion.clone());
        }
        by_name.insert(name, crd);
    }
    Ok(by_name.into_values().collect())
}
