//! Computes how much ResourceQuota is free and how much an object uses, to tell whether deleting undesired objects
//! would make room for a desired one. Amounts are in billionths of a unit.

use remuda_rest::{__private::exceeded_quota, Error, ResourceType};
use serde_json::Value;

use crate::{
    json,
    kind::{Kinded, POD, PVC, SERVICE},
    quantity,
};

const ONE: i128 = 1_000_000_000;
const STORAGE_CLASS_INFIX: &str = ".storageclass.storage.k8s.io/";

/// One resource of one quota.
pub(crate) struct QuotaLimit {
    pub name: String,
    /// Negative if more is in use than is allowed.
    pub free: i128,
    /// How much the refused object requests, if the server's refusal says so.
    pub requested: Option<i128>,
}

/// The server checks quota last, so an object that is refused for quota is otherwise valid.
pub(crate) fn is_exceeded(refusal: &Error) -> bool {
    exceeded(refusal).is_some()
}

/// The limits that `object` must meet. The `refusal` names only one quota, so the other limits come from the
/// namespace's `quotas`. If those cannot be read, every resource that the object uses is assumed to have nothing free.
pub(crate) fn limits(
    resource: &ResourceType,
    object: &Value,
    refusal: &Error,
    quotas: Option<&[Value]>,
) -> Vec<QuotaLimit> {
    let mut limits = exceeded(refusal).unwrap_or_default();
    let Some(quotas) = quotas else {
        let mut unknown = sized_resources(object);
        unknown.retain(|name| {
            usage(resource, object, name) > 0 && limits.iter().all(|limit| limit.name != *name)
        });
        limits.extend(unknown.into_iter().map(|name| QuotaLimit { name, free: 0, requested: None }));
        return limits;
    };
    // Only the server can tell whether a quota's scopes cover an object.
    let is_unscoped =
        |quota: &&Value| quota["spec"]["scopes"].is_null() && quota["spec"]["scopeSelector"].is_null();
    for status in quotas.iter().filter(is_unscoped).map(|quota| &quota["status"]) {
        for (name, hard) in json::fields(&status["hard"]) {
            let free =
                quantity::amount(hard).unwrap_or(0) - quantity::amount(&status["used"][name]).unwrap_or(0);
            limits.push(QuotaLimit { name: name.clone(), free, requested: None });
        }
    }
    limits
}

fn exceeded(refusal: &Error) -> Option<Vec<QuotaLimit>> {
    let limits = exceeded_quota(refusal.status()?)?.into_iter().map(|quota| {
        let free = quantity::nanos(quota.limit)? - quantity::nanos(quota.used)?;
        let requested = Some(quantity::nanos(quota.requested)?);
        Some(QuotaLimit { name: quota.resource.to_owned(), free, requested })
    });
    limits.collect()
}

/// The quota resources of which two objects of one kind may use different amounts.
fn sized_resources(object: &Value) -> Vec<String> {
    let spec = &object["spec"];
    let mut names =
        ["services.loadbalancers", "services.nodeports", "requests.storage"].map(str::to_owned).to_vec();
    let class = spec["storageClassName"].as_str();
    names.extend(class.map(|class| format!("{class}{STORAGE_CLASS_INFIX}requests.storage")));
    for container in json::items(&spec["containers"]) {
        for side in ["requests", "limits"] {
            let resources = json::fields(&container["resources"][side]);
            names.extend(resources.map(|(name, _)| format!("{side}.{name}")));
        }
    }
    names
}

/// How much of the quota resource `name` the object uses.
pub(super) fn usage(resource: &ResourceType, object: &Value, name: &str) -> i128 {
    let api = resource.api();
    let spec = &object["spec"];
    let counted = name.strip_prefix("count/").unwrap_or(name);
    let (class, name_without_class) = name.split_once(STORAGE_CLASS_INFIX).unwrap_or(("", name));
    let in_class = class.is_empty() || spec["storageClassName"] == class;
    match (resource.group_kind(), name_without_class) {
        (POD, _) if matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) => {
            ONE * i128::from(name == "count/pods")
        }
        _ if counted.split_once('.').unwrap_or((counted, "")) == (&api.plural, &api.group) => ONE,
        (SERVICE, "services.loadbalancers") => ONE * i128::from(spec["type"] == "LoadBalancer"),
        (SERVICE, "services.nodeports") => {
            let ports = json::items(&spec["ports"]).iter();
            let allocates = spec["type"] == "NodePort"
                || spec["type"] == "LoadBalancer" && spec["allocateLoadBalancerNodePorts"] != false;
            ports.filter(|port| allocates || port["nodePort"].is_number()).map(|_| ONE).sum()
        }
        (PVC, "persistentvolumeclaims") if in_class => ONE,
        (PVC, "requests.storage") if in_class => {
            quantity::amount(&spec["resources"]["requests"]["storage"]).unwrap_or(0)
        }
        (POD, _) => {
            let (side, name) = match name.split_once('.') {
                Some((side @ ("requests" | "limits"), name)) => (side, name),
                _ => ("requests", name),
            };
            let containers = json::items(&spec["containers"]).iter();
            containers.filter_map(|container| quantity::amount(&container["resources"][side][name])).sum()
        }
        _ => 0,
    }
}
