//! The generated module `awkward`, at work on a real server.

use std::sync::Arc;

use k8s_openapi::{
    api::core::v1::{EnvVarSource, ResourceRequirements, SecretKeySelector},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector},
};
use remuda_tests::awkward::{
    self, Algorithm, TypeResource, Vault, VaultClientResource, VaultSpec, prelude::*,
};
use serde_json::{Value, json};

use super::awkward_crds;
use crate::{
    controllers::{config_map, factory, from_json, merge, namespace, start, until},
    support::env,
};

const READY: Cond = Cond::new("Ready");

async fn setup() -> (String, SharedControllerFactory) {
    env().await.install_crds(awkward_crds()).await.unwrap();
    let namespace = namespace().await;
    let factory = factory(&namespace).await;
    (namespace, factory)
}

fn vault(namespace: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": "main"});
    json!({"apiVersion": "awkward.example.com/v1", "kind": "Vault", "metadata": metadata, "spec": spec})
}

#[tokio::test(flavor = "multi_thread")]
async fn every_field_survives_the_type_and_the_server() {
    let (namespace, factory) = setup().await;
    let selector =
        json!({"matchLabels": {"a": "b"}, "matchExpressions": [{"key": "c", "operator": "Exists"}]});
    let spec = json!({
        "name": "a", "algorithm": "\"); panic!(\"", "clusterIPs": ["10.0.0.1"], "type": "lower", "Type": "upper",
        "self": true, "9lives": 1_i64 << 60, "größe": 1.5, "selector": selector, "widerSelector": {"matchNames": ["n"]},
        "resources": {"limits": {"cpu": "500m"}}, "size": "1Gi", "port": 80, "passwordSecret": {"name": "s", "key": "k"},
        "valueFrom": {"fileKeyRef": {"key": "k", "path": "p", "volumeName": "v"}},
        "renewAt": "2030-01-01T01:00:00.120000+01:00", "caBundle": "AAEC", "replicas": 3, "limit": null,
        "option": {"level": "high", "unnamed": [1]}, "anything": [{"a": 1}], "labels": {"a": null, "b": "c"},
    });
    let object = vault(&namespace, spec.clone());
    let typed: Vault = from_json(object.clone());
    assert_eq!(json!(typed), object);
    let stored = awkward::new(&factory).vault().create(&typed).await.unwrap();
    assert_eq!(json!(stored.spec), spec);

    // These compile only if the fields have k8s-openapi's types.
    let VaultSpec { selector, resources, size, password_secret, value_from, .. } = stored.spec;
    let _: (Option<LabelSelector>, Option<ResourceRequirements>) = (selector, resources);
    let _: (Option<Quantity>, Option<SecretKeySelector>, Option<EnvVarSource>) =
        (size, password_secret, value_from);

    let loose = json!({"apiVersion": "awkward.example.com/v1", "kind": "Type", "metadata": {"name": namespace}, "more": 1});
    let stored =
        awkward::new(&factory).type_resource().create(&from_json::<TypeResource>(loose)).await.unwrap();
    assert_eq!(json!(stored.other_fields), json!({"more": 1}));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_newer_crd_has_added_survives_an_update() {
    let env = remuda_testenv::TestEnv::start().await.unwrap();
    let mut newer = json!(awkward_crds()[0]);
    let fields =
        newer.pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties").unwrap();
    fields["algorithm"]["enum"] = json!(["RSA", "ML-DSA"]);
    fields["added"] = json!({"type": "string"});
    env.install_crds([from_json(newer)]).await.unwrap();
    let factory = SharedControllerFactory::new(env.client().unwrap());
    let vaults = awkward::new(&factory).vault();
    vaults.create(&from_json(vault("default", json!({"name": "a"})))).await.unwrap();
    let patch = merge(json!({"spec": {"algorithm": "ML-DSA", "added": "kept"}}));
    let mut read = vaults.patch("default", "main", &patch, &PatchParams::default()).await.unwrap();
    assert_eq!(read.spec.algorithm, Some(Algorithm::Unrecognized("ML-DSA".into())));

    read.spec.name = "b".into();
    vaults.update(&read).await.unwrap();
    let stored = factory.rest().get(&vaults.resource_type(), &Key::of(&read)).await.unwrap();
    let expected = json!({"name": "b", "algorithm": "ML-DSA", "added": "kept", "replicas": 1, "limit": 5});
    assert_eq!(stored.decode::<Value>().unwrap()["spec"], expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_set_both_sorts_of_condition_and_the_kind_scales() {
    let (namespace, factory) = setup().await;
    let (vaults, clients) = (awkward::new(&factory).vault(), awkward::new(&factory).vault_client_resource());
    let config_maps = remuda_core_v1::new(&factory).config_map();
    let generate = async |vault: Arc<Vault>, status| {
        let replicas = vault.spec.replicas.unwrap_or_default().to_string();
        Ok((ObjectSet::new().with(&config_map(&vault.namespace().unwrap(), "replicas", &replicas)), status))
    };
    let apply = factory.apply().with_cache_types(&config_maps);
    awkward::register_vault_generating_handler(&vaults, apply, READY, "copy", generate, Default::default());
    awkward::register_vault_client_resource_status_handler(&clients, READY, "refuse", async |_, _| {
        Err("not today".into())
    });
    let running = start(&factory).await;

    let main = vaults.create(&from_json(vault(&namespace, json!({"name": "a"})))).await.unwrap();
    let metadata =
        ObjectMeta { name: Some("one".into()), namespace: Some(namespace.clone()), ..Default::default() };
    clients.create(&VaultClientResource { metadata, status: None }).await.unwrap();
    vaults.set_replicas(&Key::of(&main), 4).await.unwrap();
    until("the child and both conditions", async || {
        let client = clients.get(&namespace, "one").await.unwrap().status;
        config_maps.get(&namespace, "replicas").await.is_ok_and(|child| child.data.unwrap()["value"] == "4")
            && READY.is_true(&vaults.get(&namespace, "main").await.unwrap().status)
            && READY.get_message(&client) == Some("not today")
            && READY.get_last_transition(&client).is_some()
    })
    .await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_generated_kind_has_mocks() {
    let mut mock = awkward::MockVaultController::new();
    mock.expect_get().once().returning(|_, name| Err(ClientError::not_found(name)));
    let vaults: awkward::VaultController = Arc::new(mock);
    assert!(vaults.get("shop", "main").await.unwrap_err().is_not_found());
}
