//! The fields that the cluster, or a well-known injector, fills in when they are left blank. The merge leaves such a
//! value alone instead of resetting it on every pass.
//!
//! A field belongs here if an allocator, a controller of kube-controller-manager, an admission plugin that is on by
//! default, an autoscaler or a CA injector writes it.

use serde_json::Value;

use super::Difference;
use crate::{json, kind::GroupKind};

/// A line break in base64. Manifests use it as a placeholder where a CA bundle was once required.
const PLACEHOLDER_BUNDLE: &str = "Cg==";

#[derive(PartialEq)]
enum Filled {
    /// The value can never change once it is set, whoever set it.
    Once,
    /// Something supplies a value whenever the field is absent, empty or zero.
    WhileBlank,
    /// Something supplies a value only while the field is absent, because its zero has a meaning.
    WhileNull,
}

fn filled(kind: GroupKind<'_>, desired: &Value, path: &[&str]) -> Option<Filled> {
    let is_token = || desired["type"] == "kubernetes.io/service-account-token";
    let injected_by = |mark: &str| {
        let is_asked_for = json::annotation(desired, mark).or(json::label(desired, mark)) == Some("true");
        is_asked_for.then_some(Filled::WhileBlank)
    };
    match (kind.1, path) {
        ("PersistentVolumeClaim", ["spec", "volumeName"])
        | ("Pod", ["spec", "nodeName"])
        | ("Node", ["spec", "podCIDR" | "podCIDRs" | "providerID"]) => Some(Filled::Once),
        ("PersistentVolume", ["spec", "claimRef"] | ["spec", "claimRef", "uid" | "resourceVersion"])
        | ("Service", ["spec", "clusterIP" | "clusterIPs" | "ipFamilies" | "healthCheckNodePort"])
        | ("Service", ["spec", "ports", "nodePort"])
        | ("Namespace", ["spec", "finalizers"])
        | ("Pod", ["spec", "serviceAccountName" | "serviceAccount" | "priorityClassName"])
        | ("Job", ["spec", "selector"])
        | ("APIService", ["spec", "caBundle"])
        | (_, [.., "clientConfig", "caBundle"]) => Some(Filled::WhileBlank),
        ("ClusterRole", ["rules"]) if !desired["aggregationRule"].is_null() => Some(Filled::WhileBlank),
        ("Secret", ["data", "token" | "ca.crt" | "namespace"]) if is_token() => Some(Filled::WhileBlank),
        ("ConfigMap", ["data", "service-ca.crt"]) => injected_by("service.beta.openshift.io/inject-cabundle"),
        ("ConfigMap", ["data", "ca-bundle.crt"]) => {
            injected_by("config.openshift.io/inject-trusted-cabundle")
        }
        ("PersistentVolumeClaim", ["spec", "storageClassName" | "dataSource" | "dataSourceRef"])
        | ("Ingress", ["spec", "ingressClassName"])
        | (_, ["spec", "replicas"]) => Some(Filled::WhileNull),
        _ => None,
    }
}

/// Whether the live value was filled in where nothing is desired, and so stays.
///
/// If apply set the value itself and a blank is desired now, the value is removed, unless it can never change.
pub(super) fn stays(kind: GroupKind<'_>, desired: &Value, difference: &Difference) -> bool {
    let Some(filled) = filled(kind, desired, &difference.path.fields()) else { return false };
    let is_blank = |value: &Option<Value>| match value {
        None | Some(Value::Null) => true,
        Some(value) => filled != Filled::WhileNull && (json::is_zero(value) || value == PLACEHOLDER_BUNDLE),
    };
    // With neither a desired nor a recorded value, the field is being removed because it excludes a desired one.
    let is_displaced = difference.desired.is_none() && difference.recorded.is_none();
    difference.live.is_some()
        && !is_displaced
        && is_blank(&difference.desired)
        && (filled == Filled::Once || is_blank(&difference.recorded))
}
