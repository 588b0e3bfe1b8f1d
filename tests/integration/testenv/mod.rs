mod apiserver;
// These two look for leftover processes in /proc.
#[cfg(target_os = "linux")]
mod lifecycle;
#[cfg(target_os = "linux")]
mod process;
mod proxy;
mod server;

use std::time::Duration;

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{ObjectMeta, WatchEvent, WatchParams},
};

fn config_map(name: &str) -> ConfigMap {
    ConfigMap { metadata: ObjectMeta { name: Some(name.into()), ..Default::default() }, ..Default::default() }
}

async fn create(api: &Api<ConfigMap>, name: &str) -> kube::Result<ConfigMap> {
    api.create(&Default::default(), &config_map(name)).await
}

async fn exists(api: &Api<ConfigMap>, name: &str) -> bool {
    api.get_opt(name).await.unwrap().is_some()
}

/// The HTTP status of a refusal, or `None` if the request failed without an answer.
fn code<T: std::fmt::Debug>(result: kube::Result<T>) -> Option<u16> {
    match result.unwrap_err() {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

type Events = BoxStream<'static, kube::Result<WatchEvent<ConfigMap>>>;

async fn watch(api: &Api<ConfigMap>, version: &str) -> Events {
    api.watch(&WatchParams::default().disable_bookmarks(), version).await.unwrap().boxed()
}

async fn next(events: &mut Events) -> Option<kube::Result<WatchEvent<ConfigMap>>> {
    tokio::time::timeout(Duration::from_secs(60), events.next()).await.expect("the watch is silent")
}

async fn next_added(events: &mut Events) -> String {
    match next(events).await {
        Some(Ok(WatchEvent::Added(object))) => object.name_any(),
        other => panic!("expected an added object, got {other:?}"),
    }
}
