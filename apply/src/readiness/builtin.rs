//! Readiness rules for the built-in kinds that run no Pods.
//!
//! A kind with no rule here is ready at once, because it may never get a status. An Ingress may never get an address, a
//! CronJob may not be due for a year, and a PodDisruptionBudget or a HorizontalPodAutoscaler often precedes its Pods.

use serde_json::Value;

use super::{
    Readiness,
    status::{condition, describe, explained, false_condition, is, true_condition},
};
use crate::{
    json::{self, items, text},
    kind::{CRD, GroupKind, NAMESPACE, PV, PVC, SERVICE, is_built_in},
};

/// `None` for a custom resource.
pub(super) fn evaluate(kind: GroupKind<'_>, object: &Value) -> Option<Readiness> {
    let phase = text(&object["status"]["phase"]);
    Some(match kind {
        SERVICE => service(object),
        PVC => pvc(object),
        CRD => match false_condition(object, "NamesAccepted") {
            Some(clash) => Readiness::Failed(describe(clash)),
            None => once_true(object, "Established"),
        },
        NAMESPACE if phase == "Terminating" => Readiness::InProgress("it is being deleted".to_owned()),
        PV if phase == "Failed" => Readiness::Failed(explained("its phase is Failed", &object["status"])),
        NAMESPACE | PV => Readiness::Ready,
        ("", "Node") => once_true(object, "Ready"),
        ("policy", "PodDisruptionBudget") => match false_condition(object, "DisruptionAllowed") {
            Some(broken) if broken["reason"] == "SyncFailed" => Readiness::InProgress(describe(broken)),
            _ => Readiness::Ready,
        },
        ("apiregistration.k8s.io", "APIService") => once_true(object, "Available"),
        ("certificates.k8s.io", "CertificateSigningRequest") => signing_request(object),
        // Such as a ServiceCIDR.
        (group, _) if is_built_in(group) && condition(object, "Ready").is_some() => {
            once_true(object, "Ready")
        }
        (group, _) if is_built_in(group) => Readiness::Ready,
        _ => return None,
    })
}

fn once_true(object: &Value, name: &str) -> Readiness {
    match condition(object, name) {
        Some(condition) if is(condition, true) => Readiness::Ready,
        Some(condition) => Readiness::InProgress(describe(condition)),
        None => Readiness::InProgress(format!("it has no condition {name} yet")),
    }
}

fn service(object: &Value) -> Readiness {
    let is_address = |entry: &Value| !text(&entry["ip"]).is_empty() || !text(&entry["hostname"]).is_empty();
    let has_address = items(&object["status"]["loadBalancer"]["ingress"]).iter().any(is_address);
    match object["spec"]["type"] == "LoadBalancer" && !has_address {
        true => Readiness::InProgress("its load balancer has no address yet".to_owned()),
        false => Readiness::Ready,
    }
}

fn pvc(object: &Value) -> Readiness {
    match text(&object["status"]["phase"]) {
        "Bound" => Readiness::Ready,
        "Lost" => Readiness::Failed("its volume is lost".to_owned()),
        _ if may_await_consumer(object) => {
            Readiness::InProgress("it is not bound yet, and may be waiting for a Pod to use it".to_owned())
        }
        _ => Readiness::InProgress("it is not bound yet".to_owned()),
    }
}

/// Whether a PVC has a StorageClass and its binding has not begun. The class may then be `WaitForFirstConsumer`, so
/// that no Pod may wait for the PVC. False if its deletion or its annotation decides its readiness.
pub(crate) fn may_await_consumer(pvc: &Value) -> bool {
    let has_begun = ["volume.kubernetes.io/selected-node", "volume.kubernetes.io/storage-provisioner"]
        .iter()
        .any(|key| json::annotation(pvc, key).is_some());
    matches!(text(&pvc["status"]["phase"]), "" | "Pending")
        && !text(&pvc["spec"]["storageClassName"]).is_empty()
        && text(&pvc["spec"]["volumeName"]).is_empty()
        && !has_begun
        && !json::is_terminating(pvc)
        && super::ready_when(pvc).is_none()
}

fn signing_request(object: &Value) -> Readiness {
    match true_condition(object, "Denied").or_else(|| true_condition(object, "Failed")) {
        Some(refusal) => Readiness::Failed(describe(refusal)),
        None if !object["status"]["certificate"].is_null() => Readiness::Ready,
        None if true_condition(object, "Approved").is_some() => {
            Readiness::InProgress("it is not signed yet".to_owned())
        }
        None => Readiness::InProgress("it is not approved yet".to_owned()),
    }
}
