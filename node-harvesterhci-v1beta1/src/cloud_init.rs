use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use remuda_generic::condition::{Cond, has_conditions};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A file, and the nodes that should have it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "node.harvesterhci.io", version = "v1beta1", kind = "CloudInit", shortname = "nci")]
#[kube(status = "CloudInitStatus", derive = "Default", derive = "PartialEq")]
#[kube(doc = "A cloud-init file that is kept on the selected nodes.")]
#[serde(default, rename_all = "camelCase")]
#[schemars(!default)]
pub struct CloudInitSpec {
    /// The labels that a node must have. With none, every node is selected.
    pub match_selector: BTreeMap<String, String>,
    /// The name of the file on each node.
    pub filename: String,
    /// The text of the file.
    pub contents: String,
    /// While true, nodes leave the file as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "bool")]
    pub paused: Option<bool>,
}

/// How far the file has spread.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CloudInitStatus {
    /// What each node reports, by its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "BTreeMap<String, Rollout>")]
    pub rollouts: Option<BTreeMap<String, Rollout>>,
}

/// The state of the file on one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rollout {
    /// The node's findings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "conditions_schema")]
    pub conditions: Option<Vec<Condition>>,
}

has_conditions!(Rollout { conditions: Condition });

impl Rollout {
    /// The selector matches the node.
    pub const APPLICABLE: Cond = Cond::new("Applicable");
    /// The node has the file.
    pub const PRESENT: Cond = Cond::new("Present");
    /// The node's file differs from the contents.
    pub const OUT_OF_SYNC: Cond = Cond::new("OutOfSync");
}

/// The schema that `k8s-openapi` has for a condition lacks the bounds that Kubernetes sets for one.
fn conditions_schema(_: &mut SchemaGenerator) -> Schema {
    let (label, word) = ("[a-z0-9]([-a-z0-9]*[a-z0-9])?", "(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])");
    json_schema!({
        "type": "array",
        "items": {
            "type": "object",
            "required": ["lastTransitionTime", "message", "reason", "status", "type"],
            "properties": {
                "type": {
                    "description": "The condition's name.",
                    "type": "string", "maxLength": 316, "pattern": format!(r"^({label}(\.{label})*/)?{word}$"),
                },
                "status": {"description": "Whether it holds.", "type": "string", "enum": ["True", "False", "Unknown"]},
                "reason": {
                    "description": "Why it has this status, for programs.",
                    "type": "string", "minLength": 1, "maxLength": 1024,
                    "pattern": "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$",
                },
                "message": {"description": "Why it has this status, for people.", "type": "string", "maxLength": 32768},
                "lastTransitionTime": {
                    "description": "When the status last changed.", "type": "string", "format": "date-time",
                },
                "observedGeneration": {
                    "description": "The generation that was judged.", "type": "integer", "format": "int64", "minimum": 0,
                },
            },
        },
    })
}
