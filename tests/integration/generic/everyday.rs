//! Running again, terminal errors, pausing, and "run now".

use std::time::Duration;

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use remuda_generic::{
    apply::{Report, mock},
    prelude::*,
    run::TestClock,
};
use remuda_testenv::{Fault, FaultProxy, Match, Method};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    controllers::{Journal, builder, config_map, merge, start, until, value_of},
    support::env,
    toys::{self, READY, ToyStatus, Widget, note_runs, resize, setup, status_where, widget},
};

const PAUSED: Cond = Cond::new("Paused");

async fn annotate(outsider: &SharedControllerFactory, namespace: &str, annotations: Value) {
    let patch = merge(json!({"metadata": {"annotations": annotations}}));
    outsider.controller::<Widget>().patch(namespace, "a", &patch, &PatchParams::default()).await.unwrap();
}

/// Gives each Widget a ConfigMap with its size. `also` is called in each run.
fn register_sizes(factory: &SharedControllerFactory, also: impl Fn() + Clone + Send + Sync + 'static) {
    toys::register_widget_generating_handler(
        &factory.controller::<Widget>(),
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
        READY,
        "sizes",
        async move |widget, status| {
            also();
            let child = config_map(&widget.namespace().unwrap(), "a", &widget.spec.size.to_string());
            Ok((ObjectSet::new().with(&child), ToyStatus { size: widget.spec.size, ..status }))
        },
        GeneratingHandlerOptions::default(),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_succeeds_applies_its_children_and_runs_again() {
    let (namespace, factory, outsider) = setup().await;
    let (timed, delay) = (Journal::new(), Duration::from_millis(300));
    let runs = timed.clone();
    register_sizes(&factory, move || {
        if run::cause() == Some(run::Cause::Retry) {
            runs.push(Instant::now());
        }
        run::again_after(Duration::MAX);
        run::again_after(delay);
    });
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&namespace, "a", 1)).await.unwrap();
    status_where(&outsider, &namespace, "a", |status| READY.is_true(status)).await;
    assert_eq!(value_of(&outsider.controller::<ConfigMap>().get(&namespace, "a").await.unwrap()), "1");
    timed.until(|runs| runs.len() >= 2).await;
    timed.take();
    let runs = timed.until(|runs| runs.len() >= 3).await;
    assert!(runs.windows(2).all(|pair| pair[1] - pair[0] >= delay), "{runs:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_test_sets_the_time_that_a_handler_sees() {
    let (namespace, _, outsider) = setup().await;
    let [morning, noon] =
        ["2030-01-01T06:00:00Z", "2030-01-01T12:00:00Z"].map(|it| it.parse::<Timestamp>().unwrap());
    let clock = TestClock::new(morning);
    let factory = builder(&namespace).clock(clock.clone()).connect(env().await.config()).await.unwrap();
    toys::register_widget_status_handler(
        &factory.controller::<Widget>(),
        READY,
        "lunch",
        async move |_, status| {
            run::again_at(noon);
            Ok(ToyStatus { note: if run::now() < noon { "early" } else { "due" }.into(), ..status })
        },
    );
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&namespace, "a", 1)).await.unwrap();
    status_where(&outsider, &namespace, "a", |status| status.note == "early").await;
    assert_eq!(clock.next_run(), Some(noon));
    clock.set(noon);
    status_where(&outsider, &namespace, "a", |status| status.note == "due").await;
    // A time that has passed does not make the key spin.
    assert_eq!(clock.next_run(), Some(noon + Duration::from_secs(1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_terminal_error_sets_the_condition_and_waits_for_a_change() {
    let (namespace, _, outsider) = setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = toys::factory_on(proxy.config(), &namespace).await;
    let (widgets, limits) = (factory.controller::<Widget>(), factory.controller::<ConfigMap>().cache());
    let runs = note_runs(&widgets);
    toys::register_widget_status_handler(&widgets, READY, "check", async move |widget, status| {
        let check =
            || match widget.spec.size {
                0 => Err(HandlerError::retry_after(Duration::from_secs(600))
                    .with_message("the size is not known yet")),
                1 => Ok(()),
                _ if limits.get(&widget.namespace().unwrap(), "large")?.is_some() => Ok(()),
                _ => Err(HandlerError::terminal("the size is too large").with_reason("TooLarge")),
            };
        // The error keeps its meaning on a trip through anyhow.
        check().map_err(anyhow::Error::from)?;
        Ok(status)
    });
    let _running = start(&factory).await;
    // If the condition cannot be written, the run is retried all the same.
    proxy.inject(Match::method(Method::PUT).times(1), Fault::Status { code: 403, retry_after: None });
    outsider.controller::<Widget>().create(&widget(&namespace, "a", 2)).await.unwrap();
    let status = status_where(&outsider, &namespace, "a", |status| READY.is_false(status)).await;
    assert_eq!(
        (READY.get_reason(&status), READY.get_message(&status)),
        (Some("TooLarge"), Some("the size is too large: reason TooLarge"))
    );
    sleep(Duration::from_secs(1)).await;
    assert_eq!(runs.take(), ["a=2", "a=2"]);

    outsider.controller::<ConfigMap>().create(&config_map(&namespace, "large", "")).await.unwrap();
    status_where(&outsider, &namespace, "a", |status| READY.is_true(status)).await;
    resize(&outsider, &namespace, "a", 0).await;
    let status = status_where(&outsider, &namespace, "a", |status| READY.is_false(status)).await;
    assert_eq!(
        (READY.get_reason(&status), READY.get_message(&status)),
        (Some("Waiting"), Some("the size is not known yet"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn annotations_pause_an_object_and_run_it_now_despite_a_filter() {
    let (namespace, _, outsider) = setup().await;
    let filtered = KindOptions::new().filter(EventFilter::generation_changed());
    let factory = builder(&namespace).kind::<Widget>(filtered).connect(env().await.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    // The order of registration does not matter.
    widgets.run_now_on("example.com/run", |widget, value| widget.status.get_or_insert_default().note = value);
    let runs = note_runs(&widgets);
    register_sizes(&factory, || ());
    widgets.on_remove("hold", async |_, _| Ok(None)).unwrap();
    widgets
        .pause_on("example.com/paused", |widget, is_paused| PAUSED.set_status(&mut widget.status, is_paused));
    let _running = start(&factory).await;
    let (theirs, children) = (outsider.controller::<Widget>(), outsider.controller::<ConfigMap>());
    theirs.create(&widget(&namespace, "a", 1)).await.unwrap();
    status_where(&outsider, &namespace, "a", |status| READY.is_true(status) && PAUSED.is_false(status)).await;

    runs.take();
    annotate(&outsider, &namespace, json!({"example.com/run": "1"})).await;
    status_where(&outsider, &namespace, "a", |status| status.note == "1").await;
    assert!(!runs.all().is_empty());

    annotate(&outsider, &namespace, json!({"example.com/paused": ""})).await;
    status_where(&outsider, &namespace, "a", |status| PAUSED.is_true(status)).await;
    runs.take();
    annotate(&outsider, &namespace, json!({"example.com/run": "2"})).await;
    resize(&outsider, &namespace, "a", 2).await;
    children.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    sleep(Duration::from_millis(700)).await;
    let status = theirs.get(&namespace, "a").await.unwrap().status.unwrap();
    assert!(runs.all().is_empty() && children.get(&namespace, "a").await.is_err());
    assert_eq!((status.size, &*status.note, READY.is_true(&status)), (1, "1", true));

    annotate(&outsider, &namespace, json!({"example.com/paused": "false"})).await;
    let status = status_where(&outsider, &namespace, "a", |status| status.note == "2").await;
    assert!(status.size == 2 && PAUSED.is_false(&status));

    annotate(&outsider, &namespace, json!({"example.com/paused": "true"})).await;
    theirs.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    status_where(&outsider, &namespace, "a", |status| PAUSED.is_true(status)).await;
    sleep(Duration::from_millis(300)).await;
    annotate(&outsider, &namespace, json!({"example.com/paused": null})).await;
    until("the object to go", async || theirs.get(&namespace, "a").await.is_err()).await;
}

#[test]
fn a_unit_test_calls_after_apply() {
    let generated = Generated::new(ObjectSet::new()).after_apply(
        |applied: Result<&Report, _>, status: &mut ToyStatus| {
            status.note = applied.unwrap().to_string();
        },
    );
    let created =
        mock::change::<ConfigMap>(remuda_generic::apply::Action::Create, Key::namespaced("shop", "a"));
    let mut status = ToyStatus::default();
    generated.call_after_apply(Ok(&mock::report([created])), &mut status);
    assert_eq!(status.note, "create ConfigMap shop/a\n");
}
