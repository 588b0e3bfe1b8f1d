//! Sets of clusters. Where a test needs no second server, its clusters are the shared one behind proxies of their own.

mod children;
mod copier;
mod credentials;
mod homes;
mod kubeconfigs;
mod lifecycle;
#[cfg(target_os = "linux")]
mod rounds;

use std::{path::Path, time::Duration};

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube::Api;
use remuda_generic::prelude::*;
use remuda_operator::{ClusterFault, ClusterStatus, Clusters, LeaderElection, Timings};
use remuda_testenv::FaultProxy;
use serde_json::json;

use crate::{
    controllers::{builder, from_json, merge, namespace, until},
    support::{env, eventually},
};

const CLUSTER_LABEL: &str = remuda_examples::copier::CLUSTER_LABEL;

fn selector() -> Selector {
    Selector::everything().equal(CLUSTER_LABEL, "true").unwrap()
}

fn read(kubeconfig: &Path) -> Vec<u8> {
    std::fs::read(kubeconfig).unwrap()
}

async fn proxy() -> FaultProxy {
    FaultProxy::start(env().await.config()).await.unwrap()
}

/// A namespace with Secrets and ConfigMaps, as an outsider sees it.
#[derive(Clone)]
struct Place {
    namespace: String,
    secrets: Api<Secret>,
    config_maps: Api<ConfigMap>,
}

impl Place {
    /// Has `clusters` come from the Secrets here, and watch only this namespace in each cluster.
    fn confine(&self, clusters: Clusters) -> Clusters {
        let namespace = self.namespace.clone();
        clusters.secrets(&self.namespace, selector()).factories(move || builder(&namespace))
    }

    async fn new() -> Self {
        Self::at(env().await.client().unwrap(), &namespace().await)
    }

    fn at(client: kube::Client, namespace: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            secrets: Api::namespaced(client.clone(), namespace),
            config_maps: Api::namespaced(client, namespace),
        }
    }

    /// Creates or changes a cluster's Secret.
    async fn describe(&self, name: &str, kubeconfig: impl Into<Vec<u8>>) {
        let metadata = json!({"name": name, "labels": {CLUSTER_LABEL: "true"}});
        let data = json!({"kubeconfig": ByteString(kubeconfig.into())});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data});
        let secret = kube::api::Patch::Apply(secret);
        self.secrets.patch(name, &PatchParams::apply("test"), &secret).await.unwrap();
    }

    async fn forget(&self, name: &str) {
        self.secrets.delete(name, &DeleteParams::default()).await.unwrap();
    }

    async fn create(&self, name: &str, labels: serde_json::Value) {
        let map = json!({"metadata": {"name": name, "labels": labels}, "data": {"value": "1"}});
        self.config_maps.create(&Default::default(), &from_json(map)).await.unwrap();
    }

    async fn edit(&self, name: &str, patch: serde_json::Value) {
        self.config_maps.patch(name, &PatchParams::default(), &merge(patch)).await.unwrap();
    }

    async fn delete(&self, name: &str) {
        self.config_maps.delete(name, &DeleteParams::default()).await.unwrap();
    }

    async fn get(&self, name: &str) -> Option<ConfigMap> {
        self.config_maps.get_opt(name).await.unwrap()
    }

    async fn shows(&self, name: &str, value: &str) -> ConfigMap {
        let fitting = async || self.get(name).await.filter(|map| crate::controllers::value_of(map) == value);
        eventually(&format!("{name} to be {value}"), fitting).await
    }

    async fn loses(&self, name: &str) {
        until(&format!("{name} to go"), async || self.get(name).await.is_none()).await;
    }

    async fn finalizers(&self, name: &str) -> Vec<String> {
        self.get(name).await.unwrap().finalizers().to_vec()
    }

    /// Only a release can explain a handover within a test.
    fn election(&self) -> LeaderElection {
        let [lease_duration, renew_deadline, retry_period] = [900, 600, 300].map(Duration::from_secs);
        let timings = Timings { lease_duration, renew_deadline, retry_period };
        LeaderElection::new(&self.namespace, "lock").unwrap().timings(timings).unwrap()
    }
}

async fn is_ready(clusters: &Clusters, name: &str) {
    let ready = async || matches!(clusters.statuses().get(name), Some(ClusterStatus::Ready));
    until(&format!("{name} to be ready"), ready).await;
}

async fn fault_of(clusters: &Clusters, name: &str) -> ClusterFault {
    let failing = async || match clusters.statuses().remove(name) {
        Some(ClusterStatus::Failing(fault)) => Some(fault),
        _ => None,
    };
    eventually(&format!("{name} to fail"), failing).await
}
