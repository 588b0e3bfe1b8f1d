//! Compares stored objects, apart from what the server allocates.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::apply::wrangler::{items, remove, text};

/// `stored` without what differs between two creates of `manifest`.
pub fn comparable(stored: &Value, manifest: &Value) -> Value {
    // A Job has its UID in its selector and labels.
    let mut object: Value =
        serde_json::from_str(&stored.to_string().replace(text(&stored["metadata"]["uid"]), "<uid>")).unwrap();
    remove(&mut object, "", &["status"]);
    let own = ["namespace", "resourceVersion", "creationTimestamp", "generation", "managedFields"];
    remove(&mut object, "/metadata", &own);
    for map in ["labels", "annotations"] {
        let mut entries = object["metadata"][map].as_object().cloned().unwrap_or_default();
        entries.retain(|key, _| !key.starts_with("objectset.rio.cattle.io/"));
        entries.remove("deprecated.daemonset.template.generation");
        object["metadata"][map] = entries.into();
    }
    if object["kind"] == "Service" {
        hide_allocations(&mut object["spec"], &manifest["spec"]);
    }
    object
}

/// An address or a node port that the manifest fixes stays in view.
fn hide_allocations(spec: &mut Value, desired: &Value) {
    let hide = |stored: Option<&mut Value>, desired: &Value| {
        if let Some(stored) =
            stored.filter(|stored| **stored != "None" && (desired.is_null() || desired == ""))
        {
            *stored = json!("<allocated>");
        }
    };
    hide(spec.get_mut("clusterIP"), &desired["clusterIP"]);
    hide(spec.pointer_mut("/clusterIPs/0"), &desired["clusterIP"]);
    hide(spec.get_mut("healthCheckNodePort"), &desired["healthCheckNodePort"]);
    for (index, port) in items(&desired["ports"]).iter().enumerate() {
        hide(spec.pointer_mut(&format!("/ports/{index}/nodePort")), &port["nodePort"]);
    }
}

/// Each path, without list indexes, at which the two differ, and how.
pub fn differences(path: &str, found: &Value, expected: &Value) -> Vec<(String, String)> {
    let names = |list: &[Value]| list.iter().map(|item| item["name"].clone()).collect::<Value>();
    match (found, expected) {
        _ if found == expected => Vec::new(),
        (Value::Object(left), Value::Object(right)) => {
            let fields: BTreeSet<_> = left.keys().chain(right.keys()).collect();
            let compare =
                |field: &String| differences(&format!("{path}.{field}"), &found[field], &expected[field]);
            fields.into_iter().flat_map(compare).collect()
        }
        (Value::Array(left), Value::Array(right)) if names(left) == names(right) => {
            let pairs = left.iter().zip(right);
            pairs.flat_map(|(found, expected)| differences(&format!("{path}[]"), found, expected)).collect()
        }
        (Value::Array(left), Value::Array(right)) if left.iter().any(|item| item["name"].is_string()) => {
            vec![(path.to_owned(), format!("has {}, not {}", names(left), names(right)))]
        }
        _ => vec![(path.to_owned(), format!("is {found}, not {expected}"))],
    }
}
