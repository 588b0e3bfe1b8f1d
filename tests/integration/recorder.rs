//! Kubernetes Events.

use k8s_openapi::api::{
    core::v1::{ConfigMap, Event},
    rbac::v1::ClusterRole,
};
use kube::{Api, api::ListParams};
use remuda_generic::{
    prelude::*,
    prometheus_client::{encoding::prometheus_text, registry::Registry},
};
use remuda_testenv::{Fault, FaultProxy, Match, Method};
use serde_json::json;

use crate::{
    controllers::{Journal, builder, config_map, factory, from_json, namespace, outsider, start, until},
    logs::Logs,
    support::{env, eventually},
};

async fn api(namespace: &str) -> Api<Event> {
    Api::namespaced(env().await.client().unwrap(), namespace)
}

/// The note and count of each event, in the order in which they first happened.
async fn tally(namespace: &str) -> Vec<(String, i32)> {
    let events = api(namespace).await.list(&ListParams::default()).await.unwrap();
    // The server writes events of its own to `default`, with no count.
    events.into_iter().filter_map(|event| event.message.zip(event.count)).collect()
}

async fn reaches(namespace: &str, expected: &[(&str, i32)]) {
    let expected: Vec<_> = expected.iter().map(|(note, count)| ((*note).to_owned(), *count)).collect();
    until(&format!("the events {expected:?}"), async || tally(namespace).await == expected).await;
}

fn dropped(factory: &SharedControllerFactory) -> u32 {
    let (mut registry, mut text) = (Registry::default(), String::new());
    factory.register_metrics(&mut registry);
    prometheus_text::encode(&mut text, &registry).unwrap();
    text.lines().find_map(|line| line.strip_prefix("remuda_events_dropped_total ")?.parse().ok()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handlers_repeats_are_counted_and_another_note_is_another_event() {
    let namespace = namespace().await;
    let object =
        outsider().await.controller::<ConfigMap>().create(&config_map(&namespace, "a", "")).await.unwrap();
    let factory = factory(&namespace).await;
    let recorder = factory.recorder("shop");
    factory.controller::<ConfigMap>().on_change("tell", async move |_, found| {
        for note in ["first", "first", "second", "first"] {
            found.iter().for_each(|found| recorder.warning(&**found, "Odd", note));
        }
        Ok(None)
    });
    let running = start(&factory).await;
    reaches(&namespace, &[("first", 3), ("second", 1)]).await;
    factory.controller::<ConfigMap>().enqueue(&namespace, "a");
    reaches(&namespace, &[("first", 6), ("second", 2)]).await;

    // As kubectl describe finds them.
    let about = ListParams::default().fields(&format!("involvedObject.uid={}", object.uid().unwrap()));
    let event = api(&namespace).await.list(&about).await.unwrap().items.remove(0);
    let shown = [event.type_, event.reason, event.source.unwrap().component, event.involved_object.kind];
    assert_eq!(shown.map(Option::unwrap), ["Warning", "Odd", "shop", "ConfigMap"]);
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn any_name_and_any_note_make_a_valid_event() {
    let (namespace, factory) = (namespace().await, outsider().await);
    let (recorder, _running) = (factory.recorder("shop"), start(&factory).await);
    recorder.normal(&config_map(&namespace, &"a".repeat(253), ""), &"R".repeat(500), "é".repeat(1 << 20));
    reaches(&namespace, &[(&format!("{}...", "é".repeat(510)), 1)]).await;

    let role: ClusterRole = from_json(json!({"metadata": {"name": format!("System:{namespace}:")}}));
    recorder.normal(&role, "Seen", &namespace);
    let in_default = async || tally("default").await.into_iter().find(|(note, _)| *note == namespace);
    eventually("the event about a cluster-scoped object", in_default).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_survives_an_outage_a_lost_answer_and_its_own_expiry() {
    let (namespace, proxy) = (namespace().await, FaultProxy::start(env().await.config()).await.unwrap());
    let factory = builder(&namespace).connect(proxy.config()).await.unwrap();
    let (recorder, object, _running) =
        (factory.recorder("shop"), config_map(&namespace, "a", ""), start(&factory).await);
    proxy.inject(Match::writes().times(1), Fault::Status { code: 500, retry_after: None });
    proxy.inject(Match::writes().times(1), Fault::StatusAfterForwarding { code: 504 });
    recorder.normal(&object, "Seen", "note");
    until("the write to be confirmed", async || proxy.count(Match::method(Method::PATCH)) == 1).await;
    reaches(&namespace, &[("note", 1)]).await;

    recorder.normal(&object, "Seen", "note");
    reaches(&namespace, &[("note", 2)]).await;
    api(&namespace).await.delete_collection(&DeleteParams::default(), &ListParams::default()).await.unwrap();
    recorder.normal(&object, "Seen", "note");
    reaches(&namespace, &[("note", 3)]).await;
    assert_eq!(dropped(&factory), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn shutdown_writes_what_waits() {
    let namespace = namespace().await;
    let factory = factory(&namespace).await;
    let (recorder, object, running) =
        (factory.recorder("shop"), config_map(&namespace, "a", ""), start(&factory).await);
    recorder.normal(&object, "Seen", "note");
    reaches(&namespace, &[("note", 1)]).await;
    recorder.normal(&object, "Seen", "note");
    running.stop().await.unwrap();
    reaches(&namespace, &[("note", 2)]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_server_holds_up_neither_a_flooding_handler_nor_shutdown() {
    let (namespace, proxy) = (namespace().await, FaultProxy::start(env().await.config()).await.unwrap());
    outsider().await.controller::<ConfigMap>().create(&config_map(&namespace, "a", "")).await.unwrap();
    let (logs, done) = (Logs::capture(), Journal::<()>::new());
    let factory = builder(&namespace).connect(proxy.config()).await.unwrap();
    proxy.inject(Match::writes(), Fault::Stall);
    let (recorder, journal) = (factory.recorder("shop"), done.clone());
    factory.controller::<ConfigMap>().on_change("flood", async move |key, _| {
        for object in 0..5000 {
            recorder.normal(&config_map(key.namespace().unwrap(), &object.to_string(), ""), "Seen", "note");
        }
        journal.push(());
        Ok(None)
    });
    let running = start(&factory).await;
    done.has(()).await;
    assert_eq!(dropped(&factory), 5000 - 4096);
    running.stop().await.unwrap();
    assert_eq!(logs.lines(&["events unwritten", "4096"]).len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recorder_leaves_no_task_behind() {
    let factory = SharedControllerFactory::new(env().await.client().unwrap());
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let (before, _recorder) = (tasks(), factory.recorder("shop"));
    factory.start().await;
    assert!(tasks() > before);
    factory.run(async {}).await.unwrap();
    until("the tasks to end", async || tasks() <= before).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn forbidden_events_are_counted_and_logged_once() {
    let (namespace, logs) = (namespace().await, Logs::capture());
    let nobody = env().await.user("nobody", None, Vec::new()).await.unwrap();
    let factory = builder(&namespace).connect(nobody.config()).await.unwrap();
    let (recorder, _running) = (factory.recorder("shop"), start(&factory).await);
    (0..3).for_each(|note| recorder.normal(&config_map(&namespace, "a", ""), "Seen", note));
    until("three drops", async || dropped(&factory) == 3).await;
    assert_eq!(logs.lines(&["dropping an event", r#"grant "create""#]).len(), 1);
}
