//! Decides whether a live value equals a desired one, allowing for how the API server normalises what it stores.
//!
//! The tables cover the common `omitempty` fields, quantities and defaults of Kubernetes' Go types. A missing entry
//! costs a child one more patch, which writes the `altered` annotation. A wrong entry would hide drift, so a field
//! whose zero has a meaning, such as `replicas` or `automountServiceAccountToken`, must never be listed.

use serde_json::Value;

use crate::json::{self, Object};
use crate::quantity;

/// Maps whose keys the user chooses, so that a key's name says nothing about the type of its value.
const TEXT_MAPS: [&str; 11] = [
    "annotations",
    "binaryData",
    "data",
    "labels",
    "matchLabels",
    "nodeSelector",
    "options",
    "parameters",
    "unverifiedUserAnnotations",
    "userAnnotations",
    "volumeAttributes",
];
const QUANTITY_MAPS: [&str; 11] = [
    "capacity",
    "default",
    "defaultRequest",
    "hard",
    "limits",
    "max",
    "maxLimitRequestRatio",
    "min",
    "overhead",
    "podFixed",
    "requests",
];

/// Whether the server stores `desired` as `live`, in the field `name` inside `parent`. Null means absent.
pub(super) fn is_stored_as(built_in: bool, parent: &str, name: &str, desired: &Value, live: &Value) -> bool {
    let typed = |parent: &str| built_in && parent != "selector" && !TEXT_MAPS.contains(&parent);
    match (desired, live) {
        (Value::Object(ours), Value::Object(theirs)) => {
            let is_set = |key: &String| ours.get(key).is_some_and(|value| !value.is_null());
            let unset = |key: &str, value: &Value| value.is_null() || typed(name) && is_default(key, value);
            ours.iter()
                .all(|(key, value)| value.is_null() || is_stored_as(built_in, name, key, value, &live[key]))
                && theirs.iter().all(|(key, value)| is_set(key) || unset(key, value))
        }
        (Value::Array(ours), Value::Array(theirs)) => {
            let is_same = |(ours, theirs)| is_stored_as(built_in, parent, name, ours, theirs);
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_same)
        }
        _ if desired == live => true,
        (Value::Number(ours), Value::Number(theirs)) => {
            (ours.is_f64() || theirs.is_f64()) && ours.as_f64() == theirs.as_f64()
        }
        _ if !typed(parent) => false,
        (_, Value::Null) => is_omitted(parent, name, desired),
        _ => is_quantity(parent, name) && quantity::same(desired, live),
    }
}

fn is_quantity(parent: &str, name: &str) -> bool {
    QUANTITY_MAPS.contains(&parent)
        || matches!((parent, name), (_, "sizeLimit" | "divisor" | "averageValue") | ("target", "value"))
}

/// Whether the server leaves the field out when it has this value.
fn is_omitted(parent: &str, name: &str, value: &Value) -> bool {
    match (parent, name) {
        // In a CRD's schema, an empty default is a value.
        ("default", _) | (_, "default") => false,
        _ if value.as_array().is_some_and(Vec::is_empty) => true,
        ("subjects", "apiGroup") | ("tolerations", "key" | "effect") => value == "",
        ("volumeMounts" | "persistentVolumeClaim", "readOnly") => *value == false,
        (_, "value" | "subPath" | "workingDir" | "medium") => value == "",
        (_, "priorityClassName" | "serviceAccountName") => value == "",
        (_, "hostNetwork" | "hostPID" | "hostIPC" | "stdin" | "tty") => *value == false,
        (_, "paused" | "publishNotReadyAddresses") => *value == false,
        (_, "initialDelaySeconds" | "minReadySeconds" | "hostPort") => *value == 0,
        _ if TEXT_MAPS.contains(&name) || QUANTITY_MAPS.contains(&name) => {
            value.as_object().is_some_and(Object::is_empty)
        }
        _ => false,
    }
}

/// Whether the server gives the field this value when it is not set.
pub(super) fn is_default(name: &str, value: &Value) -> bool {
    match (name, value.as_str()) {
        ("metadata" | "resources" | "spec" | "strategy" | "updateStrategy", None) => json::is_empty(value),
        ("status", None) => {
            value.as_object().is_some_and(|status| status.len() == 1) && value["phase"] == "Pending"
        }
        ("protocol", Some("TCP"))
        | ("apiGroup", Some("rbac.authorization.k8s.io"))
        | ("apiVersion", Some("v1"))
        | ("kind", Some("PersistentVolumeClaim"))
        | ("volumeMode", Some("Filesystem"))
        | ("divisor", Some("0"))
        | ("scope", Some("*")) => true,
        _ => false,
    }
}
