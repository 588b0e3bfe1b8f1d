//! The write helpers.

use std::sync::Arc;

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use remuda_apps_v1::Deployment;
use remuda_core_v1::{
    ConfigMap, MockConfigMapCache, MockConfigMapClient, MockNodeCache, MockNodeClient, Node,
};
use remuda_generic::{
    metadata::{get_label, set_label},
    prelude::*,
    write::{cleanup, create_or_update, get_or_new, update, update_status},
};
use remuda_rbac_v1::ClusterRole;
use remuda_testenv::{FaultProxy, Match};
use serde_json::json;

use crate::{
    controllers::{builder, config_map, deployment, from_json, namespace, outsider, start},
    support::env,
};

async fn proxied(namespace: &str) -> (FaultProxy, SharedControllerFactory) {
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(namespace).connect(proxy.config()).await.unwrap();
    (proxy, factory)
}

fn labelled<K: kube::Resource>(value: &str) -> impl FnOnce(&mut K) -> Result<(), HandlerError> {
    move |object| {
        set_label(object, "step", value);
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn create_or_update_writes_only_a_difference_from_a_cache_or_a_client_of_either_scope() {
    let namespace = namespace().await;
    let (proxy, factory) = proxied(&namespace).await;
    let (config_maps, roles) = (factory.controller::<ConfigMap>(), factory.controller::<ClusterRole>());
    let caches = (config_maps.cache(), roles.cache());
    let unfilled = get_or_new(&Key::namespaced(&namespace, "a"), &caches.0).await;
    assert!(unfilled.unwrap_err().to_string().contains("not filled"));
    let running = start(&factory).await;

    macro_rules! check {
        ($key:expr, $getter:expr, $setter:expr) => {
            let (key, before) = ($key, proxy.count(Match::writes()));
            let blank = get_or_new(&key, &$getter).await.unwrap();
            assert_eq!((Key::of(&*blank), blank.uid()), (key.clone(), None));
            assert!(create_or_update(&key, &$getter, &$setter, |_| Err("no".into())).await.is_err());
            for (value, writes) in [("1", 1), ("1", 1), ("2", 2)] {
                let saved = create_or_update(&key, &$getter, &$setter, labelled(value)).await.unwrap();
                assert_eq!(
                    (get_label(&saved, "step"), proxy.count(Match::writes())),
                    (Some(value), before + writes)
                );
                assert_eq!(*get_or_new(&key, &$getter).await.unwrap(), saved);
            }
        };
    }
    check!(Key::namespaced(&namespace, "a"), caches.0, config_maps);
    check!(Key::namespaced(&namespace, "b"), config_maps, config_maps);
    check!(Key::cluster(&format!("{namespace}-a")), caches.1, roles);
    check!(Key::cluster(&format!("{namespace}-b")), roles, roles);
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn update_tells_an_empty_selector_from_none_and_reports_a_conflict() {
    let namespace = namespace().await;
    let (proxy, factory) = proxied(&namespace).await;
    let budgets = factory.controller::<PodDisruptionBudget>();
    let first = from_json(json!({"metadata": {"namespace": namespace, "name": "a"}, "spec": {}}));
    let first = budgets.create(&first).await.unwrap();
    let empty_labels = |budget: &mut PodDisruptionBudget| {
        budget.labels_mut().clear();
        Ok(())
    };
    update(&first, &budgets, empty_labels).await.unwrap();
    assert!(update(&first, &budgets, |budget| labelled("1")(budget).and(Err("no".into()))).await.is_err());
    assert_eq!(proxy.count(Match::writes()), 1);

    let select_all = |budget: &mut PodDisruptionBudget| {
        budget.spec.get_or_insert_default().selector = Some(Default::default());
        Ok(())
    };
    assert_eq!(update(&first, &budgets, select_all).await.unwrap().metadata.generation, Some(2));
    assert!(update(&first, &budgets, labelled("1")).await.unwrap_err().is_conflict());
}

#[tokio::test(flavor = "multi_thread")]
async fn update_status_writes_only_for_the_status() {
    let namespace = namespace().await;
    let (proxy, factory) = proxied(&namespace).await;
    let deployments = factory.controller::<Deployment>();
    let created = deployments.create(&deployment(&namespace, "web")).await.unwrap();
    assert_eq!(update_status(&created, &deployments, labelled("1")).await.unwrap(), created);
    let three = |deployment: &mut Deployment| {
        deployment.status.get_or_insert_default().replicas = Some(3);
        Ok(())
    };
    let saved = update_status(&created, &deployments, three).await.unwrap();
    update_status(&saved, &deployments, three).await.unwrap();
    assert_eq!(deployments.get(&namespace, "web").await.unwrap().status.unwrap().replicas, Some(3));
    assert_eq!(proxy.count(Match::writes()), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn cleanup_heeds_namespaces_and_uids() {
    let (here, there, user) =
        (namespace().await, namespace().await, outsider().await.controller::<ConfigMap>());
    let mut actual = Vec::new();
    for (namespace, name) in
        [(&here, "gone"), (&here, "reborn"), (&here, "kept"), (&there, "kept"), (&there, "anywhere")]
    {
        actual.push(Arc::new(user.create(&config_map(namespace, name, "")).await.unwrap()));
    }
    for name in ["gone", "reborn"] {
        user.delete(&here, name, &DeleteParams::default()).await.unwrap();
    }
    user.create(&config_map(&here, "reborn", "")).await.unwrap();
    let left = async |namespace| -> Vec<String> {
        user.list(Some(namespace), &ListOptions::default())
            .await
            .unwrap()
            .iter()
            .map(|left| left.name_any())
            .collect()
    };

    cleanup(&actual, &[config_map(&here, "kept", ""), config_map("", "anywhere", "")], &user).await.unwrap();
    assert_eq!(
        (left(&here).await, left(&there).await),
        (vec!["kept".into(), "reborn".into()], vec!["anywhere".into()])
    );
    cleanup(&actual, &[], &user).await.unwrap();
    assert_eq!((left(&here).await, left(&there).await), (vec!["reborn".into()], Vec::new()));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_helpers_take_mocks_of_either_scope() {
    let (mut cache, mut client) = (MockConfigMapCache::new(), MockConfigMapClient::new());
    cache.expect_get().withf(|namespace, name| (namespace, name) == ("shop", "a")).returning(|_, _| Ok(None));
    client.expect_create().once().returning(|_| Err(ClientError::already_exists("a")));
    let (key, cache, client) = (Key::namespaced("shop", "a"), Arc::new(cache), Arc::new(client));
    let error = create_or_update(&key, &cache, &client, |_| Ok(())).await.unwrap_err();
    assert!(error.find::<ClientError>().unwrap().is_already_exists());

    let nodes = ["a", "b", "c"].map(|name| from_json::<Node>(json!({"metadata": {"name": name}})));
    let (mut cache, mut client, first) =
        (MockNodeCache::new(), MockNodeClient::new(), Arc::new(nodes[0].clone()));
    cache.expect_get().return_once(|_| Ok(Some(first)));
    client.expect_get().returning(|name| Err(ClientError::forbidden(name)));
    client
        .expect_delete()
        .once()
        .withf(|name, _| name == "b")
        .returning(|name, _| Err(ClientError::forbidden(name)));
    let client = Arc::new(client);
    assert_eq!(*get_or_new(&Key::cluster("a"), &Arc::new(cache)).await.unwrap(), nodes[0]);
    assert!(get_or_new(&Key::cluster("a"), &client).await.is_err());
    assert!(cleanup(&nodes, &nodes[..1], &client).await.unwrap_err().is_forbidden());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_helpers_work_inside_a_handler() {
    let namespace = namespace().await;
    let factory = crate::controllers::factory(&namespace).await;
    let (deployments, config_maps) = (factory.controller::<Deployment>(), factory.controller::<ConfigMap>());
    let (parents, children, cache) = (deployments.clone(), config_maps.clone(), config_maps.cache());
    deployments.on_change("only-child", async move |key, deployment| {
        let Some(deployment) = deployment else { return Ok(None) };
        let child = create_or_update(&key, &cache, &children, labelled("1")).await?;
        cleanup(&cache.list(key.namespace(), &Selector::everything())?, &[child], &children).await?;
        let observed = |deployment: &mut Deployment| {
            deployment.status.get_or_insert_default().observed_generation = deployment.metadata.generation;
            Ok(())
        };
        Ok(Some(Arc::new(update_status(&*deployment, &parents, observed).await?)))
    });
    config_maps.create(&config_map(&namespace, "stray", "")).await.unwrap();
    deployments.create(&deployment(&namespace, "web")).await.unwrap();
    let running = start(&factory).await;
    let observed = async || deployments.get(&namespace, "web").await.unwrap().status?.observed_generation;
    crate::support::eventually("the status", observed).await;
    let left = config_maps.list(Some(&namespace), &ListOptions::default()).await.unwrap();
    assert_eq!(left.iter().map(|left| left.name_any()).collect::<Vec<_>>(), ["web"]);
    running.stop().await.unwrap();
}
