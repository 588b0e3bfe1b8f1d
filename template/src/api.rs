//! The {{ kind }} kind.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use remuda_generic::condition::{Cond, has_conditions};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Every child is ready. Until then, the message says what is awaited or has failed.
pub const READY: Cond = Cond::new("Ready");

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "{{ group }}", version = "v1", kind = "{{ kind }}")]
#[kube(doc = "A text, which the operator keeps in a ConfigMap.")]
#[kube(namespaced, status = "{{ kind }}Status")]
#[serde(rename_all = "camelCase")]
pub struct {{ kind }}Spec {
    /// What to say. The default is Hello.
    pub text: Option<String>,
    /// A ConfigMap in this namespace, whose entries are added.
    pub entries_from: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct {{ kind }}Status {
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

has_conditions!({{ kind }}Status { conditions: Condition });

remuda_generic::api_group! {
    {{ kind | snake_case }}: {{ kind }} { status: {{ kind }}Status },
}
