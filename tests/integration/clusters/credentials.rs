//! A Secret in which only the credentials change.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::prelude::*;
use remuda_operator::{Cluster, ClusterFault, Clusters, Operator};
use remuda_testenv::{TestEnv, User};
use serde_json::json;

use super::{Place, fault_of, is_ready, kubeconfigs::with, read};
use crate::{
    controllers::{Journal, factory, until, value_of},
    faults::tls_gateway::TlsGateway,
    logs::Logs,
    operator::Operating,
    support::env,
};

/// The journal has each setup, and each value that a handler has read from the server.
async fn operate(place: &Place) -> (Clusters, Journal<String>, Operating) {
    let journal = Journal::new();
    let steps = journal.clone();
    let setup = async move |cluster: Cluster| {
        steps.push("set up".to_owned());
        let maps = cluster.factory().controller::<ConfigMap>();
        maps.clone().on_change("read", async move |key, _| {
            steps.push(value_of(&maps.get(key.namespace().unwrap(), key.name()).await?));
            Ok(None)
        });
        Ok(())
    };
    let clusters = place.confine(Clusters::new("set", setup));
    let operator = Operator::new(&factory(&place.namespace).await).clusters(clusters.clone());
    (clusters, journal, Operating::spawn(operator))
}

async fn verbs_on_config_maps(user: &User) -> Vec<String> {
    let requests = env().await.requests_by(user).await.unwrap().into_iter();
    requests.filter(|request| request.resource == "configmaps").map(|request| request.verb).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn new_credentials_go_into_the_running_factory_with_no_list_and_refused_ones_stop_it() {
    let logs = Logs::capture();
    let place = Place::new().await;
    place.create("work", json!({})).await;
    let old = env().await.admin("old").await.unwrap();
    let new = env().await.admin("new").await.unwrap();
    place.describe("a", read(old.kubeconfig())).await;
    let (clusters, journal, operator) = operate(&place).await;
    journal.has("1").await;

    place.describe("a", read(new.kubeconfig())).await;
    logs.has(&["cluster a has new credentials"]).await;
    place.edit("work", json!({"data": {"value": "2"}})).await;
    assert_eq!(journal.has("2").await, ["set up", "1", "2"]);
    until("the audit log", async || !verbs_on_config_maps(&new).await.is_empty()).await;
    assert_eq!(verbs_on_config_maps(&new).await, ["get"]);

    let mut refused = with(&read(new.kubeconfig()), "user", "token", json!("hunter2"));
    for field in ["client-certificate-data", "client-key-data"] {
        refused = with(&refused, "user", field, json!(""));
    }
    place.describe("a", refused).await;
    assert!(matches!(fault_of(&clusters, "a").await, ClusterFault::Unreachable(_)));
    place.describe("a", read(old.kubeconfig())).await;
    is_ready(&clusters, "a").await;
    operator.stop().await.unwrap();
    assert_eq!(logs.lines(&["hunter2"]), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn credentials_that_a_gateway_routes_to_another_cluster_get_a_new_factory() {
    let second = TestEnv::start().await.unwrap();
    let place = Place::new().await;
    place.create("work", json!({})).await;
    let gateway = TlsGateway::start("h2").await;
    let kubeconfig = async |env: &TestEnv| {
        let user = env.admin("gateway").await.unwrap();
        gateway.kubeconfig(&gateway.issue(&user, Duration::from_secs(3600)))
    };
    place.describe("a", kubeconfig(env().await).await).await;
    let (_clusters, journal, operator) = operate(&place).await;
    journal.has("1").await;

    place.describe("a", kubeconfig(&second).await).await;
    assert_eq!(journal.until(|steps| steps.len() == 3).await, ["set up", "1", "set up"]);
    operator.stop().await.unwrap();
}
