//! Custom kinds for the controller tests: a namespaced Widget and a cluster-scoped Gadget.
//!
//! Their CRDs accept anything, so a test can store what the Rust types do not expect.

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{CustomResource, CustomResourceExt};
use remuda_generic::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{controllers::from_json, support::env};

pub const READY: Cond = Cond::new("Ready");

#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "toys.remuda.test", version = "v1", kind = "Widget", namespaced)]
#[kube(status = "ToyStatus", schema = "disabled", derive = "PartialEq")]
pub struct WidgetSpec {
    pub size: u8,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Part>,
}

#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "toys.remuda.test", version = "v1", kind = "Gadget")]
#[kube(status = "ToyStatus", schema = "disabled", derive = "PartialEq")]
pub struct GadgetSpec {
    pub size: u8,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    pub count: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ToyStatus {
    pub size: u8,
    pub note: String,
    pub conditions: Vec<Condition>,
}

remuda_generic::condition::has_conditions!(ToyStatus { conditions: Condition });

remuda_generic::api_group! {
    widget: Widget { status: ToyStatus },
    gadget: Gadget { status: ToyStatus },
}

pub fn lenient(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let anything =
        json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    crd.spec.versions[0].schema = Some(from_json(anything));
    crd
}

/// A fresh namespace on the shared server, which then has the CRDs.
pub async fn namespace() -> String {
    env().await.install_crds([Widget::crd(), Gadget::crd()].map(lenient)).await.unwrap();
    crate::controllers::namespace().await
}

pub fn widget(namespace: &str, name: &str, size: u8) -> Widget {
    let mut widget = Widget::new(name, WidgetSpec { size, parts: Vec::new() });
    widget.metadata.namespace = Some(namespace.into());
    widget
}

/// A Gadget of the test that has `namespace`. It is named and labelled after that.
pub fn gadget(namespace: &str, size: u8) -> Gadget {
    let mut gadget = Gadget::new(namespace, GadgetSpec { size });
    gadget.labels_mut().insert("test".into(), namespace.into());
    gadget
}

pub fn own_gadgets(namespace: &str) -> Selector {
    Selector::everything().equal("test", namespace).unwrap()
}

/// A factory on `config` that sees only one test's objects.
pub async fn factory_on(config: kube::Config, namespace: &str) -> SharedControllerFactory {
    let builder = crate::controllers::builder(namespace)
        .kind::<Gadget>(KindOptions::new().labels(own_gadgets(namespace)));
    builder.connect(config).await.unwrap()
}

/// A fresh namespace, a factory that sees only it, and clients outside that factory.
pub async fn setup() -> (String, SharedControllerFactory, SharedControllerFactory) {
    let namespace = namespace().await;
    let factory = factory_on(env().await.config(), &namespace).await;
    (namespace, factory, crate::controllers::outsider().await)
}

pub async fn resize(outsider: &SharedControllerFactory, namespace: &str, name: &str, size: i32) {
    let untyped = outsider.dynamic_controller(&remuda_generic::ResourceType::of::<Widget>());
    let patch = Patch::Merge(json!({"spec": {"size": size}}));
    untyped.patch(namespace, name, &patch, &PatchParams::default()).await.unwrap();
}

/// Waits until the Widget on the server has a status that passes `check`.
pub async fn status_where(
    outsider: &SharedControllerFactory,
    namespace: &str,
    name: &str,
    check: impl Fn(&ToyStatus) -> bool,
) -> ToyStatus {
    let widgets = outsider.controller::<Widget>();
    crate::support::eventually("the status", async || {
        widgets.get(namespace, name).await.ok()?.status.filter(&check)
    })
    .await
}

/// Registers a handler that notes `name=size` for each run, or `name gone`.
pub fn note_runs(widgets: &WidgetController) -> crate::controllers::Journal<String> {
    let journal = crate::controllers::Journal::new();
    let runs = journal.clone();
    widgets.on_change("note", async move |key, widget| {
        runs.push(
            widget.map_or(format!("{} gone", key.name()), |widget| {
                format!("{}={}", key.name(), widget.spec.size)
            }),
        );
        Ok(None)
    });
    journal
}
