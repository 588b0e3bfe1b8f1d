//! Objects that do not quite fit their Rust type.

use std::sync::Arc;

use kube::api::DynamicObject;
use remuda_generic::{CacheError, ResourceType, prelude::*};
use remuda_testenv::{Match, Method};
use serde_json::{Value, json};

use super::{Rig, next_events};
use crate::{
    controllers::{from_json, merge, start, until},
    logs::Logs,
    toys::{self, Part, ToyStatus, Widget, note_runs, resize, widget},
};

async fn store_newer_widget(rig: &Rig) -> impl AsyncFn() -> Value {
    let untyped = rig.outsider.dynamic_controller(&ResourceType::of::<Widget>());
    let parts =
        json!([{"name": "a", "count": 1, "colour": "red"}, {"name": "b", "count": 1, "colour": "blue"}]);
    let object = json!({"metadata": {"namespace": rig.ns, "name": "a"}, "spec": {"size": 1, "shape": "round", "parts": parts}});
    untyped.create(&from_json::<DynamicObject>(object)).await.unwrap();
    untyped
        .patch_status(&rig.ns, "a", &merge(json!({"status": {"mood": "fine"}})), &PatchParams::default())
        .await
        .unwrap();
    let ns = rig.ns.clone();
    async move || untyped.get(&ns, "a").await.unwrap().data
}

#[tokio::test(flavor = "multi_thread")]
async fn updates_statuses_and_finalizers_keep_unknown_fields_at_no_extra_request() {
    let rig = Rig::new().await;
    let (stored, widgets) = (store_newer_widget(&rig).await, rig.factory.controller::<Widget>());
    widgets.on_remove("tidy", async |_, _| Ok(None)).unwrap();
    let copy = async |widget: Arc<Widget>, status| Ok(ToyStatus { size: widget.spec.size, ..status });
    toys::register_widget_status_handler(&widgets, NoCondition, "size", copy);
    let _running = start(&rig.factory).await;
    let cached = || widgets.cache().get(&rig.ns, "a").unwrap().unwrap();
    until("the status", async || cached().status.as_ref().unwrap().size == 1).await;

    let (stale, mut edited) = (cached(), Widget::clone(&cached()));
    edited.spec.parts.reverse();
    edited.spec.parts[0].count = 2;
    edited.spec.parts.insert(0, Part { name: "c".into(), count: 1 });
    widgets.update(&edited).await.unwrap();
    assert!(widgets.update(&stale).await.unwrap_err().is_conflict());

    let parts = json!([{"name": "c", "count": 1}, {"name": "b", "count": 2, "colour": "blue"}, {"name": "a", "count": 1, "colour": "red"}]);
    let stored = stored().await;
    assert_eq!(
        (&stored["spec"], &stored["status"]["mood"]),
        (&json!({"size": 1, "shape": "round", "parts": parts}), &json!("fine"))
    );
    assert_eq!(
        (cached().finalizers().len(), rig.proxy.count(Match::method(Method::GET).path_contains("widgets/a"))),
        (1, 0)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_cache_they_are_kept_too_and_a_conflict_stays_one() {
    let rig = Rig::new().await;
    let (stored, widgets) = (store_newer_widget(&rig).await, rig.factory.controller::<Widget>());
    let mut edited = widgets.get(&rig.ns, "a").await.unwrap();
    edited.spec.parts.remove(0);
    widgets.update(&edited).await.unwrap();
    assert_eq!(
        stored().await["spec"],
        json!({"size": 1, "shape": "round", "parts": [{"name": "b", "count": 1, "colour": "blue"}]})
    );
    assert!(widgets.update(&edited).await.unwrap_err().is_conflict());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_undecodable_object_is_set_aside_by_name_and_stops_nothing_else() {
    let (logs, Rig { ns, factory, outsider, proxy: _proxy }) = (Logs::capture(), Rig::new().await);
    for name in ["early", "good", "late"] {
        outsider.controller::<Widget>().create(&widget(&ns, name, 1)).await.unwrap();
    }
    resize(&outsider, &ns, "early", -5).await;
    let widgets = factory.controller::<Widget>();
    let (runs, cache, mut events) = (note_runs(&widgets), widgets.cache(), widgets.informer().events());
    cache.add_indexer("all", |_| Ok(vec![String::new()])).unwrap();
    let _running = start(&factory).await;
    runs.has("late=1").await;
    resize(&outsider, &ns, "late", -5).await;
    resize(&outsider, &ns, "good", 2).await;
    runs.has("good=2").await;

    for name in ["early", "late"] {
        logs.has(&["WARN", &format!("{ns}/{name}"), "spec.size"]).await;
        assert!(
            matches!(cache.get(&ns, name), Err(CacheError::Undecodable { key, .. }) if key.name() == name)
        );
    }
    for read in [cache.list(None, &Selector::everything()), cache.get_by_index("all", "")] {
        assert!(
            read.unwrap_err().to_string().contains(&format!("{ns}/early: cannot decode field spec.size"))
        );
    }
    assert!(
        widgets
            .list(Some(&ns), &ListOptions::default())
            .await
            .unwrap_err()
            .to_string()
            .contains(&format!("{ns}/early"))
    );
    let lenient = cache.skipping_undecodable();
    assert_eq!(
        [lenient.list(None, &Selector::everything()), lenient.get_by_index("all", "")]
            .map(|read| read.unwrap().len()),
        [1, 1]
    );

    for name in ["early", "late"] {
        resize(&outsider, &ns, name, 3).await;
        runs.has(format!("{name}=3")).await;
    }
    assert_eq!(cache.get_by_index("all", "").unwrap().len(), 3);
    assert!(runs.all().iter().all(|run| !run.ends_with("gone")));
    assert_eq!(next_events(&mut events, 5).await, ["+good=1", "+late=1", "~good=2", "+early=3", "~late=3"]);
}
