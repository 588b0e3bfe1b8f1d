//! The typed API: a key's states, merged causes, and the bound on memory.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use remuda_generic::{
    ResourceType,
    explain::{Awaited, Concern, MEMORY_BOUND, Outcome, Presence, State, Urgency},
    prelude::*,
    run::Cause,
};
use tokio_util::sync::CancellationToken;

use super::{explained, has_run};
use crate::{
    controllers::{builder, config_map, outsider, start, timeouts, until},
    support::env,
    toys::{self, Widget, widget},
};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(flavor = "multi_thread")]
async fn a_key_is_seen_running_queued_backing_off_waiting_and_deleted() {
    let namespace = toys::namespace().await;
    let options =
        KindOptions::new().namespace(&namespace).workers(1).backoff(Backoff::exponential(HOUR, HOUR));
    let timeouts = Timeouts { stuck: HOUR, ..timeouts() };
    let builder = builder(&namespace).defaults(options).timeouts(timeouts);
    let factory = builder.connect(env().await.config()).await.unwrap();
    let explainer = factory.explainer();
    let widgets = factory.controller::<Widget>();
    let maps = factory.controller::<ConfigMap>();
    let cache = maps.cache();
    let go = CancellationToken::new();
    let released = go.clone();
    widgets.on_change("work", async move |key, _| {
        cache.list(key.namespace(), &Selector::everything())?;
        match key.name() {
            "slow" => released.cancelled().await,
            "failing" => return Err("no".into()),
            "patient" => return Err(HandlerError::retry_after(HOUR)),
            _ => {}
        }
        Ok(None)
    });
    let running = start(&factory).await;
    let key = |name| Key::namespaced(&namespace, name);
    for name in ["failing", "patient", "plain"] {
        widgets.create(&widget(&namespace, name, 1)).await.unwrap();
    }
    let is_far = |until: Timestamp| until.duration_since(Timestamp::now()).as_secs() > 3000;
    explained(
        &explainer,
        &key("failing"),
        |it| matches!(it.state, State::BackingOff { until, failures: 1 } if is_far(until)),
    )
    .await;
    explained(&explainer, &key("patient"), |it| {
        matches!(it.state, State::Waiting { awaited: Awaited::Timer, until: Some(until) } if is_far(until))
    })
    .await;
    explained(&explainer, &key("plain"), |it| it.state == State::Idle && it.runs.len() == 1).await;
    let listed: Vec<_> = explainer.overview().keys.iter().map(|it| (it.urgency, it.key.clone())).collect();
    assert_eq!(listed, [(Urgency::Failing, key("failing")), (Urgency::Waiting, key("patient"))]);

    widgets.create(&widget(&namespace, "slow", 1)).await.unwrap();
    let is_in_work =
        |state: &State| matches!(state, State::Running { handler: Some(name), .. } if name == "work");
    let slow = explained(&explainer, &key("slow"), |it| is_in_work(&it.state)).await;
    assert_eq!(slow.runs[0].handlers[0].outcome, Outcome::Running);
    widgets.enqueue(&namespace, "plain");
    for number in 0..12 {
        maps.create(&config_map(&namespace, &format!("map-{number}"), "1")).await.unwrap();
    }
    let queued = explainer.explain::<Widget>(&key("plain")).unwrap().state;
    assert!(matches!(queued, State::Queued { cause: Cause::Enqueued, .. }), "{queued:?}");
    go.cancel();
    let plain =
        explained(&explainer, &key("plain"), |it| it.state == State::Idle && it.runs.len() == 2).await;
    let causes = &plain.runs[0].causes;
    assert_eq!(causes[0].cause, Cause::Enqueued);
    assert_eq!(causes[1].cause, Cause::Created(ResourceType::of::<ConfigMap>(), key("map-0")));
    assert_eq!((causes.len(), causes.omitted), (9, 4));

    widgets.delete(&namespace, "plain", &DeleteParams::default()).await.unwrap();
    let deleted = explained(&explainer, &key("plain"), |it| it.runs.len() == 3).await;
    assert_eq!(deleted.object, Presence::Absent);
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_does_not_return_is_listed() {
    let namespace = toys::namespace().await;
    let timeouts = Timeouts { stuck: Duration::from_millis(50), ..timeouts() };
    let factory = builder(&namespace).timeouts(timeouts).connect(env().await.config()).await.unwrap();
    let explainer = factory.explainer();
    let go = CancellationToken::new();
    let released = go.clone();
    factory.controller::<Widget>().on_change("hangs", async move |_, _| {
        released.cancelled().await;
        Ok(None)
    });
    outsider().await.controller::<Widget>().create(&widget(&namespace, "a", 1)).await.unwrap();
    let running = start(&factory).await;
    let hangs = |concern: &Concern| matches!(concern, Concern::LongRun { handler: Some(name), .. } if name == "hangs");
    until("the run to be listed", async || {
        explainer.overview().keys.iter().any(|key| hangs(&key.concerns[0]))
    })
    .await;
    go.cancel();
    until("the list to be empty", async || explainer.overview().keys.is_empty()).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_keys_stays_within_the_bound_and_pushes_out_no_failing_one() {
    const FLOOD: usize = 10_000;
    let namespace = toys::namespace().await;
    let options = KindOptions::new().namespace(&namespace).backoff(Backoff::exponential(HOUR, HOUR));
    let factory = builder(&namespace).defaults(options).connect(env().await.config()).await.unwrap();
    let explainer = factory.explainer();
    let widgets = factory.controller::<Widget>();
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    widgets.on_change("work", async move |key, _| {
        counted.fetch_add(1, Ordering::Relaxed);
        if key.name() == "failing" { Err("no".into()) } else { Ok(None) }
    });
    let running = start(&factory).await;
    let key = |name: &str| Key::namespaced(&namespace, name);
    widgets.create(&widget(&namespace, "failing", 1)).await.unwrap();
    widgets.enqueue(&namespace, "early");
    has_run(&explainer, &key("failing")).await;
    has_run(&explainer, &key("early")).await;

    // Together their names alone are larger than the bound.
    let padding = "x".repeat(2000);
    (0..FLOOD).for_each(|number| widgets.enqueue(&namespace, &format!("{padding}{number}")));
    until("the flood to pass", async || runs.load(Ordering::Relaxed) >= FLOOD + 2).await;
    assert!((MEMORY_BOUND / 8..=MEMORY_BOUND).contains(&explainer.memory()), "{}", explainer.memory());
    assert!(explainer.explain::<Widget>(&key("early")).is_err());
    assert_eq!(explainer.explain::<Widget>(&key("failing")).unwrap().runs.len(), 1);
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn no_run_is_kept_until_somebody_asks_and_a_key_without_history_shows_its_state() {
    let namespace = toys::namespace().await;
    let options = KindOptions::new().namespace(&namespace).backoff(Backoff::exponential(HOUR, HOUR));
    let factory = builder(&namespace).defaults(options).connect(env().await.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    let ran = CancellationToken::new();
    let signal = ran.clone();
    widgets.on_change("work", async move |_, _| {
        signal.cancel();
        Err("no".into())
    });
    let running = start(&factory).await;
    widgets.create(&widget(&namespace, "a", 1)).await.unwrap();
    ran.cancelled().await;

    let explainer = factory.explainer();
    let key = Key::namespaced(&namespace, "a");
    let failing = explained(&explainer, &key, |it| matches!(it.state, State::BackingOff { .. })).await;
    assert_eq!((failing.runs.len(), explainer.memory()), (0, 0));
    assert_eq!(explainer.overview().keys[0].concerns, [Concern::Failing { failures: 1 }]);
    running.stop().await.unwrap();
}
