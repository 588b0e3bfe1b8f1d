mod server;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, api::ObjectMeta};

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
