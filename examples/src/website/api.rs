//! The Website kind.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use remuda_generic::condition::{Cond, has_conditions};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The children match the spec.
pub const APPLIED: Cond = Cond::new("Applied");
/// The Secret that the spec names exists. Absent if it names none.
pub const SECRET_FOUND: Cond = Cond::new("SecretFound");
/// Every child is ready. Until then, its message says what is awaited.
pub const AVAILABLE: Cond = Cond::new("Available");

/// The pages to serve, and how.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Website", namespaced, status = "WebsiteStatus")]
#[kube(doc = "Static pages, served by a Deployment behind a Service.")]
#[kube(printcolumn(
    name = "Available",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Available\")].status"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct WebsiteSpec {
    /// An image that serves /usr/share/nginx/html on port 8080.
    pub image: String,
    /// How many pods to run. The default is 1.
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
    /// The text of each file, by its name.
    #[serde(default)]
    pub pages: BTreeMap<String, String>,
    /// A Secret in this namespace whose entries become environment variables. The pods roll when it changes.
    pub secret_name: Option<String>,
    /// A command that runs in the image when the Website is deleted. The pages are served until it succeeds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub teardown: Option<Vec<String>>,
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WebsiteStatus {
    /// Applied, SecretFound and Available.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// The UID and resourceVersion of the Secret that the pods were last rolled for.
    pub secret_version: Option<String>,
}

has_conditions!(WebsiteStatus { conditions: Condition });

remuda_generic::api_group! {
    website: Website { status: WebsiteStatus },
}

impl Website {
    /// The Secret that the spec names. An empty name is none.
    pub fn secret_name(&self) -> Option<&str> {
        self.spec.secret_name.as_deref().filter(|name| !name.is_empty())
    }
}
