use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::{prelude::*, run::Departure};
use serde_json::json;

use super::{Rig, next_events};
use crate::{
    controllers::{Journal, config_map, merge, start, until},
    logs::Logs,
    support::env,
    toys::{self, Widget, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_recreated_object_is_a_delete_and_then_an_add_with_fresh_state() {
    let patient = KindOptions::new().backoff(Backoff::from_fn(|_| std::time::Duration::from_secs(3600)));
    let rig = Rig::with(|builder| builder.kind::<Widget>(patient)).await;
    let (widgets, others, runs) =
        (rig.factory.controller::<Widget>(), rig.outsider.controller::<Widget>(), Journal::new());
    let (mut events, journal) = (widgets.informer().events(), runs.clone());
    widgets.on_change("fail", async move |_, widget| {
        journal.push((widget.as_ref().map(|widget| widget.spec.size), run::attempt().unwrap()));
        widget.map_or(Ok(None), |_| Err("it broke".into()))
    });
    let _running = start(&rig.factory).await;
    others.create(&widget(&rig.ns, "a", 1)).await.unwrap();
    runs.has((Some(1), 1)).await;
    let recreate = async |size| {
        others.delete(&rig.ns, "a", &DeleteParams::default()).await.unwrap();
        others.create(&widget(&rig.ns, "a", size)).await.unwrap();
    };
    recreate(2).await;
    runs.has((Some(2), 1)).await;
    rig.while_disconnected(recreate(3)).await;
    assert_eq!(
        runs.has((Some(3), 1)).await,
        [(Some(1), 1), (None, 1), (Some(2), 1), (None, 1), (Some(3), 1)]
    );
    assert_eq!(next_events(&mut events, 5).await, ["+a=1", "-a=1", "+a=2", "-a=2", "+a=3"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn leaving_the_selector_is_told_from_deletion_and_costs_nothing() {
    let mine = KindOptions::new().labels("shard=mine".parse().unwrap());
    let (logs, Rig { ns, factory, outsider, proxy: _proxy }) =
        (Logs::capture(), Rig::with(|builder| builder.kind::<Widget>(mine)).await);
    let (widgets, others, departures) =
        (factory.controller::<Widget>(), outsider.controller::<Widget>(), Journal::new());
    widgets.on_remove("tidy", async |_, _| Ok(None)).unwrap();
    let apply = factory.apply().with_cache_types(&factory.controller::<ConfigMap>());
    let generate = async |widget: std::sync::Arc<Widget>, status| {
        Ok((ObjectSet::new().with(&config_map("", &widget.name_any(), "")), status))
    };
    toys::register_widget_generating_handler(
        &widgets,
        apply,
        NoCondition,
        "child",
        generate,
        GeneratingHandlerOptions::default(),
    );
    let journal = departures.clone();
    widgets.on_change("note", async move |key, widget| {
        widget.is_none().then(|| journal.push((key.name().to_owned(), run::departure())));
        Ok(None)
    });
    let _running = start(&factory).await;
    let has_child = async |name| outsider.controller::<ConfigMap>().get(&ns, name).await.is_ok();
    for name in ["moved", "deleted"] {
        let mut labelled = widget(&ns, name, 1);
        labelled.labels_mut().insert("shard".into(), "mine".into());
        others.create(&labelled).await.unwrap();
        until("the child", async || has_child(name).await).await;
    }

    let params = PatchParams::default();
    others
        .patch(&ns, "moved", &merge(json!({"metadata": {"labels": {"shard": "theirs"}}})), &params)
        .await
        .unwrap();
    others.delete(&ns, "deleted", &DeleteParams::default()).await.unwrap();
    departures.has(("moved".to_owned(), Some(Departure::LeftFilter))).await;
    departures.has(("deleted".to_owned(), Some(Departure::Deleted))).await;
    assert_eq!(logs.lines(&["INFO", "left the cache's filter"]).len(), 1);

    // The new replica's writes to the child wake the key here too.
    outsider
        .controller::<ConfigMap>()
        .patch(&ns, "moved", &merge(json!({"data": {"value": "x"}})), &params)
        .await
        .unwrap();
    departures.has(("moved".to_owned(), None)).await;
    assert_eq!([has_child("moved").await, has_child("deleted").await], [true, false]);
    assert_eq!(others.get(&ns, "moved").await.unwrap().finalizers(), ["wrangler.cattle.io/tidy"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_processes_neither_lose_nor_double_each_other_s_finalizers() {
    let (ns, first, outsider) = toys::setup().await;
    let (second, cleaned) = (toys::factory_on(env().await.config(), &ns).await, Journal::new());
    let mut running = Vec::new();
    for (factory, name) in [(&first, "one"), (&second, "two")] {
        let journal = cleaned.clone();
        let cleanup = async move |key, _| {
            journal.push((name, key));
            Ok(None)
        };
        factory.controller::<Widget>().on_remove(name, cleanup).unwrap();
        running.push(start(factory).await);
    }
    let widgets = outsider.controller::<Widget>();
    for number in 0..100 {
        widgets.create(&widget(&ns, &format!("w{number}"), 1)).await.unwrap();
    }
    let all = async || widgets.list(Some(&ns), &ListOptions::default()).await.unwrap().items;
    until("two finalizers on each", async || all().await.iter().all(|widget| widget.finalizers().len() >= 2))
        .await;
    assert!(all().await.iter().all(|widget| matches!(widget.finalizers(), [a, b] if a != b)));
    widgets.delete_collection(&ns, &ListOptions::default(), &DeleteParams::default()).await.unwrap();
    until("all to go", async || all().await.is_empty()).await;
    assert_eq!(cleaned.all().into_iter().collect::<std::collections::HashSet<_>>().len(), 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_takes_over_as_if_it_had_just_started() {
    let (ns, factory, _) = toys::setup().await;
    let widgets = factory.controller::<Widget>();
    let runs = toys::note_runs(&widgets);
    factory.start().await;
    factory.ready().await.unwrap();
    for name in ["gone", "recreated"] {
        widgets.create(&widget(&ns, name, 1)).await.unwrap();
        widgets.delete(&ns, name, &DeleteParams::default()).await.unwrap();
    }
    widgets.create(&widget(&ns, "recreated", 2)).await.unwrap();
    let running = start(&factory).await;
    runs.has("recreated=2").await;
    running.stop().await.unwrap();
    assert_eq!(runs.all(), ["recreated=2"]);
}
