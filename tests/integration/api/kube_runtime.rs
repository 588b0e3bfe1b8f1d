//! kube-runtime's controllers, reflectors, conditions and predicates on a factory's informers.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::{
    core::Expression,
    runtime::{
        Controller, WatchStreamExt,
        controller::Action,
        predicates,
        reflector::{self, ObjectRef},
        wait::{Condition, conditions},
    },
};
use remuda_generic::{
    CacheError, SelectorError,
    kube_runtime::{InformerExt, KeyExt, WaitError},
    prelude::*,
};
use remuda_testenv::{Fault, FaultProxy, Match};
use serde_json::json;

use super::PATIENCE;
use crate::{
    controllers::{
        Journal, builder, config_map, factory, merge, namespace, outsider, start, until, value_of,
    },
    support::env,
};

async fn proxied(namespace: &str) -> (FaultProxy, SharedControllerFactory) {
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(namespace).connect(proxy.config()).await.unwrap();
    (proxy, factory)
}

fn has_value(value: &str) -> impl Condition<ConfigMap> {
    move |object: Option<&ConfigMap>| object.is_some_and(|object| value_of(object) == value)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_controller_and_a_handler_share_one_list_and_one_watch() {
    let namespace = namespace().await;
    let (proxy, factory) = proxied(&namespace).await;
    let user = outsider().await.controller::<ConfigMap>();
    user.create(&config_map(&namespace, "a", "1")).await.unwrap();
    let seen = Journal::<String>::new();

    let journal = seen.clone();
    factory.controller::<ConfigMap>().on_change("new", async move |_, object| {
        journal.push(format!("new {}", object.as_deref().map(value_of).unwrap_or_default()));
        Ok(None)
    });
    let reconcile = async |object: Arc<ConfigMap>, journal: Arc<Journal<String>>| {
        journal.push(format!("old {}", value_of(&object)));
        Ok::<_, Infallible>(Action::await_change())
    };
    let (store, writer) = reflector::store();
    let objects = factory.controller::<ConfigMap>().informer().watcher().reflect(writer).applied_objects();
    let old = Controller::for_stream(objects, store.clone());
    let old =
        tokio::spawn(old.run(reconcile, |_, _, _| Action::await_change(), Arc::new(seen.clone())).count());

    let running = start(&factory).await;
    seen.has("old 1").await;
    user.update(&config_map(&namespace, "a", "2")).await.unwrap();
    seen.has("old 2").await;
    seen.has("new 2").await;
    user.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    until("the reflector forgets it", async || store.is_empty()).await;
    let requests = [Match::list(), Match::watch()].map(|verb| proxy.count(verb.path_contains("/configmaps")));
    assert_eq!(requests, [1, 1]);

    running.stop().await.unwrap();
    old.abort();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stream_begins_with_the_whole_cache_and_ends_with_the_factory() {
    let namespace = namespace().await;
    let (proxy, factory) = proxied(&namespace).await;
    let config_maps = factory.controller::<ConfigMap>();
    config_maps.create(&config_map(&namespace, "a", "1")).await.unwrap();
    let refusal = proxy.inject(Match::list(), Fault::Status { code: 403, retry_after: None });
    let mut events = config_maps.informer().watcher().map(|event| event.unwrap().to_string());
    factory.start().await;
    until("a second refused list", async || proxy.count(Match::list()) > 1).await;
    assert_eq!(events.next().now_or_never(), None, "a cache that is not filled is not an empty one");

    refusal.remove();
    assert_eq!(events.next().await.unwrap(), "Init");
    // These changes are waiting before the reader has reached the end of the list.
    config_maps.update(&config_map(&namespace, "a", "2")).await.unwrap();
    config_maps.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    let rest: Vec<_> = events.by_ref().take(4).collect().await;
    assert_eq!(rest, ["InitApply(a)", "InitDone", "Apply(a)", "Delete(a)"]);
    factory.abort();
    assert_eq!(events.next().await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reflector_is_whole_when_it_is_ready_however_many_objects_there_are() {
    let namespace = namespace().await;
    let factory = factory(&namespace).await;
    let config_maps = factory.controller::<ConfigMap>();
    let informer = config_maps.informer();
    let _running = start(&factory).await;
    // The second is more than an event stream holds unmerged.
    for count in [0, 1100] {
        let create =
            async |at: usize| config_maps.create(&config_map(&namespace, &format!("a{at}"), "")).await;
        stream::iter(0..count).map(create).buffer_unordered(16).try_collect::<Vec<_>>().await.unwrap();
        let (store, writer) = reflector::store();
        let mut events = pin!(informer.watcher().reflect(writer));
        while store.wait_until_ready().now_or_never().is_none() {
            events.next().await.unwrap().unwrap();
        }
        assert_eq!(store.len(), count);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_condition_is_awaited_with_no_request() {
    let namespace = namespace().await;
    let (proxy, factory) = proxied(&namespace).await;
    let user = outsider().await.controller::<ConfigMap>();
    let uid = user.create(&config_map(&namespace, "a", "1")).await.unwrap().uid().unwrap();
    let key = Key::namespaced(&namespace, "a");
    let informer = factory.controller::<ConfigMap>().informer();
    let mut deleted = pin!(informer.await_condition(&key, conditions::is_deleted(&uid), PATIENCE));
    assert!(deleted.as_mut().now_or_never().is_none(), "a cache that is not filled is not an empty one");

    let _running = start(&factory).await;
    until("the watch", async || proxy.count(Match::watch()) == 1).await;
    let requests = proxy.count(Match::any());
    assert!(informer.await_condition(&key, has_value("1"), PATIENCE).await.unwrap().is_some());
    let mut changed = pin!(informer.await_condition(&key, has_value("2"), PATIENCE));
    assert!(changed.as_mut().now_or_never().is_none() && deleted.as_mut().now_or_never().is_none());
    user.update(&config_map(&namespace, "a", "2")).await.unwrap();
    assert_eq!(value_of(&changed.await.unwrap().unwrap()), "2");
    user.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    assert!(deleted.await.unwrap().is_none());
    assert_eq!(proxy.count(Match::any()), requests);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_that_fails_says_why() {
    let namespace = namespace().await;
    let factory = factory(&namespace).await;
    let informer = factory.controller::<ConfigMap>().informer();
    let key = Key::namespaced(&namespace, "a");
    let failure =
        async |key: &Key, timeout| informer.await_condition(key, has_value("1"), timeout).await.unwrap_err();
    let brief = Duration::from_millis(10);
    assert!(matches!(failure(&key, brief).await, WaitError::Cache(CacheError::NotFilled { .. })));

    let _running = start(&factory).await;
    let timed_out = failure(&key, brief).await.to_string();
    assert!(timed_out.ends_with(&format!("{key} did not meet the condition within 10ms")), "{timed_out}");
    let elsewhere = failure(&Key::namespaced("elsewhere", "a"), PATIENCE).await;
    assert!(matches!(elsewhere, WaitError::Cache(CacheError::NotWatched { .. })));

    let mut waiting = pin!(failure(&key, Duration::MAX));
    assert!(waiting.as_mut().now_or_never().is_none());
    factory.abort();
    assert!(matches!(waiting.await, WaitError::Cache(CacheError::Stopped(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_predicate_filters_updates() {
    let namespace = namespace().await;
    let user = outsider().await.controller::<ConfigMap>();
    user.create(&config_map(&namespace, "a", "1")).await.unwrap();
    let runs_under = async |filter| {
        let options = KindOptions::new().filter(filter).workers(1);
        let factory =
            builder(&namespace).kind::<ConfigMap>(options).connect(env().await.config()).await.unwrap();
        let runs = Journal::<String>::new();
        let journal = runs.clone();
        factory.controller::<ConfigMap>().on_change("note", async move |key, object| {
            journal.push(format!("{}={}", key.name(), object.as_deref().map(value_of).unwrap_or_default()));
            Ok(None)
        });
        let running = start(&factory).await;
        runs.has("a=1").await;
        (runs, running)
    };
    let (by_labels, _running) =
        runs_under(EventFilter::from_predicate::<ConfigMap>(predicates::labels)).await;
    let (by_generation, _running) =
        runs_under(EventFilter::from_predicate::<ConfigMap>(predicates::generation)).await;

    user.update(&config_map(&namespace, "a", "2")).await.unwrap();
    // A ConfigMap has no generation, so every update passes.
    by_generation.has("a=2").await;
    // The one worker would have run the update before this add.
    user.create(&config_map(&namespace, "b", "1")).await.unwrap();
    assert_eq!(by_labels.has("b=1").await, ["a=1", "b=1"]);
    let label = merge(json!({"metadata": {"labels": {"new": "label"}}}));
    user.patch(&namespace, "a", &label, &PatchParams::default()).await.unwrap();
    by_labels.has("a=2").await;
}

#[test]
fn keys_and_references_convert() {
    let reference = ObjectRef::<ConfigMap>::new("a").within("shop");
    assert_eq!(Key::from_object_ref(&reference), Key::namespaced("shop", "a"));
    assert_eq!(Key::namespaced("shop", "a").to_object_ref(), reference);
    assert_eq!(Key::from_object_ref(&ObjectRef::<Node>::new("a")), Key::cluster("a"));
    assert_eq!(Key::cluster("a").to_object_ref(), ObjectRef::<Node>::new("a"));
}

#[test]
fn selectors_convert_or_say_why_not() {
    let ours: Selector = "a=1,b!=2,c in (3,4),d notin (5,6),e,!f".parse().unwrap();
    let theirs = kube::core::Selector::try_from(&ours).unwrap();
    assert_eq!(theirs.to_string().parse(), Ok(ours.clone()));
    assert_eq!(Selector::try_from(&theirs), Ok(ours));

    let convert = |expression: Expression| Selector::try_from(&kube::core::Selector::from(expression));
    assert_eq!(convert(Expression::Equal("a".into(), "1".into())), "a=1".parse());
    assert_eq!(convert(Expression::NotEqual("a".into(), "1".into())), "a!=1".parse());
    assert_eq!(convert(Expression::Equal("a".into(), "1,b".into())), Err(SelectorError::Value("1,b".into())));
    let numeric = kube::core::Selector::try_from(&"a>1".parse::<Selector>().unwrap()).unwrap_err();
    assert!(numeric.to_string().ends_with("kube's selector cannot compare numbers"), "{numeric}");
}
