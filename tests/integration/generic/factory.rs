use std::{num::NonZeroU32, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::GroupVersionKind;
use remuda_generic::{RateLimit, RunError, prelude::*};
use remuda_testenv::{FaultProxy, Match};
use serde_json::json;
use tokio::{sync::Barrier, time::Instant};

use crate::{
    controllers::{Journal, builder, config_map, from_json, merge, namespace, start, until},
    support::env,
    toys::{self, Widget, note_runs, resize, setup, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_kind_is_watched_once_and_only_when_it_is_read() {
    let (ns, proxy) = (toys::namespace().await, FaultProxy::start(env().await.config()).await.unwrap());
    let factory = toys::factory_on(proxy.config(), &ns).await;
    let (first, second) =
        (note_runs(&factory.controller::<Widget>()), note_runs(&toys::new_widget_controller(&factory)));
    let untyped = factory
        .discover_controller(&GroupVersionKind::gvk("toys.remuda.test", "v1", "Widget"))
        .await
        .unwrap()
        .cache();
    let running = start(&factory).await;
    factory.controller::<ConfigMap>().create(&config_map(&ns, "written", "")).await.unwrap();
    factory.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    first.has("a=1").await;
    second.has("a=1").await;
    assert!(untyped.get(&ns, "a").unwrap().is_some());
    assert_eq!((proxy.count(Match::list()), proxy.count(Match::watch())), (1, 1));
    assert_eq!(factory.run(async {}).await, Err(RunError::AlreadyRan));
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kind_overrides_the_factory_s_selectors() {
    let (ns, _, outsider) = setup().await;
    let defaults = KindOptions::new().namespace(&ns).labels("keep".parse().unwrap());
    let by_name =
        KindOptions::new().labels(Selector::everything()).fields("metadata.name!=a".parse().unwrap());
    let factory = SharedControllerFactory::builder()
        .defaults(defaults)
        .kind::<ConfigMap>(by_name)
        .build(env().await.client().unwrap());
    let mut kept = widget(&ns, "a", 1);
    kept.labels_mut().insert("keep".into(), String::new());
    for (widget, name) in [(kept, "a"), (widget(&ns, "b", 1), "b")] {
        outsider.controller::<Widget>().create(&widget).await.unwrap();
        outsider.controller::<ConfigMap>().create(&config_map(&ns, name, "")).await.unwrap();
    }
    let (widgets, config_maps) =
        (factory.controller::<Widget>().cache(), factory.controller::<ConfigMap>().cache());
    let _running = start(&factory).await;
    assert_eq!(["a", "b"].map(|name| widgets.get(&ns, name).unwrap().is_some()), [true, false]);
    assert_eq!(["a", "b"].map(|name| config_maps.get(&ns, name).unwrap().is_some()), [false, true]);
}

#[tokio::test(flavor = "multi_thread")]
async fn several_namespaces_need_only_a_role_in_each() {
    let ((first, _, outsider), second) = (setup().await, namespace().await);
    let rule =
        json!({"apiGroups": ["toys.remuda.test"], "resources": ["widgets"], "verbs": ["list", "watch"]});
    let user = env().await.user("two", Some(&first), vec![from_json(rule.clone())]).await.unwrap();
    let metadata = json!({"namespace": second, "name": "reader"});
    outsider
        .controller::<remuda_rbac_v1::Role>()
        .create(&from_json(json!({"metadata": metadata, "rules": [rule]})))
        .await
        .unwrap();
    let binding = json!({"metadata": metadata, "roleRef": {"kind": "Role", "name": "reader"}, "subjects": [{"kind": "User", "name": user.name()}]});
    outsider.controller::<remuda_rbac_v1::RoleBinding>().create(&from_json(binding)).await.unwrap();
    outsider.controller::<Widget>().create(&widget(&first, "a", 1)).await.unwrap();

    let both = KindOptions::new().namespaces([&first, &second, &first]);
    let factory = builder(&first).kind::<Widget>(both).connect(user.config()).await.unwrap();
    let runs = note_runs(&factory.controller::<Widget>());
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&second, "b", 2)).await.unwrap();
    runs.has("a=1").await;
    runs.has("b=2").await;
    assert_eq!(factory.controller::<Widget>().cache().list(None, &Selector::everything()).unwrap().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn as_many_keys_run_at_once_as_there_are_workers() {
    let ns = toys::namespace().await;
    let factory = builder(&ns)
        .kind::<Widget>(KindOptions::new().workers(8))
        .connect(env().await.config())
        .await
        .unwrap();
    let (widgets, barrier, marks) =
        (factory.controller::<Widget>(), Arc::new(Barrier::new(8)), Journal::new());
    let journal = marks.clone();
    widgets.on_change("meet", async move |_, _| {
        journal.push(1);
        barrier.wait().await;
        journal.push(-1);
        Ok(None)
    });
    (0..16).for_each(|key| widgets.enqueue(&ns, &key.to_string()));
    let _running = start(&factory).await;
    let marks = marks.until(|all| all.len() == 32).await;
    assert_eq!((1..=32).map(|end| marks[..end].iter().sum::<i32>()).max(), Some(8));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resync_runs_every_key_without_a_request() {
    let (ns, proxy) = (toys::namespace().await, FaultProxy::start(env().await.config()).await.unwrap());
    let often =
        KindOptions::new().resync(Duration::from_millis(100)).filter(EventFilter::generation_changed());
    let factory = builder(&ns).kind::<Widget>(often).connect(proxy.config()).await.unwrap();
    let runs = note_runs(&factory.controller::<Widget>());
    factory.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let _running = start(&factory).await;
    runs.until(|all| all.len() >= 4).await;
    assert_eq!(proxy.count(Match::list()), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_filter_holds_back_updates_but_not_the_cache() {
    let (ns, _, outsider) = setup().await;
    let ready = EventFilter::new(|_: &Widget, new: &Widget| {
        new.status.as_ref().is_some_and(|status| status.note == "go")
    });
    let filter = EventFilter::generation_changed()
        .or(EventFilter::labels_changed())
        .or(EventFilter::annotations_changed())
        .or(ready);
    let factory = builder(&ns)
        .kind::<Widget>(KindOptions::new().filter(filter).workers(1))
        .connect(env().await.config())
        .await
        .unwrap();
    let (widgets, others, params) =
        (factory.controller::<Widget>(), outsider.controller::<Widget>(), PatchParams::default());
    let runs = note_runs(&widgets);
    let _running = start(&factory).await;
    others.create(&widget(&ns, "a", 1)).await.unwrap();
    runs.has("a=1").await;

    others.patch_status(&ns, "a", &merge(json!({"status": {"note": "wait"}})), &params).await.unwrap();
    others.create(&widget(&ns, "marker", 1)).await.unwrap();
    assert_eq!(runs.has("marker=1").await.len(), 2);
    assert!(widgets.cache().get(&ns, "a").unwrap().unwrap().status.is_some());

    resize(&outsider, &ns, "a", 2).await;
    runs.until(|all| all.len() == 3).await;
    for (field, expected) in [("labels", 4), ("annotations", 5)] {
        others.patch(&ns, "a", &merge(json!({"metadata": {field: {"a": "b"}}})), &params).await.unwrap();
        runs.until(|all| all.len() == expected).await;
    }
    others.patch_status(&ns, "a", &merge(json!({"status": {"note": "go"}})), &params).await.unwrap();
    runs.until(|all| all.len() == 6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_rate_limit_spaces_requests() {
    let ns = namespace().await;
    let limit = RateLimit::per_second(NonZeroU32::new(20).unwrap(), NonZeroU32::MIN);
    let factory = builder(&ns).rate_limit(limit).connect(env().await.config()).await.unwrap();
    let (client, started) = (factory.controller::<ConfigMap>(), Instant::now());
    futures::future::join_all((0..11).map(|_| client.get(&ns, "a"))).await;
    assert!(started.elapsed() >= Duration::from_millis(500));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_periodic_task_outlives_its_failures_and_ends_when_unregistered() {
    let (factory, calls) = (setup().await.1, Journal::new());
    let (journal, held) = (calls.clone(), Arc::new(()));
    let holder = held.clone();
    let task = factory.every("tick", Duration::from_millis(10), async move || {
        let _holder = &holder;
        journal.push(());
        assert_ne!(journal.all().len(), 1, "on purpose");
        Err("it broke".into())
    });
    let _running = start(&factory).await;
    calls.until(|all| all.len() >= 3).await;
    task.unregister();
    until("the task to end", async || Arc::strong_count(&held) == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stopped_factory_is_not_ready_even_if_it_has_no_cache() {
    let factory = crate::controllers::outsider().await;
    factory.ready().await.unwrap();
    factory.abort();
    assert!(factory.ready().await.unwrap_err().to_string().contains("the factory has stopped"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_predicate_that_panics_for_one_kind_leaves_the_handler_on_the_others() {
    let (ns, factory, outsider) = crate::toys::setup().await;
    let seen = Journal::new();
    let journal = seen.clone();
    let accepts = |gvk: &kube::core::GroupVersionKind| {
        assert_ne!(gvk.kind, "Secret", "this panic is the test's own");
        gvk.kind == "ConfigMap"
    };
    factory.on_change_matching("note", accepts, async move |object| {
        journal.push(object.name_any());
        Ok(None)
    });
    let _running = start(&factory).await;
    for name in ["first", "second"] {
        outsider
            .controller::<k8s_openapi::api::core::v1::ConfigMap>()
            .create(&crate::controllers::config_map(&ns, name, "1"))
            .await
            .unwrap();
        seen.has(name).await;
    }
}
