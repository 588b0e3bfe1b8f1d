//! A remove handler beside a status handler, which is the usual way to keep something outside the cluster.

use std::sync::Arc;

use kube::api::DynamicObject;
use remuda_generic::{ResourceType, StatusHandlerOptions, condition::NoCondition, prelude::*};
use remuda_testenv::{Fault, FaultProxy, Match, Method};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{
    controllers::{Journal, merge, start, until},
    support::env,
    toys::{
        Widget, WidgetController, factory_on, note_runs, register_widget_status_handler, resize, setup,
        widget,
    },
};

const FINALIZER: &str = "wrangler.cattle.io/outside";

/// Notes the finalizers of each object that a status handler gets.
fn create_outside(widgets: &WidgetController, options: impl Into<StatusHandlerOptions>) -> Journal<String> {
    let seen = Journal::new();
    let journal = seen.clone();
    register_widget_status_handler(widgets, NoCondition, options, async move |widget, status| {
        journal.push(widget.finalizers().join(" "));
        Ok(status)
    });
    seen
}

fn delete_outside(widgets: &WidgetController) {
    widgets.on_remove("outside", async |_, _| Ok(None)).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn no_handler_gets_an_object_until_its_finalizer_is_saved_whatever_the_order() {
    let (ns, _, outsider) = setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = factory_on(proxy.config(), &ns).await;
    let widgets = factory.controller::<Widget>();
    let before = create_outside(&widgets, "before");
    delete_outside(&widgets);
    let after = create_outside(&widgets, "after");
    let refusal = proxy.inject(Match::method(Method::PUT), Fault::Status { code: 403, retry_after: None });
    let _running = start(&factory).await;

    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    until("three failed writes of the finalizer", async || refusal.hits() >= 3).await;
    assert_eq!((before.all(), after.all()), (Vec::new(), Vec::new()));
    refusal.remove();
    after.has(FINALIZER).await;
    assert_eq!((&*before.all()[0], &*after.all()[0]), (FINALIZER, FINALIZER));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_save_that_brings_an_object_into_scope_is_followed_by_the_finalizer() {
    let (ns, factory, outsider) = setup().await;
    let widgets = factory.controller::<Widget>();
    widgets.on_remove_scoped("outside", |widget| widget.spec.size > 1, async |_, _| Ok(None)).unwrap();
    let client = widgets.clone();
    widgets.on_change("grow", async move |_, widget| {
        if let Some(mut small) = widget.filter(|widget| widget.spec.size == 1).map(Arc::unwrap_or_clone) {
            small.spec.size = 2;
            client.update(&small).await?;
        }
        Ok(None)
    });
    let seen = create_outside(&widgets, "create");
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    assert_eq!(seen.has(FINALIZER).await[0], FINALIZER);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_the_remove_handler_cannot_read_waits_for_its_finalizer_too() {
    let (ns, factory, outsider) = setup().await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    resize(&outsider, &ns, "a", -1).await;
    let seen = Journal::new();
    let journal = seen.clone();
    let untyped = factory.dynamic_controller(&ResourceType::of::<Widget>());
    untyped.on_change("create", async move |key, object: Option<Arc<DynamicObject>>| {
        journal.push(format!("{} {}", key.name(), object.unwrap().finalizers().concat()));
        Ok(None)
    });
    delete_outside(&factory.controller::<Widget>());
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "b", 1)).await.unwrap();
    seen.has(format!("b {FINALIZER}")).await;
    resize(&outsider, &ns, "a", 1).await;
    let all = seen.has(format!("a {FINALIZER}")).await;
    assert!(all.iter().all(|run| run.ends_with(FINALIZER)), "{all:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_status_handler_sees_a_deletion_only_if_it_asks_and_no_handler_gets_a_released_object() {
    let (ns, factory, outsider) = setup().await;
    let widgets = factory.controller::<Widget>();
    let others = outsider.controller::<Widget>();
    delete_outside(&widgets);
    let ordinary = create_outside(&widgets, "ordinary");
    let asking = create_outside(&widgets, StatusHandlerOptions::new("asking").during_deletion());
    let runs = note_runs(&widgets);
    let _running = start(&factory).await;

    others.create(&widget(&ns, "alone", 1)).await.unwrap();
    runs.has("alone=1").await;
    others.delete(&ns, "alone", &DeleteParams::default()).await.unwrap();
    runs.has("alone gone").await;
    assert!(asking.all().iter().all(|finalizers| finalizers == FINALIZER), "{asking:?}");

    let mut shared = widget(&ns, "shared", 1);
    shared.finalizers_mut().push("example.com/other".into());
    others.create(&shared).await.unwrap();
    runs.has("shared=1").await;
    others.delete(&ns, "shared", &DeleteParams::default()).await.unwrap();
    asking.has("example.com/other").await;
    assert!(ordinary.all().iter().all(|finalizers| finalizers.ends_with(FINALIZER)), "{ordinary:?}");
    let release = merge(json!({"metadata": {"finalizers": null}}));
    others.patch(&ns, "shared", &release, &PatchParams::default()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_goes_during_one_handler_reaches_no_later_one() {
    let (ns, factory, outsider) = setup().await;
    let widgets = factory.controller::<Widget>();
    let entered = CancellationToken::new();
    let signal = entered.clone();
    let cache = widgets.cache();
    widgets.on_change("slow", async move |key, _| {
        signal.cancel();
        while run::untracked(|| cache.get(key.namespace().unwrap(), key.name()))?.is_some() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        Ok(None)
    });
    let runs = note_runs(&widgets);
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    entered.cancelled().await;
    outsider.controller::<Widget>().delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    assert_eq!(runs.has("a gone").await[0], "a gone");
}

#[tokio::test(flavor = "multi_thread")]
async fn removing_finalizers_takes_off_only_those_of_the_registered_handlers() {
    let (ns, _, outsider) = setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    // As from an API server that has yet to learn that a webhook is gone.
    proxy.inject(Match::writes().times(2), Fault::Status { code: 500, retry_after: None });
    let factory = factory_on(proxy.config(), &ns).await;
    let widgets = factory.controller::<Widget>();
    widgets.on_remove("outside", async |_, _| Err("no cleanup may run".into())).unwrap();
    let others = outsider.controller::<Widget>();
    for (name, finalizers) in
        [("both", vec![FINALIZER, "wrangler.cattle.io/other"]), ("ours", vec![FINALIZER]), ("free", vec![])]
    {
        let mut held = widget(&ns, name, 1);
        held.finalizers_mut().extend(finalizers.into_iter().map(String::from));
        others.create(&held).await.unwrap();
    }
    others.delete(&ns, "ours", &DeleteParams::default()).await.unwrap();
    assert_eq!(factory.remove_finalizers().await.unwrap(), 2);
    assert_eq!(others.get(&ns, "both").await.unwrap().finalizers(), ["wrangler.cattle.io/other"]);
    assert!(others.get(&ns, "ours").await.unwrap_err().is_not_found());
}
