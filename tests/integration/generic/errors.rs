//! A `HandlerError` keeps its meaning through `anyhow` and through apply's hooks.

use std::{io, time::Duration};

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::{
    ResourceType,
    apply::{self, HookFailure},
    prelude::*,
};

use crate::{
    controllers::{Journal, config_map, start},
    toys::{self, READY, ToyStatus, Widget, note_runs, resize, setup, status_where, widget},
};

const HOUR: Duration = Duration::from_secs(3600);

fn through_anyhow(error: HandlerError) -> anyhow::Result<()> {
    Err(error)?
}

fn back(result: anyhow::Result<()>) -> HandlerError {
    result.unwrap_err().into()
}

#[test]
fn anyhow_shows_a_failure_and_its_causes_once() {
    let failure = || HandlerError::from(anyhow::anyhow!("no route").context("cannot call DNS"));
    let shown = |error| format!("{:#}", through_anyhow(error).unwrap_err());
    assert_eq!(shown(failure()), "cannot call DNS: no route");
    assert_eq!(shown(failure().with_reason("NoDns")), "cannot call DNS: reason NoDns: no route");
}

#[test]
fn what_a_handler_asked_for_comes_back_from_anyhow() {
    assert!(back(through_anyhow(HandlerError::skip())).is_skip());
    assert!(back(through_anyhow(ClientError::conflict("a").into())).is_conflict());
    for context in [false, true] {
        let error = HandlerError::from(io::Error::other("full")).with_reason("Full").with_retry_after(HOUR);
        let result = through_anyhow(error);
        let error = back(if context { result.context("cannot write") } else { result });
        assert_eq!((error.reason(), error.retry_delay()), (Some("Full"), Some(HOUR)));
        assert!(error.find::<io::Error>().is_some());
    }
}

#[test]
fn a_pass_waits_only_if_every_failure_does() {
    let pass = |causes: Vec<HookFailure>| {
        let failures = causes.into_iter().map(|cause| apply::Error::Hook { hook: "a hook".into(), cause });
        HandlerError::from(apply::Error::Incomplete {
            failures: failures.collect(),
            done: Default::default(),
        })
    };
    let wait = |delay| HandlerError::retry_after(delay).with_reason("Waiting").into();
    let waits = pass(vec![wait(HOUR * 2), HandlerError::skip().into(), wait(HOUR)]);
    assert_eq!((waits.retry_delay(), waits.reason(), waits.is_skip()), (Some(HOUR), Some("Waiting"), false));
    let fails = pass(vec![wait(HOUR), "it broke".into()]);
    assert_eq!((fails.retry_delay(), fails.reason()), (None, None));
    assert!(pass(vec![HandlerError::skip().into()]).is_skip());
}

fn ready(status: &ToyStatus) -> String {
    let ready = status.conditions.first();
    ready.map(|ready| format!("{} {} {}", ready.status, ready.reason, ready.message)).unwrap_or_default()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_not_yet_with_a_reason_shows_in_the_condition() {
    let (ns, factory, outsider) = setup().await;
    let widgets = factory.controller::<Widget>();
    toys::register_widget_status_handler(&widgets, READY, "wait", async |widget, status| {
        let not_yet = HandlerError::retry_after(HOUR * u32::from(widget.spec.size));
        match widget.spec.size {
            1 => return Err(not_yet.with_reason("WaitingForDatabase").into()),
            2 => through_anyhow(not_yet.with_reason("WaitingForDns")).context("wrapped")?,
            _ => {}
        }
        Ok(status)
    });
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    status_where(&outsider, &ns, "a", |status| ready(status) == "False WaitingForDatabase not done yet")
        .await;
    resize(&outsider, &ns, "a", 2).await;
    status_where(&outsider, &ns, "a", |status| ready(status) == "False WaitingForDns not done yet").await;
    resize(&outsider, &ns, "a", 3).await;
    status_where(&outsider, &ns, "a", |status| READY.is_true(status)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hook_can_skip_and_wait() {
    let (ns, factory, outsider) = setup().await;
    let asked = Journal::<String>::new();
    let journal = asked.clone();
    let gvk = ResourceType::of::<ConfigMap>().gvk();
    let apply = factory.apply().with_cache_types(&factory.controller::<ConfigMap>());
    let apply = apply.with_reconciler(gvk.clone(), async move |update| {
        let size = update.desired.data["data"]["value"].as_str().unwrap().to_owned();
        journal.push(size.clone());
        match &*size {
            "2" => Err(HandlerError::skip().into()),
            "3" => Err(HandlerError::retry_after(Duration::from_millis(20)).into()),
            _ => Ok(apply::Reconciled::Patch),
        }
    });
    let apply =
        apply.with_patcher(gvk, async |_| Err(HandlerError::retry_after(HOUR).with_reason("Frozen").into()));
    toys::register_widget_generating_handler(
        &factory.controller::<Widget>(),
        apply,
        READY,
        "child",
        async |widget, status| {
            Ok((ObjectSet::new().with(&config_map("", "child", &widget.spec.size.to_string())), status))
        },
        GeneratingHandlerOptions::default(),
    );
    let runs = note_runs(&factory.controller::<Widget>());
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let healthy = status_where(&outsider, &ns, "a", |status| READY.is_true(status)).await;

    resize(&outsider, &ns, "a", 2).await;
    runs.has("a=2").await;
    asked.has("2").await;
    assert_eq!(status_where(&outsider, &ns, "a", |_| true).await, healthy);
    resize(&outsider, &ns, "a", 3).await;
    asked.until(|all| all.iter().filter(|size| *size == "3").count() > 3).await;
    assert_eq!(status_where(&outsider, &ns, "a", |_| true).await, healthy);
    resize(&outsider, &ns, "a", 4).await;
    status_where(&outsider, &ns, "a", |status| ready(status) == "False Frozen not done yet").await;
}
