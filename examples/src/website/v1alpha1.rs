//! The Website kind's first version. It has no Secret, and calls the replicas its size.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::api::{self as v1, WebsiteStatus};

/// The pages to serve, and how.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1alpha1", kind = "Website", namespaced, status = "WebsiteStatus")]
#[kube(doc = "Static pages, served by a Deployment behind a Service.")]
pub struct WebsiteSpec {
    /// An image that serves /usr/share/nginx/html on port 8080.
    pub image: String,
    /// How many pods to run. The default is 1.
    #[schemars(range(min = 0))]
    pub size: Option<i32>,
    /// The text of each file, by its name.
    #[serde(default)]
    pub pages: BTreeMap<String, String>,
}

impl From<Website> for v1::Website {
    fn from(Website { metadata, spec, status }: Website) -> Self {
        let WebsiteSpec { image, size, pages } = spec;
        Self {
            metadata,
            spec: v1::WebsiteSpec { image, replicas: size, pages, ..Default::default() },
            status,
        }
    }
}

/// The webhook keeps `secretName` and `teardown` for the way back.
impl From<v1::Website> for Website {
    fn from(v1::Website { metadata, spec, status }: v1::Website) -> Self {
        Self {
            metadata,
            spec: WebsiteSpec { image: spec.image, size: spec.replicas, pages: spec.pages },
            status,
        }
    }
}
