//! What tests of running controllers share.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use parking_lot::Mutex;
use remuda_generic::{FactoryBuilder, RunError, When, prelude::*};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::support::{env, eventually};

/// A fresh namespace on the shared server.
pub async fn namespace() -> String {
    env().await.namespace().await.unwrap()
}

/// A factory that watches only `namespace`, and reconnects quickly.
pub fn builder(namespace: &str) -> FactoryBuilder {
    SharedControllerFactory::builder().defaults(KindOptions::new().namespace(namespace)).timeouts(timeouts())
}

pub fn timeouts() -> Timeouts {
    Timeouts { reconnect: Duration::from_millis(500), ..Timeouts::default() }
}

/// [`builder`] on the shared server.
pub async fn factory(namespace: &str) -> SharedControllerFactory {
    builder(namespace).connect(env().await.config()).await.unwrap()
}

/// Clients for playing everybody else: their writes reach the controller under test only through its watch.
pub async fn outsider() -> SharedControllerFactory {
    SharedControllerFactory::builder().connect(env().await.config()).await.unwrap()
}

/// A factory that runs in the background.
pub struct Running {
    shutdown: CancellationToken,
    task: JoinHandle<Result<(), RunError>>,
}

impl Running {
    pub fn spawn(factory: &SharedControllerFactory) -> Self {
        let (factory, shutdown) = (factory.clone(), CancellationToken::new());
        let stop = shutdown.clone().cancelled_owned();
        Self { shutdown, task: tokio::spawn(async move { factory.run(stop).await }) }
    }

    pub async fn stop(self) -> Result<(), RunError> {
        self.shutdown.cancel();
        self.task.await.unwrap()
    }
}

/// Runs `factory` in the background, and waits for its caches and its workers.
pub async fn start(factory: &SharedControllerFactory) -> Running {
    // Controllers listen only a moment after the caches fill, and take what changed until then for backlog.
    let working = CancellationToken::new();
    let signal = working.clone();
    factory.spawn("started", When::Leading, async move |_| {
        signal.cancel();
        Ok(())
    });
    let running = Running::spawn(factory);
    factory.wait_for_cache_sync(Duration::from_secs(30)).await.unwrap();
    tokio::time::timeout(Duration::from_secs(30), working.cancelled()).await.unwrap();
    running
}

/// What handlers saw, in order.
#[derive(Clone, Debug)]
pub struct Journal<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone + Debug> Journal<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, entry: T) {
        self.0.lock().push(entry);
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().clone()
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock())
    }

    /// Waits until the entries satisfy `done`, and returns them.
    pub async fn until(&self, done: impl Fn(&[T]) -> bool) -> Vec<T> {
        let seen =
            remuda_testenv::eventually("the journal", async || Some(self.all()).filter(|all| done(all)))
                .await;
        seen.unwrap_or_else(|_| panic!("the journal stopped at {:?}", self.all()))
    }

    pub async fn has(&self, entry: impl Into<T>) -> Vec<T>
    where
        T: PartialEq,
    {
        let entry = entry.into();
        self.until(|all| all.contains(&entry)).await
    }
}

/// Waits until `check` holds.
pub async fn until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    eventually(what, async || check().await.then_some(())).await;
}

pub fn from_json<K: DeserializeOwned>(json: Value) -> K {
    serde_json::from_value(json).unwrap()
}

pub fn merge(json: Value) -> Patch {
    Patch::Merge(json)
}

/// A ConfigMap with `value` under the key `value`.
pub fn config_map(namespace: &str, name: &str, value: &str) -> ConfigMap {
    from_json(json!({"metadata": {"namespace": namespace, "name": name}, "data": {"value": value}}))
}

pub fn value_of(config_map: &ConfigMap) -> String {
    config_map.data.as_ref().and_then(|data| data.get("value").cloned()).unwrap_or_default()
}

pub fn deployment(namespace: &str, name: &str) -> Deployment {
    let pod = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "web", "image": "nginx:1"}]}});
    let spec = json!({"replicas": 1, "selector": {"matchLabels": {"app": "web"}}, "template": pod});
    from_json(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec}))
}
