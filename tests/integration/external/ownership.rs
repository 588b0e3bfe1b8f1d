//! Whose a resource is: policies, adoption, restores and copies.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use remuda_external::{BOUND, READY};
use remuda_generic::prelude::*;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    ADOPT, RECORD, Scene,
    cloud::{Mishap, Offers},
};
use crate::controllers::{from_json, until};

fn policy(name: &str) -> Value {
    json!({"metadata": {"labels": {"policy": name}}})
}

impl Scene {
    /// The metadata that a backup of the object has.
    async fn backup(&self, name: &str) -> Value {
        let meta = self.get(name).await.unwrap().metadata;
        json!({"metadata": {"annotations": meta.annotations, "finalizers": meta.finalizers}})
    }

    /// Makes the object vanish while no operator runs.
    async fn lose(&self, name: &str) {
        self.edit(name, json!({"metadata": {"finalizers": null}})).await;
        self.remove(name).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_existing_resource_is_adopted_only_when_asked_and_by_one_object() {
    let scene = Scene::new(Offers::UniqueNames).await;
    scene.cloud.add("db", "", 5, "theirs", Duration::ZERO);
    let _running = scene.operate().await;
    scene.add("db", 1).await;
    assert!(scene.says("db", "NotAdopted").await.ends_with(ADOPT));
    scene.remove("db").await;
    assert_eq!((scene.cloud.living()[0].size, scene.cloud.count("delete")), (5, 0));

    let adopt = json!({"metadata": {"annotations": {ADOPT: " db\n"}}});
    scene.add_with("db", 1, adopt.clone()).await;
    scene.synced("db").await;
    let instance = &scene.cloud.living()[0];
    assert_eq!((instance.size, Some(instance.password.clone())), (1, scene.detail("db", "password").await));

    scene.add_with("rival", 2, adopt).await;
    assert!(scene.says("rival", "ClaimedByOther").await.contains("/db;"));
    scene.remove("rival").await;
    scene.annotate("db", json!({ADOPT: "other"})).await;
    scene.says("db", "AlreadyBound").await;
    scene.annotate("db", json!({ADOPT: "db"})).await;
    assert_eq!(scene.synced("db").await.size, 1);

    scene.cloud.state.lock().instances[0].goes_at = Some(Instant::now());
    scene.says("db", "NotFound").await;
    assert_eq!(scene.cloud.count("create"), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retained_resource_keeps_its_secret_and_an_observed_one_is_only_read() {
    let scene = Scene::new(Offers::UniqueNames).await;
    let _running = scene.operate().await;
    scene.add_with("watcher", 7, json!({"metadata": policy("observe")["metadata"], "spec": {"parts": [{"name": "db", "count": 1}]}})).await;
    scene.says("watcher", "NotFound").await;
    scene.add("db", 1).await;
    let status = scene.synced("watcher").await;
    assert!(status.size == 1 && BOUND.get(&status).is_none());
    assert_eq!(scene.detail("watcher", "host").await.unwrap(), "i-1.example.com");
    assert_eq!(scene.detail("watcher", "password").await, None);
    scene.remove("watcher").await;

    scene.synced("db").await;
    assert_eq!(scene.secret("db").await.unwrap().owner_references().len(), 1);
    scene.edit("db", policy("retain")).await;
    scene.remove("db").await;
    assert_eq!(scene.secret("db").await.unwrap().owner_references(), []);
    assert_eq!(
        (scene.cloud.living().len(), scene.cloud.count("update"), scene.cloud.count("delete")),
        (1, 0, 0)
    );

    // A new object of that name may not overwrite the Secret, unless it adopts the resource.
    let password = scene.cloud.living()[0].password.clone();
    scene.add_with("db", 1, json!({"spec": {"parts": [{"name": "another", "count": 1}]}})).await;
    scene.says("db", "SecretTaken").await;
    scene.annotate("db", json!({ADOPT: "db"})).await;
    scene.synced("db").await;
    assert_eq!(scene.cloud.living()[0].password, password);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restored_object_finds_its_resource_and_a_copy_gets_its_own() {
    let scene = Scene::new(Offers::Nothing).await;
    let running = scene.operate().await;
    scene.add("db", 1).await;
    scene.synced("db").await;
    let backup = scene.backup("db").await;
    running.stop().await.unwrap();
    scene.lose("db").await;
    scene.add_with("db", 2, backup.clone()).await;
    scene.add_with("copy", 3, backup.clone()).await;
    scene.add_with("deleted-copy", 3, backup.clone()).await;
    scene.delete("deleted-copy").await;

    let running = scene.operate().await;
    assert_eq!(BOUND.get_message(&scene.synced("db").await), Some("i-1"));
    assert_eq!(BOUND.get_message(&scene.synced("copy").await), Some("i-2"));
    // The copy's manifest is applied again, with the original's annotation.
    scene.edit("copy", backup).await;
    scene.status_where("copy", |it| it.annotations()[RECORD].contains("i-2")).await;
    scene.remove("copy").await;
    until("the other copy to go", async || scene.get("deleted-copy").await.is_none()).await;
    assert_eq!(
        Vec::from_iter(scene.cloud.living().into_iter().map(|it| (it.id, it.size))),
        [("i-1".into(), 2)]
    );

    // `kubectl replace` drops the annotations and the finalizers.
    running.stop().await.unwrap();
    scene
        .edit("db", json!({"metadata": {"annotations": null, "finalizers": null}, "spec": {"size": 4}}))
        .await;
    let _running = scene.operate().await;
    assert_eq!(scene.synced("db").await.size, 4);
    assert_eq!(scene.cloud.made(), 2);

    // An old manifest has the id of a resource that is gone.
    let record = scene.get("db").await.unwrap().annotations()[RECORD].clone();
    scene.annotate("db", json!({RECORD: record.replace("i-1", "i-0")})).await;
    scene.status_where("db", |it| it.annotations()[RECORD] == record).await;

    scene.annotate("db", json!({RECORD: "{"})).await;
    scene.says("db", "RecordDamaged").await;
    scene.annotate("db", json!({RECORD: null})).await;
    scene.remove("db").await;
    assert_eq!((scene.cloud.made(), scene.cloud.living().len()), (2, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_from_another_cluster_only_observes_until_it_is_told_to_take_over() {
    let scene = Scene::new(Offers::Nothing).await;
    let names = ["deleted", "told", "listed"];
    let running = scene.operate().await;
    for name in names {
        let id = scene.cloud.add(name, "", 1, "theirs", Duration::ZERO);
        let record =
            json!({"object": format!("{}/{name}", scene.namespace), "uid": "old", "home": "east", "id": id});
        scene
            .add_with(name, 2, json!({"metadata": {"annotations": {RECORD: record.to_string(), ADOPT: id}}}))
            .await;
        assert!(scene.says(name, "OtherCluster").await.contains("from the cluster east"));
        scene.status_where(name, |it| READY.is_true(&it.status) && BOUND.get(&it.status).is_none()).await;
    }
    scene.remove("deleted").await;
    assert_eq!(["create", "update", "delete"].map(|call| scene.cloud.count(call)), [0; 3]);

    scene.annotate("told", json!({RECORD: null})).await;
    assert_eq!(scene.synced("told").await.size, 2);
    running.stop().await.unwrap();
    let _running = scene.operate_with(|handler| handler.former_homes(["east"])).await;
    assert_eq!(scene.synced("listed").await.size, 2);
    assert_eq!(Vec::from_iter(scene.cloud.living().into_iter().map(|it| it.size)), [1, 2, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn somebody_elses_secret_is_not_overwritten() {
    let scene = Scene::new(Offers::Tags).await;
    let secrets = scene.outsider.controller::<Secret>();
    let metadata = json!({"namespace": scene.namespace, "name": "db-connection"});
    let mut theirs = secrets
        .create(&from_json(json!({"metadata": metadata, "stringData": {"password": "chosen"}})))
        .await
        .unwrap();
    let _running = scene.operate().await;
    scene.add("db", 1).await;
    assert!(scene.says("db", "SecretTaken").await.ends_with("remuda-external/owner=Widget/db"));
    scene.remove("db").await;
    assert_eq!((scene.secret("db").await.as_ref(), scene.cloud.made()), (Some(&theirs), 0));

    theirs.annotations_mut().insert("remuda-external/owner".into(), "Widget/db".into());
    secrets.update(&theirs).await.unwrap();
    scene.add("db", 1).await;
    scene.synced("db").await;
    assert_eq!(scene.cloud.living()[0].password, "chosen");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_create_survives_the_loss_of_the_annotations() {
    let scene = Scene::new(Offers::Nothing).await;
    scene.cloud.state.lock().mishaps.push_back(Mishap::FailsWithoutAnswering);
    let _running = scene.operate().await;
    scene.add("db", 1).await;
    scene.says("db", "CreateUnknown").await;
    let record = scene.get("db").await.unwrap().annotations()[RECORD].clone();
    scene.edit("db", json!({"metadata": {"annotations": null}})).await;
    scene.status_where("db", |it| it.annotations().get(RECORD) == Some(&record)).await;
    assert_eq!(scene.cloud.count("create"), 1);
    scene.annotate("db", json!({RECORD: "none"})).await;
    scene.synced("db").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_does_not_adopt_what_its_original_adopted() {
    let scene = Scene::new(Offers::Tags).await;
    let id = scene.cloud.add("db", "", 1, "theirs", Duration::ZERO);
    let record = json!({"object": "production/db", "uid": "old", "home": "east", "id": id});
    let _running = scene.operate().await;
    scene
        .add_with("db", 2, json!({"metadata": {"annotations": {RECORD: record.to_string(), ADOPT: id}}}))
        .await;
    assert!(scene.says("db", "ClaimedByOther").await.starts_with("this object is a copy"));
    scene.annotate("db", json!({ADOPT: null})).await;
    assert_eq!(BOUND.get_message(&scene.synced("db").await), Some("i-2"));
    assert_eq!(scene.cloud.living()[0].password, "theirs");
}
