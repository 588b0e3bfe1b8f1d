//! A custom resource, which is both a workload to cache and the parent in the operator scenario.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{CustomResource, ResourceExt, api::ObjectMeta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The suffixes of the children's names.
const PARTS: [&str; 3] = ["config", "routes", "limits"];

/// A service, as a platform team might describe one.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "bench.example.com", version = "v1", kind = "Widget", namespaced, status = "WidgetStatus")]
#[kube(doc = "A service")]
pub struct WidgetSpec {
    /// What it runs.
    pub image: String,
    /// How many of it.
    pub replicas: u32,
    /// Its configuration.
    pub settings: BTreeMap<String, String>,
    /// The ways to it.
    pub routes: Vec<Route>,
}

/// A way to a service.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Route {
    host: String,
    path: String,
    port: u16,
}

/// What the operator has done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WidgetStatus {
    observed_generation: i64,
    children: usize,
    phase: String,
}

impl Widget {
    /// The ConfigMaps that it wants.
    pub fn children(&self) -> [ConfigMap; 3] {
        PARTS.map(|part| {
            let name = Some(format!("{}-{part}", self.name_any()));
            let data = [
                ("part".into(), part.into()),
                ("image".into(), self.spec.image.clone()),
                ("replicas".into(), self.spec.replicas.to_string()),
            ];
            let metadata = ObjectMeta { name, namespace: self.namespace(), ..ObjectMeta::default() };
            ConfigMap { metadata, data: Some(data.into()), ..ConfigMap::default() }
        })
    }

    /// Its status once it has its children.
    pub fn converged(&self) -> WidgetStatus {
        let observed_generation = self.metadata.generation.unwrap_or_default();
        WidgetStatus { observed_generation, children: PARTS.len(), phase: "Ready".into() }
    }
}
