//! Computes the `inputs` annotation, which rolls a workload's Pods when a ConfigMap or a Secret changes.

use remuda_rest::Key;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    json,
    kind::{CONFIG_MAP, SECRET},
    set::Child,
};

/// A ConfigMap or a Secret that was given to `rolled_by`.
#[derive(Clone, PartialEq)]
pub(crate) struct Input {
    pub is_secret: bool,
    pub key: Key,
    /// The version of the object as it was given. `None` for a Secret that was not read from the cluster.
    pub version: Option<String>,
}

impl Input {
    /// The child of the set that this input is, if it is one. Pods can use only objects in their own namespace.
    pub fn among<'c>(&self, children: &'c [Child], workload: &Child) -> Option<&'c Child> {
        let kind = if self.is_secret { SECRET } else { CONFIG_MAP };
        let key = Key::new(self.key.namespace().or(workload.id.key.namespace()), self.key.name());
        children.iter().find(|child| child.kind() == kind && child.id.key == key)
    }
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
