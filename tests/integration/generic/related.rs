use std::sync::atomic::{AtomicU32, Ordering};

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::prelude::*;
use serde_json::json;

use crate::{
    controllers::{Journal, config_map, merge, start, value_of},
    logs::Logs,
    toys::{Gadget, Widget, gadget, note_runs, setup, widget},
};

fn named_by_value(config_map: &ConfigMap) -> Result<Vec<Key>, HandlerError> {
    Ok(vec![Key::new(config_map.namespace().as_deref(), &value_of(config_map))])
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resolver_wakes_the_old_target_and_the_new() {
    let (ns, factory, outsider) = setup().await;
    let (widgets, others) = (factory.controller::<Widget>(), outsider.controller::<ConfigMap>());
    let relation = related::watch("by value", named_by_value, &widgets, &factory.controller::<ConfigMap>());
    let runs = note_runs(&widgets);
    let _running = start(&factory).await;
    let woken = async |count| {
        runs.until(|all| all.len() == count).await;
        let mut woken = runs.take();
        woken.sort();
        woken.join(", ")
    };
    others.create(&config_map(&ns, "link", "a")).await.unwrap();
    assert_eq!(woken(1).await, "a gone");
    others.update(&config_map(&ns, "link", "b")).await.unwrap();
    assert_eq!(woken(2).await, "a gone, b gone");
    others.delete(&ns, "link", &DeleteParams::default()).await.unwrap();
    assert_eq!(woken(1).await, "b gone");

    relation.unregister();
    let source = factory.controller::<ConfigMap>();
    related::watch_filtered(
        "all",
        EventFilter::labels_changed(),
        related::trigger_all_key,
        &widgets,
        &source,
    );
    source.create(&config_map(&ns, "link", "c")).await.unwrap();
    assert_eq!(woken(1).await, "_all_ gone");
    source.update(&config_map(&ns, "link", "d")).await.unwrap();
    widgets.enqueue(&ns, "marker");
    assert_eq!(runs.has("marker gone").await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_resolver_is_logged_and_retried() {
    let (logs, (ns, factory, _)) = (Logs::capture(), setup().await);
    let (widgets, source, calls) =
        (factory.controller::<Widget>(), factory.controller::<ConfigMap>(), AtomicU32::new(0));
    let flaky = move |config_map: &ConfigMap| match calls.fetch_add(1, Ordering::SeqCst) {
        0 => Err("it broke".into()),
        1 => panic!("on purpose"),
        _ => named_by_value(config_map),
    };
    related::watch("flaky", flaky, &widgets, &source);
    let runs = note_runs(&widgets);
    let _running = start(&factory).await;
    source.create(&config_map(&ns, "link", "a")).await.unwrap();
    runs.has("a gone").await;
    logs.has(&["resolver flaky: it broke", &format!("{ns}/link")]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owned_object_wakes_its_owners_of_both_scopes_also_when_it_lets_go() {
    let (ns, factory, outsider) = setup().await;
    let (widgets, gadgets, owned) =
        (factory.controller::<Widget>(), factory.controller::<Gadget>(), factory.controller::<ConfigMap>());
    let mut child = config_map(&ns, "child", "");
    child.owner_references_mut().extend(widgets.create(&widget(&ns, "a", 1)).await.unwrap().owner_ref(&()));
    child.owner_references_mut().extend(gadgets.create(&gadget(&ns, 1)).await.unwrap().owner_ref(&()));
    related::watch_owned(&widgets, &owned);
    related::watch_owned(&gadgets, &owned);
    let (widget_runs, gadget_runs) = (note_runs(&widgets), Journal::new());
    let journal = gadget_runs.clone();
    gadgets.on_change("note", async move |_, gadget| {
        journal.push((gadget.is_some(), run::cause().unwrap().to_string()));
        Ok(None)
    });
    let _running = start(&factory).await;
    gadget_runs.until(|all| all.len() == 1).await;
    widget_runs.until(|all| all.len() == 1).await;

    let others = outsider.controller::<ConfigMap>();
    others.create(&child).await.unwrap();
    gadget_runs.has((true, format!("ConfigMap {ns}/child created"))).await;
    widget_runs.until(|all| all.len() == 2).await;
    others
        .patch(&ns, "child", &merge(json!({"metadata": {"ownerReferences": null}})), &PatchParams::default())
        .await
        .unwrap();
    gadget_runs.has((true, format!("ConfigMap {ns}/child changed"))).await;
    assert_eq!(widget_runs.until(|all| all.len() == 3).await, ["a=1"; 3]);
}
