//! The options of one desired object, and the `inputs` annotation, which rolls a workload's Pods when a ConfigMap or a
//! Secret changes.

use remuda_rest::Key;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::json;

/// How apply treats one child.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ChildOptions {
    pub is_created_once: bool,
    /// The child is left out while the server lacks its kind.
    pub is_optional: bool,
    /// The objects whose changes roll this workload.
    pub inputs: Vec<Input>,
}

/// A ConfigMap or a Secret that was given to `rolled_by`.
#[derive(Clone, PartialEq)]
pub(crate) struct Input {
    pub is_secret: bool,
    pub key: Key,
    /// The version of the object as it was given. `None` for a Secret that was not read from the cluster.
    pub version: Option<String>,
}

/// Text that changes when `object` does. With `by_metadata`, nothing of the object's content goes into it.
pub(crate) fn version_of(object: &Value, by_metadata: bool) -> Option<String> {
    if by_metadata {
        let version = object["metadata"]["resourceVersion"].as_str()?;
        return Some(format!("{}/{version}", json::meta(object, "uid")));
    }
    let entries = |map: &str| Some(&object[map]).filter(|entries| !json::is_empty(entries));
    Some(digest(&json::canonical(&json!([entries("data"), entries("binaryData")]))))
}

/// The annotation for inputs with these versions, in any order.
pub(crate) fn annotation(mut versions: Vec<(&str, String)>) -> String {
    versions.sort();
    digest(&json!(versions).to_string())
}

fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}
