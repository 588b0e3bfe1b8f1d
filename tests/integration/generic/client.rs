use futures::StreamExt;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap, rbac::v1::ClusterRole};
use kube::api::{Preconditions, WatchEvent};
use remuda_generic::{Impersonation, ResourceType, WriteOptions, prelude::*};
use serde_json::json;

use crate::{
    controllers::{config_map, deployment, from_json, merge, value_of},
    support::env,
    toys::{Gadget, GadgetClient, ToyStatus, Widget, WidgetClient, gadget, own_gadgets, setup, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn each_verb_works_in_a_namespace() {
    let (ns, factory, _) = setup().await;
    let client: WidgetClient = factory.controller::<Widget>();
    let mut watch = client.watch(Some(&ns), &WatchOptions::default()).await.unwrap();

    let mut created = client.create(&widget(&ns, "a", 1)).await.unwrap();
    assert!(client.create(&widget(&ns, "a", 1)).await.unwrap_err().is_already_exists());
    let event = watch.next().await;
    assert!(matches!(&event, Some(Ok(WatchEvent::Added(seen))) if *seen == created), "{event:?}");

    created.spec.size = 2;
    let mut updated = client.update(&created).await.unwrap();
    let stale = client.update(&created).await.unwrap_err();
    assert!(stale.is_conflict() && !stale.is_already_exists(), "{stale}");
    assert!(matches!(watch.next().await, Some(Ok(WatchEvent::Modified(seen))) if seen.spec.size == 2));

    updated.status = Some(ToyStatus { size: 2, ..ToyStatus::default() });
    let with_status = client.update_status(&updated).await.unwrap();
    assert_eq!(
        (client.get(&ns, "a").await.unwrap(), &with_status.status),
        (with_status.clone(), &updated.status)
    );

    let other_uid = DeleteParams::default()
        .preconditions(Preconditions { uid: Some("other".into()), resource_version: None });
    assert!(client.delete(&ns, "a", &other_uid).await.unwrap_err().is_conflict());
    client.delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    let missing = client.get(&ns, "a").await.unwrap_err();
    assert!(
        missing.is_not_found()
            && missing.to_string().starts_with(&format!("cannot get toys.remuda.test/v1 widgets {ns}/a"))
    );
    assert!(matches!(watch.skip(1).next().await, Some(Ok(WatchEvent::Deleted(_)))));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_verb_works_at_cluster_scope() {
    let (ns, factory, _) = setup().await;
    let client: GadgetClient = factory.controller::<Gadget>();
    let (ours, params) = (ListOptions::from(own_gadgets(&ns)), PatchParams::default());
    let mut watch =
        client.watch(&WatchOptions { labels: own_gadgets(&ns), ..WatchOptions::default() }).await.unwrap();

    let mut created = client.create(&gadget(&ns, 1)).await.unwrap();
    let event = watch.next().await;
    assert!(matches!(&event, Some(Ok(WatchEvent::Added(seen))) if *seen == created), "{event:?}");
    created.spec.size = 2;
    let mut updated = client.update(&created).await.unwrap();
    updated.status = Some(ToyStatus { size: 2, ..ToyStatus::default() });
    client.update_status(&updated).await.unwrap();
    client.patch(&ns, &merge(json!({"spec": {"size": 3}})), &params).await.unwrap();
    client.patch_status(&ns, &merge(json!({"status": {"note": "patched"}})), &params).await.unwrap();
    let answer = client.patch_subresource(&ns, "status", &merge(json!({})), &params).await.unwrap();
    assert_eq!(answer.data["status"], json!({"size": 2, "note": "patched", "conditions": []}));
    assert_eq!(client.get(&ns).await.unwrap().spec.size, 3);
    assert_eq!(client.list(&ours).await.unwrap().items.len(), 1);

    client.delete(&ns, &DeleteParams::default()).await.unwrap();
    assert!(client.get(&ns).await.unwrap_err().is_not_found());
    client.create(&gadget(&ns, 1)).await.unwrap();
    client.delete_collection(&ours, &DeleteParams::default()).await.unwrap();
    assert!(client.list(&ours).await.unwrap().items.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn every_patch_type_and_subresource_works() {
    let (ns, factory, _) = setup().await;
    let (client, params) = (factory.controller::<Deployment>(), PatchParams::default());
    client.create(&deployment(&ns, "web")).await.unwrap();
    let replicas = |deployment: Deployment| deployment.spec.unwrap().replicas;

    let json = Patch::Json(from_json(json!([{"op": "replace", "path": "/spec/replicas", "value": 2}])));
    assert_eq!(replicas(client.patch(&ns, "web", &json, &params).await.unwrap()), Some(2));
    assert_eq!(
        replicas(client.patch(&ns, "web", &merge(json!({"spec": {"replicas": 3}})), &params).await.unwrap()),
        Some(3)
    );
    let apply = Patch::Apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"replicas": 4}}));
    assert_eq!(
        replicas(client.patch(&ns, "web", &apply, &PatchParams::apply("test").force()).await.unwrap()),
        Some(4)
    );
    let sidecar = Patch::Strategic(
        json!({"spec": {"template": {"spec": {"containers": [{"name": "side", "image": "s"}]}}}}),
    );
    let pod = client.patch(&ns, "web", &sidecar, &params).await.unwrap().spec.unwrap().template.spec.unwrap();
    assert_eq!(pod.containers.len(), 2);

    let scale = client
        .patch_subresource(&ns, "web", "scale", &merge(json!({"spec": {"replicas": 5}})), &params)
        .await
        .unwrap();
    assert_eq!(
        (&*scale.types.unwrap().kind, replicas(client.get(&ns, "web").await.unwrap())),
        ("Scale", Some(5))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_side_apply_keeps_the_characters_that_yaml_would_not() {
    let (ns, factory, _) = setup().await;
    let text = "a\u{85}b \u{2028} c\u{2029}\u{7f}\u{9f}\u{feff}\u{ffff}é🐎";
    let apply = Patch::Apply(json!(config_map(&ns, "a", text)));
    let stored = factory.controller::<ConfigMap>().patch(&ns, "a", &apply, &PatchParams::apply("test")).await;
    assert_eq!(value_of(&stored.unwrap()), text);
}

#[tokio::test(flavor = "multi_thread")]
async fn lists_select_page_and_name_their_kind() {
    let (ns, factory, _) = setup().await;
    let client = factory.controller::<ConfigMap>();
    for name in ["a", "b", "c"] {
        let mut labelled = config_map(&ns, name, "");
        labelled.labels_mut().insert("name".into(), name.into());
        client.create(&labelled).await.unwrap();
    }
    let list = async |options: ListOptions| {
        let list = client.list(Some(&ns), &options).await.unwrap();
        (list.iter().map(|item| item.name_any()).collect::<String>(), list.metadata.continue_)
    };
    let not_b = ListOptions::from("name!=b".parse::<Selector>().unwrap());
    assert_eq!(list(not_b.clone()).await.0, "ac");
    assert_eq!(
        list(ListOptions { fields: FieldSelector::everything().named("b"), ..ListOptions::default() })
            .await
            .0,
        "b"
    );
    let (first, continue_token) = list(ListOptions { limit: Some(2), ..ListOptions::default() }).await;
    assert_eq!(
        (&*first, &*list(ListOptions { continue_token, ..ListOptions::default() }).await.0),
        ("ab", "c")
    );

    let untyped = factory.dynamic_controller(&ResourceType::of::<ConfigMap>());
    let items = untyped.list(Some(&ns), &ListOptions::default()).await.unwrap().items;
    assert!(items.len() == 3 && items.iter().all(|item| item.types.as_ref().unwrap().kind == "ConfigMap"));

    client.delete_collection(&ns, &not_b, &DeleteParams::default()).await.unwrap();
    assert_eq!(list(ListOptions::default()).await.0, "b");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_impersonating_client_has_the_rights_of_the_other() {
    let (ns, factory, _) = setup().await;
    let rule = from_json(json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}));
    let reader = env().await.user("reader", Some(&ns), vec![rule]).await.unwrap();
    let admin = factory.controller::<ConfigMap>();
    admin.create(&config_map(&ns, "a", "1")).await.unwrap();

    let client = admin.with_impersonation(&Impersonation::user(reader.name())).unwrap();
    assert_eq!(value_of(&client.get(&ns, "a").await.unwrap()), "1");
    let denied = client.delete(&ns, "a", &DeleteParams::default()).await.unwrap_err();
    assert!(denied.is_forbidden() && denied.to_string().ends_with(r#"grant "delete""#), "{denied}");

    let master =
        Impersonation { groups: vec!["system:masters".into()], ..Impersonation::user(reader.name()) };
    admin.with_impersonation(&master).unwrap().delete(&ns, "a", &DeleteParams::default()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dry_run_client_changes_nothing() {
    let (ns, factory, _) = setup().await;
    let real = factory.controller::<ConfigMap>();
    let kept = real.create(&config_map(&ns, "a", "1")).await.unwrap();
    let dry = real.with_write_options(WriteOptions { dry_run: true, field_manager: None });
    dry.create(&config_map(&ns, "b", "1")).await.unwrap();
    assert_eq!(value_of(&dry.update(&config_map(&ns, "a", "2")).await.unwrap()), "2");
    dry.patch(&ns, "a", &merge(json!({"data": null})), &PatchParams::default()).await.unwrap();
    dry.delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    dry.delete_collection(&ns, &ListOptions::default(), &DeleteParams::default()).await.unwrap();
    assert_eq!(real.list(Some(&ns), &ListOptions::default()).await.unwrap().items, [kept]);
}

#[tokio::test(flavor = "multi_thread")]
async fn names_stay_names() {
    let (ns, factory, _) = setup().await;
    let (client, params) = (factory.controller::<ConfigMap>(), DeleteParams::default());
    client.create(&config_map(&ns, "a", "1")).await.unwrap();
    for (namespace, name) in [
        (&*ns, ""),
        (&ns, "."),
        (&ns, "../configmaps/a"),
        ("", "a"),
        ("..", "a"),
        (&format!("{ns}/configmaps/a?"), "x"),
    ] {
        let refused = client.delete(namespace, name, &params).await.unwrap_err();
        assert!(refused.status().is_none(), "{refused}");
    }
    assert!(client.delete(&ns, "a?x=", &params).await.unwrap_err().is_not_found());
    assert!(client.list(Some(""), &ListOptions::default()).await.is_err());
    assert!(client.delete_collection("", &ListOptions::default(), &params).await.is_err());
    assert!(
        client.patch_subresource(&ns, "a", "../a", &merge(json!({})), &PatchParams::default()).await.is_err()
    );
    assert_eq!(value_of(&client.get(&ns, "a").await.unwrap()), "1");

    let (roles, odd) = (factory.controller::<ClusterRole>(), format!("{ns}:a b?c#d,e=f"));
    roles.create(&from_json(json!({"metadata": {"name": odd}}))).await.unwrap();
    let by_name = ListOptions { fields: FieldSelector::everything().named(&odd), ..ListOptions::default() };
    assert_eq!(roles.list(&by_name).await.unwrap().items, [roles.get(&odd).await.unwrap()]);
}
