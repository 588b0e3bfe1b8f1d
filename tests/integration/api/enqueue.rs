//! From events to keys, and the work loop on a real server.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use remuda_generic::{
    Informer, enqueue,
    prelude::*,
    prometheus_client::{encoding::text::encode, registry::Registry},
    queue::{Queue, QueueKey},
    work::{self, RunOptions},
};
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::PATIENCE;
use crate::{
    controllers::{Journal, config_map, factory, from_json, namespace, outsider, until, value_of},
    logs::Logs,
};

async fn watching(namespace: &str) -> (SharedControllerFactory, Informer<ConfigMap>) {
    let factory = factory(namespace).await;
    let informer = factory.controller::<ConfigMap>().informer();
    factory.start().await;
    informer.wait_for_sync(PATIENCE).await.unwrap();
    (factory, informer)
}

async fn next<T: QueueKey>(queue: &Queue<T>) -> T {
    T::clone(&timeout(PATIENCE, queue.next()).await.unwrap().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_three_callbacks_get_their_events() {
    let (namespace, seen) = (namespace().await, Journal::<String>::new());
    let ((_factory, informer), user) =
        (watching(&namespace).await, outsider().await.controller::<ConfigMap>());
    let [added, updated, deleted] = [(); 3].map(|()| seen.clone());
    enqueue::add_event_handlers(
        &informer,
        move |object| added.push(format!("add {}", value_of(object))),
        move |old, new| updated.push(format!("update {}>{}", value_of(old), value_of(new))),
        move |object| deleted.push(format!("delete {}", value_of(object))),
    );
    user.create(&config_map(&namespace, "a", "1")).await.unwrap();
    user.update(&config_map(&namespace, "a", "2")).await.unwrap();
    user.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    assert_eq!(seen.has("delete 2").await, ["add 1", "update 1>2", "delete 2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_event_queues_its_key_and_a_changed_key_queues_both() {
    let namespace = namespace().await;
    let ((_factory, informer), user) =
        (watching(&namespace).await, outsider().await.controller::<ConfigMap>());
    let (default, explicit, keyed) = (Queue::default(), Queue::default(), Queue::<u8>::default());
    let (by_hand, _) = enqueue::add_default_event_handlers(&informer, &default);
    enqueue::add_explicit_event_handlers(&informer, &explicit, |object| format!("x/y/{}", object.name_any()));
    enqueue::add_keyed_event_handlers(&informer, &keyed, |object| Ok(value_of(object).parse()?));
    let both = async || (next(&default).await, next(&explicit).await);
    let keys = (Key::namespaced(&namespace, "a"), Key::cluster("x/y/a"));

    user.create(&config_map(&namespace, "a", "1")).await.unwrap();
    assert_eq!((both().await, next(&keyed).await), (keys.clone(), 1));
    user.update(&config_map(&namespace, "a", "2")).await.unwrap();
    assert_eq!((both().await, next(&keyed).await, next(&keyed).await), (keys.clone(), 2, 1));
    user.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    assert_eq!((both().await, next(&keyed).await), (keys, 2));

    by_hand(&config_map("other", "b", "")).unwrap();
    assert_eq!(next(&default).await, Key::namespaced("other", "b"));
    assert!(by_hand(&ConfigMap::default()).is_err() && default.is_empty() && keyed.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn delayed_handlers_hold_each_key_back() {
    let (namespace, delay) = (namespace().await, Duration::from_millis(400));
    let (_factory, informer) = watching(&namespace).await;
    let queues = [(); 3].map(|()| Queue::default());
    enqueue::add_delayed_default_event_handlers(&informer, &queues[0], delay);
    enqueue::add_delayed_explicit_event_handlers(&informer, &queues[1], delay, |_| "a/b".into());
    enqueue::add_delayed_keyed_event_handlers(&informer, &queues[2], delay, |_| Ok(Key::cluster("all")));
    let (user, before) = (outsider().await.controller::<ConfigMap>(), Instant::now());
    user.create(&config_map(&namespace, "a", "1")).await.unwrap();
    let arrivals = queues.iter().map(async |queue| (next(queue).await, before.elapsed() >= delay));
    let keys = [Key::namespaced(&namespace, "a"), Key::cluster("a/b"), Key::cluster("all")];
    assert_eq!(futures::future::join_all(arrivals).await, keys.map(|key| (key, true)));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_callbacks_skip_resyncs_and_log_a_failure_without_the_object() {
    let (logs, queue) = (Logs::capture(), Queue::default());
    let secret = |name: &str, version: &str| -> Secret {
        from_json(
            json!({"metadata": {"name": name, "resourceVersion": version}, "stringData": {"password": "hunter2"}}),
        )
    };
    let by_name = enqueue::parse(enqueue::meta_namespace_key, enqueue::queue(&queue));
    enqueue::add_func(by_name.clone())(&secret("added", "1"));
    enqueue::update_func(by_name.clone())(&secret("resynced", "1"), &secret("resynced", "1"));
    enqueue::update_func(by_name.clone())(&secret("old", "1"), &secret("updated", "2"));
    enqueue::delete_func(by_name)(&secret("deleted", "1"));
    let failing =
        enqueue::parse(|_: &Secret| Err("no key".into()), enqueue::queue_after(&queue, Duration::ZERO));
    enqueue::add_func(failing.clone())(&secret("first", "1"));
    assert!(enqueue::log_error(failing)(&secret("second", "1")).is_err());

    let queued = [next(&queue).await, next(&queue).await, next(&queue).await];
    assert!(queued == ["added", "updated", "deleted"].map(Key::cluster) && queue.is_empty());
    assert_eq!(["key=first", "key=second", "hunter2"].map(|part| logs.lines(&[part]).len()), [1, 1, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_not_found_of_a_keys_own_object_ends_its_retries() {
    let (namespace, calls) = (namespace().await, Journal::new());
    let factory = factory(&namespace).await;
    let (queue, mut registry) = (factory.queue("finder", Backoff::default()), Registry::default());
    factory.register_metrics(&mut registry);
    ["own", "other-kind", "other-name"].iter().for_each(|name| queue.add(Key::namespaced(&namespace, name)));

    let (journal, clients) =
        (calls.clone(), Arc::new((factory.controller::<ConfigMap>(), factory.controller::<Secret>())));
    let reconcile = async move |key: Key| {
        journal.push(key.name().to_owned());
        match key.name() {
            "own" => drop(clients.0.get(&namespace, "own").await?),
            "other-kind" => drop(clients.1.get(&namespace, "other-kind").await?),
            _ => drop(clients.0.get(&namespace, "own").await?),
        }
        Ok(())
    };
    let metrics = || {
        let mut text = String::new();
        encode(&mut text, &registry).unwrap();
        text
    };
    let two_drops =
        until("two drops", async || metrics().contains("remuda_queue_drops_total{name=\"finder\"} 2"));
    work::run(two_drops, "finder", &queue, RunOptions::new().kind::<ConfigMap>().max_retries(2), reconcile)
        .await
        .unwrap();
    let count = |name| calls.all().iter().filter(|called| *called == name).count();
    assert_eq!(["own", "other-kind", "other-name"].map(count), [1, 3, 3]);
    assert!(metrics().contains("workqueue_retries_total{name=\"finder\"} 4"));
}
