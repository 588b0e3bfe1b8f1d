//! The fields of built-in kinds that exclude each other, such as `value` and `valueFrom`. When one is desired, the
//! merge must remove the others from the live object, or the server would refuse the patch.
//!
//! Volumes, resource claims and update strategies are handled as [unions](super::shape::MergeRule::Union) instead, and
//! a list that is replaced whole needs no entry. The tables follow the server's validation, which OpenAPI does not
//! publish. The `transitions` tests check the entries for workloads and Services against a real server.

use serde_json::Value;

use crate::json::Object;

/// Each row has the names of a map or of its list, and the fields in that map of which at most one may be set.
const EXCLUSIVE: &[(&[&str], &[&str])] = &[
    (&["env"], &["value", "valueFrom"]),
    (&["valueFrom"], &["configMapKeyRef", "fieldRef", "fileKeyRef", "resourceFieldRef", "secretKeyRef"]),
    (&["livenessProbe", "readinessProbe", "startupProbe"], &["exec", "grpc", "httpGet", "tcpSocket"]),
    (&["postStart", "preStop"], &["exec", "httpGet", "sleep", "tcpSocket"]),
    (&["volumeMounts"], &["subPath", "subPathExpr"]),
    (&["fc"], &["targetWWNs", "wwids"]),
    (&["flocker"], &["datasetName", "datasetUUID"]),
    (&["defaultBackend"], &["resource", "service"]),
    (&["port"], &["name", "number"]),
    (&["clientConfig"], &["service", "url"]),
    (&["paramRef"], &["name", "selector"]),
    (&["spec"], &["maxUnavailable", "minAvailable"]),
    (&["spec"], &["evictionResponders", "schedulingGroup"]),
    (&["spec"], &["allNodes", "nodeName", "nodeSelector", "perDeviceNodeSelection"]),
];

/// The last row of [`EXCLUSIVE`] holds only for this kind. A Pod may have both `nodeName` and `nodeSelector`.
const CHOOSES_NODES: &str = "ResourceSlice";

/// Fields that depend on a discriminator such as `type`. Each row has the names of a map or of its list, the field, its
/// discriminator, and the values of the discriminator that allow the field.
const DEPENDENT: &[(&[&str], &str, &str, &[&str])] = &[
    (&["seccompProfile", "appArmorProfile"], "localhostProfile", "type", &["Localhost"]),
    (&["topologySpreadConstraints"], "minDomains", "whenUnsatisfiable", &["DoNotSchedule"]),
    (&["volumeMounts"], "recursiveReadOnly", "readOnly", &["true"]),
    (&["spec"], "hostnameOverride", "hostNetwork", &["false"]),
    (&["spec"], "hostnameOverride", "setHostnameAsFQDN", &["false"]),
    (&["spec"], "externalName", "type", &["ExternalName"]),
    (&["spec"], "loadBalancerClass", "type", &["LoadBalancer"]),
    (&["spec"], "loadBalancerSourceRanges", "type", &["LoadBalancer"]),
    (&["spec"], "allocateLoadBalancerNodePorts", "type", &["LoadBalancer"]),
    (&["spec"], "sessionAffinityConfig", "sessionAffinity", &["ClientIP"]),
    (&["spec"], "caBundle", "insecureSkipTLSVerify", &["false"]),
    (&["spec"], "limited", "type", &["Limited"]),
    (&["spec"], "exempt", "type", &["Exempt"]),
    (&["limitResponse"], "queuing", "type", &["Queue"]),
    (&["conversion"], "webhook", "strategy", &["Webhook"]),
    (&["parameters"], "namespace", "scope", &["Namespace"]),
];

/// The fields of `live` that are not desired, and that conflict with desired fields. `within` is the map's name.
///
/// The server never stores two exclusive fields together, so those are always checked. It may store a dependent field
/// that its discriminator rules out, so such a field is removed only if the map `changes` anyway.
pub(super) fn displaced(
    kind: &str,
    within: &str,
    record: Option<&Object>,
    desired: &Object,
    live: &Object,
    changes: bool,
) -> Vec<&'static str> {
    let is_desired = |name: &str| desired.get(name).is_some_and(|value| !value.is_null());
    let mut displaced = Vec::new();
    for (_, fields) in EXCLUSIVE.iter().filter(|(names, _)| names.contains(&within)) {
        let applies = !fields.contains(&"nodeName") || kind == CHOOSES_NODES;
        if applies && fields.iter().any(|name| is_desired(name)) {
            displaced.extend(*fields);
        }
    }
    let dependent = DEPENDENT.iter().filter(|(names, ..)| changes && names.contains(&within));
    for &(_, field, discriminator, values) in dependent {
        let ruled_out = live.get(discriminator).is_some_and(|value| !allows(values, value));
        // An absent discriminator is false, or defaults to a value that allows none of these fields.
        let was_dropped = !live.contains_key(discriminator)
            && record.is_some_and(|record| record.contains_key(discriminator));
        if ruled_out && is_desired(discriminator) || was_dropped && !allows(values, &Value::Bool(false)) {
            displaced.push(field);
        } else if ruled_out && desired.get(field).is_some_and(|value| !crate::json::is_zero(value)) {
            displaced.push(discriminator);
        }
    }
    displaced.retain(|name| !is_desired(name) && live.contains_key(*name));
    displaced
}

fn allows(values: &[&str], discriminator: &Value) -> bool {
    match discriminator {
        Value::Bool(flag) => values.contains(&if *flag { "true" } else { "false" }),
        other => other.as_str().is_none_or(|text| text.is_empty() || values.contains(&text)),
    }
}
