//! The small functions and the mocks that `api_group!` makes.

use std::sync::Arc;

use kube::api::DynamicObject;
use remuda_apps_v1::{self as apps, Deployment, MockDeploymentClient, prelude::*};
use serde_json::json;

use crate::controllers::{Journal, deployment, factory, from_json, namespace, start};

async fn scaled(mut deployment: Deployment) -> Result<Deployment, HandlerError> {
    deployment.spec.get_or_insert_default().replicas = Some(7);
    Ok(deployment)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_typed_handler_made_generic_runs_in_the_chain_and_saves_its_edit() {
    let (namespace, seen) = (namespace().await, Journal::new());
    let factory = factory(&namespace).await;
    let deployments = apps::new_deployment_controller(&factory);
    let (client, journal) = (deployments.clone(), seen.clone());
    let scale = async move |_, deployment| {
        apps::update_deployment_deep_copy_on_change(&client, deployment, scaled).await
    };
    deployments.add_generic_handler("scale", apps::from_deployment_handler_to_handler(scale));
    deployments.on_change("note", async move |_, deployment| {
        journal.push(
            deployment.map(|deployment| {
                (deployment.metadata.generation, deployment.spec.clone().unwrap().replicas)
            }),
        );
        Ok(None)
    });
    let running = start(&factory).await;
    deployments.create(&deployment(&namespace, "web")).await.unwrap();
    assert_eq!(seen.until(|all| !all.is_empty()).await[0], Some((Some(2), Some(7))));
    deployments.delete(&namespace, "web", &DeleteParams::default()).await.unwrap();
    seen.has(None).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_generic_handler_keeps_unknown_fields_and_names_a_bad_one() {
    let handler = apps::from_deployment_handler_to_handler(async |_, deployment: Option<Arc<Deployment>>| {
        Ok(Some(Arc::new(scaled(Deployment::clone(&deployment.unwrap())).await?)))
    });
    let call = |replicas| {
        let mut object: DynamicObject = from_json(json!(deployment("shop", "web")));
        (object.data["spec"]["future"], object.data["spec"]["replicas"]) = (json!(true), replicas);
        handler.call(Key::of(&object), Some(Arc::new(object)))
    };
    let spec = &call(json!(1)).await.unwrap().unwrap().data["spec"];
    assert_eq!([&spec["future"], &spec["replicas"]], [&json!(true), &json!(7)]);
    assert!(call(json!("many")).await.unwrap_err().to_string().contains("spec.replicas"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deep_copy_is_saved_only_if_it_was_changed_and_not_yet_saved() {
    use apps::update_deployment_deep_copy_on_change as change;
    let (silent, web) = (Arc::new(MockDeploymentClient::new()), Some(Arc::new(deployment("shop", "web"))));
    assert_eq!(change(&silent, None, scaled).await.unwrap(), None);
    assert_eq!(change(&silent, web.clone(), async |same| Ok(same)).await.unwrap(), web);
    assert_eq!(change(&silent, web.clone(), async |_| Err("no".into())).await.unwrap_err().to_string(), "no");
    let saved_by_hand = async |mut saved: Deployment| {
        saved.metadata.resource_version = Some("2".into());
        scaled(saved).await
    };
    assert_eq!(
        change(&silent, web.clone(), saved_by_hand).await.unwrap().unwrap().resource_version().unwrap(),
        "2"
    );

    let mut client = MockDeploymentClient::new();
    client.expect_update().once().returning(|_| Err(ClientError::conflict("web")));
    let only_an_empty_struct = async |mut deployment: Deployment| {
        deployment.spec.get_or_insert_default().strategy = Some(Default::default());
        Ok(deployment)
    };
    assert!(change(&Arc::new(client), web, only_an_empty_struct).await.unwrap_err().is_conflict());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mock_interface_hands_out_mock_controllers_and_caches() {
    let mut cache = apps::MockDeploymentCache::new();
    let web = Arc::new(deployment("shop", "web"));
    cache.expect_list().withf(|namespace, _| *namespace == Some("shop")).return_once(|_, _| Ok(vec![web]));
    let mut controller = apps::MockDeploymentController::new();
    controller.expect_cache().return_once(|| Arc::new(cache));
    controller
        .expect_enqueue()
        .once()
        .withf(|namespace, name| (namespace, name) == ("shop", "web"))
        .return_const(());
    controller.expect_list().once().returning(|_, _| Err(ClientError::forbidden("deployments")));
    let mut group = apps::MockInterface::new();
    group.expect_deployment().return_once(|| Arc::new(controller));

    let deployments = (&group as &dyn apps::Interface).deployment();
    for cached in deployments.cache().list(Some("shop"), &Selector::everything()).unwrap() {
        deployments.enqueue("shop", &cached.name_any());
    }
    let client: apps::DeploymentClient = deployments;
    assert!(client.list(None, &ListOptions::default()).await.unwrap_err().is_forbidden());
}
