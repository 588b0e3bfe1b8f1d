use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::ClusterRole};
use remuda_generic::prelude::*;
use serde_json::json;

use super::start_filled;
use crate::{
    controllers::{config_map, from_json, merge, start, until, value_of},
    support::env,
    toys::{self, Gadget, READY, ToyStatus, Widget, gadget, note_runs, resize, setup, status_where, widget},
};

/// A Widget gets one ConfigMap for each unit of its size. Sizes from 100 mean something else.
fn register(factory: &SharedControllerFactory, options: GeneratingHandlerOptions) {
    let apply =
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()).with_kind::<ClusterRole>();
    let generate = async |widget: std::sync::Arc<Widget>, status: ToyStatus| {
        let (name, size) = (widget.name_any(), widget.spec.size);
        let children = match size {
            100 => Children::Unchanged,
            101 => return Err("it broke".into()),
            102 => ObjectSet::new().with(&config_map("kube-public", &name, "")).into(),
            103 => {
                ObjectSet::new().with(&from_json::<ClusterRole>(json!({"metadata": {"name": name}}))).into()
            }
            _ => (0..size)
                .fold(ObjectSet::new(), |set, at| {
                    set.with(&config_map("", &format!("{name}-{at}"), &size.to_string()))
                })
                .into(),
        };
        Ok((children, ToyStatus { size, ..status }))
    };
    toys::register_widget_generating_handler(
        &factory.controller::<Widget>(),
        apply,
        READY,
        "parts",
        generate,
        options,
    );
}

async fn children(outsider: &SharedControllerFactory, namespace: &str) -> Vec<String> {
    let all =
        outsider.controller::<ConfigMap>().list(Some(namespace), &ListOptions::default()).await.unwrap();
    all.iter().map(|child| format!("{}={}", child.name_any(), value_of(child))).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn children_follow_what_the_handler_wants() {
    let (ns, factory, outsider) = setup().await;
    register(&factory, GeneratingHandlerOptions::default());
    let _running = start(&factory).await;
    let parent = outsider.controller::<Widget>().create(&widget(&ns, "a", 2)).await.unwrap();
    let after = async |size: u8| {
        resize(&outsider, &ns, "a", size.into()).await;
        status_where(&outsider, &ns, "a", |status| status.size == size && READY.is_true(status)).await;
        children(&outsider, &ns).await
    };
    assert_eq!(after(2).await, ["a-0=2", "a-1=2"]);
    let child = outsider.controller::<ConfigMap>().get(&ns, "a-0").await.unwrap();
    let reference = &child.owner_references()[0];
    assert_eq!(
        (Some(&reference.uid), reference.controller, reference.block_owner_deletion),
        (parent.metadata.uid.as_ref(), Some(true), Some(false))
    );

    assert_eq!(after(1).await, ["a-0=1"]);
    assert_eq!(after(100).await, ["a-0=1"], "unchanged is not the empty set");
    for (size, complaint) in
        [(101, "it broke"), (102, "allow_cross_namespace"), (103, "allow_cluster_scoped")]
    {
        resize(&outsider, &ns, "a", size).await;
        let failed =
            status_where(&outsider, &ns, "a", |status| status.conditions[0].message.contains(complaint))
                .await;
        assert_eq!((failed.size, children(&outsider, &ns).await), (100, vec!["a-0=1".to_owned()]));
    }
    assert!(after(0).await.is_empty());
    assert!(outsider.controller::<Widget>().get(&ns, "a").await.unwrap().finalizers().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_changed_child_runs_its_parent_and_is_repaired() {
    let (ns, factory, outsider) = setup().await;
    register(&factory, GeneratingHandlerOptions::default());
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let (config_maps, params) = (outsider.controller::<ConfigMap>(), PatchParams::default());
    let repaired = async || until("the repair", async || children(&outsider, &ns).await == ["a-0=1"]).await;
    repaired().await;
    config_maps
        .patch(&ns, "a-0", &merge(json!({"data": {"value": "x", "theirs": "y"}})), &params)
        .await
        .unwrap();
    repaired().await;
    assert_eq!(config_maps.get(&ns, "a-0").await.unwrap().data.unwrap()["theirs"], "y");
    config_maps
        .patch(&ns, "a-0", &merge(json!({"metadata": {"labels": null}, "data": {"value": "x"}})), &params)
        .await
        .unwrap();
    repaired().await;
    config_maps.delete(&ns, "a-0", &DeleteParams::default()).await.unwrap();
    repaired().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unique_apply_leaves_drift_until_the_parent_changes() {
    let (ns, factory, outsider) = setup().await;
    register(
        &factory,
        GeneratingHandlerOptions { unique_apply_for_resource_version: true, ..Default::default() },
    );
    let runs = note_runs(&factory.controller::<Widget>());
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    runs.until(|all| all.len() == 2).await;
    outsider.controller::<ConfigMap>().delete(&ns, "a-0", &DeleteParams::default()).await.unwrap();
    runs.until(|all| all.len() == 3).await;
    assert!(children(&outsider, &ns).await.is_empty());
    resize(&outsider, &ns, "a", 2).await;
    until("the children", async || children(&outsider, &ns).await.len() == 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_scoped_parent_owns_children_of_both_scopes() {
    let (ns, factory, outsider) = setup().await;
    let apply = factory
        .apply()
        .with_cache_types(&factory.controller::<ConfigMap>())
        .with_cache_types(&factory.controller::<ClusterRole>());
    let generate = async |gadget: std::sync::Arc<Gadget>, status| {
        let role: ClusterRole = from_json(json!({"metadata": {"name": gadget.name_any()}}));
        Ok((ObjectSet::new().with(&role).with(&config_map(&gadget.name_any(), "child", "1")), status))
    };
    let options = GeneratingHandlerOptions { allow_cluster_scoped: true, ..Default::default() };
    toys::register_gadget_generating_handler(
        &factory.controller::<Gadget>(),
        apply,
        READY,
        &ns,
        generate,
        options,
    );
    let _running = start(&factory).await;

    let (gadgets, roles) = (outsider.controller::<Gadget>(), outsider.controller::<ClusterRole>());
    gadgets.create(&gadget(&ns, 1)).await.unwrap();
    until("the condition", async || READY.is_true(&gadgets.get(&ns).await.unwrap().status)).await;
    assert_eq!(children(&outsider, &ns).await, ["child=1"]);
    assert_eq!(roles.get(&ns).await.unwrap().owner_references()[0].kind, "Gadget");
    gadgets.delete(&ns, &DeleteParams::default()).await.unwrap();
    until("the children to go", async || {
        roles.get(&ns).await.is_err() && children(&outsider, &ns).await.is_empty()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn converging_takes_one_write_an_object_and_restarting_takes_none() {
    let (ns, _, outsider) = setup().await;
    for parent in 0..10 {
        outsider.controller::<Widget>().create(&widget(&ns, &format!("p{parent}"), 3)).await.unwrap();
    }
    for (expected_runs, expected_writes) in [(20, 40), (10, 0)] {
        let identity = env().await.admin("parts").await.unwrap();
        let factory = toys::factory_on(identity.config(), &ns).await;
        register(&factory, GeneratingHandlerOptions::default());
        let runs = note_runs(&factory.controller::<Widget>());
        let running = start_filled(&factory).await;
        runs.until(|all| all.len() >= expected_runs).await;
        running.stop().await.unwrap();
        let requests = env().await.requests_by(&identity).await.unwrap();
        assert_eq!(requests.iter().filter(|request| request.is_write()).count(), expected_writes);
    }
    assert_eq!(children(&outsider, &ns).await.len(), 30);
}
