//! The `copier` example as a process, on two servers.

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use remuda_examples::copier::LABEL;
use remuda_generic::prelude::*;
use remuda_testenv::{Fault, Match, TestEnv};
use serde_json::json;

use super::{Place, proxy, read};
use crate::{
    controllers::{from_json, until},
    program::Program,
    support::env,
};

#[tokio::test(flavor = "multi_thread")]
async fn labelled_config_maps_are_copied_repaired_and_cleaned_up() {
    let second = TestEnv::start().await.unwrap();
    let home = Place::new().await;
    let far = Place::at(second.client().unwrap(), &home.namespace);
    let dead = proxy().await;
    dead.inject(Match::any(), Fault::Cut);
    home.describe("dead", read(dead.kubeconfig())).await;
    home.describe("itself", read(env().await.kubeconfig())).await;
    for name in ["a", "b", "c"] {
        home.create(name, json!({LABEL: "true"})).await;
    }
    home.create("plain", json!({})).await;
    let args = ["copier", "--secrets-namespace", &home.namespace];
    let mut copier = Program::start(env().await.kubeconfig(), &args);
    copier.stdout.has("ready").await;

    home.describe("far", read(second.kubeconfig())).await;
    copier.stderr.until(|lines| lines.iter().any(|line| line.contains("waits until the cluster has"))).await;
    let namespace = from_json(json!({"metadata": {"name": home.namespace}}));
    Api::<Namespace>::all(second.client().unwrap()).create(&Default::default(), &namespace).await.unwrap();
    for name in ["a", "b", "c"] {
        let copy = far.shows(name, "1").await;
        assert!(copy.owner_references().is_empty() && !copy.labels().contains_key(LABEL));
    }

    far.edit("a", json!({"data": {"value": "drift"}})).await;
    far.shows("a", "1").await;
    far.delete("a").await;
    far.shows("a", "1").await;
    home.edit("a", json!({"data": {"value": "2"}})).await;
    far.shows("a", "2").await;
    let source = home.get("a").await.unwrap();
    assert_eq!((source.finalizers().len(), source.labels().len(), source.annotations().len()), (1, 1, 0));

    home.edit("b", json!({"metadata": {"labels": null}})).await;
    far.loses("b").await;
    until("its finalizer to go", async || home.finalizers("b").await.is_empty()).await;
    home.delete("a").await;
    home.loses("a").await;
    assert!(far.get("a").await.is_none() && far.get("plain").await.is_none());

    copier.signal("TERM").await;
    assert!(copier.exit().await.success());
    let errors: Vec<_> = copier.stderr.all().into_iter().filter(|line| line.contains("ERROR")).collect();
    assert!(errors.iter().all(|line| !line.contains("itself")), "{errors:?}");
    home.delete("c").await;
    let _copier = Program::start(env().await.kubeconfig(), &args);
    home.loses("c").await;
    assert!(far.get("c").await.is_none());
}
