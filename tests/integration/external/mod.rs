//! Resources outside the cluster.

mod cloud;
mod crashes;
mod etcd;
mod explored;
mod killer;
mod lifecycle;
mod operating;
mod ownership;
mod preview;

use std::time::Duration;

use cloud::{CREATE_TAKES, Cloud, Instance, Offers, READ_LAG};
use k8s_openapi::api::core::v1::{Event, Secret};
use remuda_external::{ExternalHandler, READY, SYNCED};
use remuda_generic::prelude::*;
use serde_json::{Value, json};

use crate::{
    controllers::{Running, merge, outsider, start, until},
    support::env,
    toys::{self, ToyStatus, Widget, WidgetController, factory_on, widget},
};

const RECORD: &str = "remuda-external/instance";
const ADOPT: &str = "remuda-external/instance.adopt";

type Handler = ExternalHandler<Widget, Instance, ToyStatus>;

fn handler(cloud: &Cloud) -> Handler {
    ExternalHandler::new("instance", cloud.clone(), |widget| &mut widget.status)
        .read_lag(CREATE_TAKES + READ_LAG)
        .poll(Duration::from_millis(300))
        .connection_secret(|widget| format!("{}-connection", widget.name_any()))
        .generate_password()
        .status(|instance, status| status.size = instance.size)
}

/// A namespace, a provider, and clients that are not the operator's.
struct Scene {
    namespace: String,
    cloud: Cloud,
    outsider: SharedControllerFactory,
    widgets: WidgetController,
}

impl Scene {
    async fn new(offers: Offers) -> Self {
        let (namespace, outsider) = (toys::namespace().await, outsider().await);
        Self { namespace, cloud: Cloud::new(offers), widgets: outsider.controller::<Widget>(), outsider }
    }

    async fn factory(&self) -> SharedControllerFactory {
        factory_on(env().await.config(), &self.namespace).await
    }

    async fn operate(&self) -> Running {
        self.operate_with(|handler| handler).await
    }

    async fn operate_with(&self, options: impl FnOnce(Handler) -> Handler) -> Running {
        let factory = self.factory().await;
        options(handler(&self.cloud)).register(&factory).unwrap();
        start(&factory).await
    }

    async fn add(&self, name: &str, size: u8) {
        self.add_with(name, size, json!({})).await;
    }

    async fn add_with(&self, name: &str, size: u8, patch: Value) {
        let mut object = serde_json::to_value(widget(&self.namespace, name, size)).unwrap();
        json_patch::merge(&mut object, &patch);
        self.widgets.create(&serde_json::from_value(object).unwrap()).await.unwrap();
    }

    async fn get(&self, name: &str) -> Option<Widget> {
        match self.widgets.get(&self.namespace, name).await {
            Err(error) if error.is_not_found() => None,
            found => Some(found.unwrap()),
        }
    }

    async fn edit(&self, name: &str, patch: Value) {
        self.widgets.patch(&self.namespace, name, &merge(patch), &PatchParams::default()).await.unwrap();
    }

    async fn annotate(&self, name: &str, annotations: Value) {
        self.edit(name, json!({"metadata": {"annotations": annotations}})).await;
    }

    async fn delete(&self, name: &str) {
        self.widgets.delete(&self.namespace, name, &DeleteParams::default()).await.unwrap();
    }

    async fn remove(&self, name: &str) {
        self.delete(name).await;
        until("the object to go", async || self.get(name).await.is_none()).await;
    }

    async fn status_where(&self, name: &str, check: impl Fn(&Widget) -> bool) -> ToyStatus {
        let mut last = None;
        let found = remuda_testenv::eventually("the status", async || {
            last = self.get(name).await;
            last.clone().filter(&check)?.status
        });
        let found = found.await;
        found.unwrap_or_else(|_| panic!("the object stopped at {last:#?}"))
    }

    async fn synced(&self, name: &str) -> ToyStatus {
        self.status_where(name, is_synced).await
    }

    /// Waits until `Synced` has this reason, and returns its message.
    async fn says(&self, name: &str, reason: &str) -> String {
        let status =
            self.status_where(name, |widget| SYNCED.get_reason(&widget.status) == Some(reason)).await;
        SYNCED.get_message(&status).unwrap_or_default().to_owned()
    }

    async fn secret(&self, name: &str) -> Option<Secret> {
        self.outsider.controller::<Secret>().get(&self.namespace, &format!("{name}-connection")).await.ok()
    }

    async fn detail(&self, name: &str, key: &str) -> Option<String> {
        String::from_utf8(self.secret(name).await?.data?.remove(key)?.0).ok()
    }

    /// Waits for an Event with this reason, and returns its message.
    async fn event(&self, reason: &str) -> String {
        crate::support::eventually(reason, async || {
            let events = self.outsider.controller::<Event>();
            let events = events.list(Some(&self.namespace), &ListOptions::default()).await.unwrap();
            events.into_iter().find(|event| event.reason.as_deref() == Some(reason))?.message
        })
        .await
    }

    /// Waits until the operator has read the resource of `name` a few more times.
    async fn polls(&self, name: &str) {
        let (call, cloud) = (format!("observe {name}"), &self.cloud);
        let before = cloud.count(&call);
        until("polls", async || cloud.count(&call) >= before + 3).await;
    }
}

fn is_synced(widget: &Widget) -> bool {
    let status = &widget.status;
    READY.is_true(status)
        && SYNCED.is_true(status)
        && READY.get_observed_generation(status) == widget.metadata.generation
}
