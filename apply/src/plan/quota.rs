//! How much quota there is, and how much an object takes. Amounts are in billionths.

use remuda_rest::{__private::exceeded_quota, Error, ResourceType};
use serde_json::Value;

use crate::{
    diff::quantity,
    kind::{Kinded, SERVICE},
};

const ONE: i128 = 1_000_000_000;
const OF_CLASS: &str = ".storageclass.storage.k8s.io/";

/// One resource of one quota.
pub(crate) struct Limit {
    pub name: String,
    /// Negative if more is in use than is allowed.
    pub free: i128,
    /// What the server says that the object takes.
    pub requested: Option<i128>,
}

/// Quota is the last thing that the server checks, so an object that it refuses is otherwise valid.
pub(crate) fn is_exceeded(refusal: &Error) -> bool {
    exceeded(refusal).is_some()
}

/// The limits that `object` must meet. The `refusal` names those of only one quota, so the others come from the namespace's
/// `quotas`. If those cannot be read, nothing is taken to be free of what the object's kind may be limited by.
pub(crate) fn limits(
    resource: &ResourceType,
    object: &Value,
    refusal: &Error,
    quotas: Option<&[Value]>,
) -> Vec<Limit> {
    let mut limits = exceeded(refusal).unwrap_or_default();
    let Some(quotas) = quotas else {
        let mut unknown = sized_resources(object);
        unknown.retain(|name| {
            usage(resource, object, name) > 0 && limits.iter().all(|limit| limit.name != *name)
        });
        limits.extend(unknown.into_iter().map(|name| Limit { name, free: 0, requested: None }));
        return limits;
    };
    // Whether a scope covers an object is for the server to say.
    let is_unscoped =
        |quota: &&Value| quota["spec"]["scopes"].is_null() && quota["spec"]["scopeSelector"].is_null();
    for status in quotas.iter().filter(is_unscoped).map(|quota| &quota["status"]) {
        for (name, hard) in status["hard"].as_object().into_iter().flatten() {
            let free =
                quantity::amount(hard).unwrap_or(0) - quantity::amount(&status["used"][name]).unwrap_or(0);
            limits.push(Limit { name: name.clone(), free, requested: None });
        }
    }
    limits
}

fn exceeded(refusal: &Error) -> Option<Vec<Limit>> {
    let limits = exceeded_quota(refusal.status()?)?.into_iter().map(|quota| {
        let free = quantity::nanos(quota.limit)? - quantity::nanos(quota.used)?;
        Some(Limit {
            name: quota.resource.to_owned(),
            free,
            requested: Some(quantity::nanos(quota.requested)?),
        })
    });
    limits.collect()
}

/// The resources of which two objects of one kind may take different amounts.
fn sized_resources(object: &Value) -> Vec<String> {
    let spec = &object["spec"];
    let mut names =
        ["services.loadbalancers", "services.nodeports", "requests.storage"].map(str::to_owned).to_vec();
    names.extend(spec["storageClassName"].as_str().map(|class| format!("{class}{OF_CLASS}requests.storage")));
    for container in spec["containers"].as_array().into_iter().flatten() {
        for side in ["requests", "limits"] {
            let resources = container["resources"][side].as_object().into_iter().flatten();
            names.extend(resources.map(|(name, _)| format!("{side}.{name}")));
        }
    }
    names
}

/// How much of the quota's resource `name` the object takes.
pub(super) fn usage(resource: &ResourceType, object: &Value, name: &str) -> i128 {
    let api = resource.api();
    let spec = &object["spec"];
    let counted = name.strip_prefix("count/").unwrap_or(name);
    let (class, of_class) = name.split_once(OF_CLASS).unwrap_or(("", name));
    let in_class = class.is_empty() || spec["storageClassName"] == class;
    match (resource.group_kind(), of_class) {
        (("", "Pod"), _) if matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) => {
            ONE * i128::from(name == "count/pods")
        }
        _ if counted.split_once('.').unwrap_or((counted, "")) == (&api.plural, &api.group) => ONE,
        (SERVICE, "services.loadbalancers") => ONE * i128::from(spec["type"] == "LoadBalancer"),
        (SERVICE, "services.nodeports") => {
            let ports = spec["ports"].as_array().into_iter().flatten();
            let allocates = spec["type"] == "NodePort"
                || spec["type"] == "LoadBalancer" && spec["allocateLoadBalancerNodePorts"] != false;
            ports.filter(|port| allocates || port["nodePort"].is_number()).map(|_| ONE).sum()
        }
        (("", "PersistentVolumeClaim"), "persistentvolumeclaims") if in_class => ONE,
        (("", "PersistentVolumeClaim"), "requests.storage") if in_class => {
            quantity::amount(&spec["resources"]["requests"]["storage"]).unwrap_or(0)
        }
        (("", "Pod"), _) => {
            let (side, name) = match name.split_once('.') {
                Some((side @ ("requests" | "limits"), name)) => (side, name),
                _ => ("requests", name),
            };
            let containers = spec["containers"].as_array().into_iter().flatten();
            containers.filter_map(|container| quantity::amount(&container["resources"][side][name])).sum()
        }
        _ => 0,
    }
}
