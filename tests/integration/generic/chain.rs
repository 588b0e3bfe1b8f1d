use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use kube::api::DynamicObject;
use remuda_generic::{Handler, Skip, handler_transaction, prelude::*, run::Cause};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    controllers::{Journal, builder, start},
    logs::Logs,
    support::env,
    toys::{self, Gadget, Widget, WidgetController, gadget, note_runs, resize, setup, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn handlers_see_adds_updates_deletes_and_keys_that_never_existed() {
    let (ns, factory, outsider) = setup().await;
    let (widgets, others) = (factory.controller::<Widget>(), outsider.controller::<Widget>());
    others.create(&widget(&ns, "a", 1)).await.unwrap();
    widgets.enqueue(&ns, "early");
    let runs = note_runs(&widgets);
    let _running = start(&factory).await;
    runs.has("a=1").await;
    runs.has("early gone").await;
    resize(&outsider, &ns, "a", 2).await;
    runs.has("a=2").await;
    others.delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    assert_eq!(runs.has("a gone").await.len(), 4);

    let asked = Instant::now();
    widgets.enqueue_after(&ns, "later", Duration::from_secs(3600));
    widgets.enqueue_after(&ns, "later", Duration::from_millis(200));
    runs.has("later gone").await;
    assert!(asked.elapsed() >= Duration::from_millis(200));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_scoped_key_is_a_bare_name() {
    let (ns, factory, outsider) = setup().await;
    let (gadgets, runs) = (factory.controller::<Gadget>(), Journal::new());
    let journal = runs.clone();
    gadgets.on_change("note", async move |key, gadget| {
        journal.push((key.to_string(), gadget.is_some()));
        Ok(None)
    });
    let _running = start(&factory).await;
    outsider.controller::<Gadget>().create(&gadget(&ns, 1)).await.unwrap();
    runs.has((ns.clone(), true)).await;
    gadgets.enqueue("other");
    runs.has(("other".to_owned(), false)).await;
    assert_eq!(gadgets.group_version_kind().kind, "Gadget");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_chain_passes_objects_on_across_types_and_past_errors() {
    let (logs, (ns, factory, _)) = (Logs::capture(), setup().await);
    let (widgets, seen) = (factory.controller::<Widget>(), Journal::new());
    let resized = |widget: Option<Arc<Widget>>, size| {
        let mut widget = Arc::unwrap_or_clone(widget.unwrap());
        widget.spec.size += size;
        Arc::new(widget)
    };
    widgets.on_change("first", async move |_, widget| Ok(Some(resized(widget, 1))));
    widgets.on_change("second", async move |_, widget| {
        Err(HandlerError::from("bad").with_object(resized(widget, 10)))
    });
    widgets.on_change("no uid", async |_, _| Ok(Some(Arc::new(widget("x", "x", 99)))));
    widgets.on_change("second", async |_, _| Err("worse".into()));
    let journal = seen.clone();
    let untyped = Handler::new(async move |_, object: Option<Arc<DynamicObject>>| {
        journal.push(object.unwrap().data["spec"]["size"].as_u64());
        Ok(None)
    });
    widgets.add_generic_handler("untyped", untyped);
    widgets.create(&widget(&ns, "a", 100)).await.unwrap();
    let _running = start(&factory).await;

    assert_eq!(
        seen.until(|all| all.len() >= 3).await[..3],
        [Some(111); 3],
        "an error retries the whole chain"
    );
    logs.has(&["ERROR", "handler second: bad, handler second: worse", &format!("{ns}/a")]).await;
    assert_eq!(widgets.get(&ns, "a").await.unwrap().spec.size, 100, "returning an object saves nothing");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_next_handler_gets_what_the_last_one_saved() {
    let (ns, factory, _) = setup().await;
    let widgets = factory.controller::<Widget>();
    let client = widgets.clone();
    widgets.on_change("grow", async move |_, widget| {
        let mut grown = Widget::clone(widget.as_ref().unwrap());
        grown.spec.size = 2;
        client.update(&grown).await?;
        Ok(widget)
    });
    let runs = note_runs(&widgets);
    widgets.create(&widget(&ns, "a", 1)).await.unwrap();
    let _running = start(&factory).await;
    assert_eq!(runs.until(|all| all.len() == 2).await, ["a=2", "a=2"]);
}

/// Gives each result in turn and then succeeds. Notes the attempt and the cause of each run.
fn play(widgets: &WidgetController, results: Vec<fn() -> HandlerError>) -> Journal<(u32, Cause, Instant)> {
    let (journal, results) = (Journal::new(), Arc::new(results));
    let runs = journal.clone();
    widgets.on_change("play", async move |_, _| {
        let result = results.get(runs.all().len());
        runs.push((run::attempt().unwrap(), run::cause().unwrap(), Instant::now()));
        result.map_or(Ok(None), |error| Err(error()))
    });
    journal
}

#[tokio::test(flavor = "multi_thread")]
async fn failures_back_off_conflicts_are_quiet_and_success_resets() {
    let (logs, ns) = (Logs::capture(), toys::namespace().await);
    let slow =
        KindOptions::new().backoff(Backoff::exponential(Duration::from_millis(50), Duration::from_secs(1)));
    let factory = builder(&ns).kind::<Widget>(slow).connect(env().await.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    let conflict = || anyhow::Error::from(ClientError::conflict("a")).into();
    let runs = play(&widgets, vec![|| "bad".into(), conflict, || panic!("on purpose")]);
    let _running = start(&factory).await;

    widgets.enqueue(&ns, "a");
    let first = runs.until(|all| all.len() == 4).await;
    assert_eq!(first.iter().map(|run| run.0).collect::<Vec<_>>(), [1, 2, 3, 4]);
    assert_eq!((&first[0].1, &first[1].1), (&Cause::Enqueued, &Cause::Retry));
    assert!(
        first
            .windows(2)
            .zip([50, 100, 200])
            .all(|(pair, least)| (pair[1].2 - pair[0].2).as_millis() >= least)
    );
    let errors = logs.lines(&["ERROR", "handler play"]);
    assert!(errors.len() == 2 && errors[1].contains("panicked"), "{errors:?}");

    widgets.enqueue(&ns, "a");
    assert_eq!(runs.until(|all| all.len() == 5).await[4].0, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn not_yet_runs_again_on_time_and_a_skip_does_not() {
    let (logs, (ns, factory, _)) = (Logs::capture(), setup().await);
    let widgets = factory.controller::<Widget>();
    let wrapped = || anyhow::Error::from(Skip).context("wrapped").into();
    let runs = play(
        &widgets,
        vec![|| HandlerError::retry_after(Duration::from_millis(200)), wrapped, HandlerError::skip],
    );
    let _running = start(&factory).await;
    widgets.enqueue(&ns, "a");
    let first = runs.until(|all| all.len() == 2).await;
    assert!(first[1].2 - first[0].2 >= Duration::from_millis(200));

    // A retry would come within 5 ms, long before each of these.
    for expected in [3, 4] {
        widgets.enqueue_after(&ns, "a", Duration::from_millis(100));
        let (attempt, cause, _) = runs.until(|all| all.len() >= expected).await[expected - 1].clone();
        assert_eq!((attempt, cause), (1, Cause::Enqueued));
    }
    assert!(logs.lines(&["ERROR"]).is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_never_runs_twice_at_once_and_changes_collapse() {
    let (ns, factory, _) = setup().await;
    let (widgets, gate) = (factory.controller::<Widget>(), Arc::new(Semaphore::new(0)));
    let (runs, waiting) = (note_runs(&widgets), gate.clone());
    widgets.on_change("wait", async move |key, _| {
        drop(if key.name() == "slow" { Some(waiting.acquire().await?) } else { None });
        Ok(None)
    });
    let _running = start(&factory).await;
    widgets.create(&widget(&ns, "slow", 0)).await.unwrap();
    runs.has("slow=0").await;
    for size in 1..=5 {
        resize(&factory, &ns, "slow", size).await;
    }
    widgets.create(&widget(&ns, "quick", 0)).await.unwrap();
    runs.has("quick=0").await;
    gate.add_permits(1);
    assert_eq!(runs.has("slow=5").await, ["slow=0", "quick=0", "slow=5"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_come_and_go_while_running() {
    let (ns, factory, _) = setup().await;
    let widgets = factory.controller::<Widget>();
    widgets.create(&widget(&ns, "a", 1)).await.unwrap();
    let _running = start(&factory).await;

    let calls = Arc::new(AtomicU32::new(0));
    let counter = calls.clone();
    let count = async move |_, _| {
        counter.fetch_add(1, Ordering::SeqCst);
        Ok(None)
    };
    let rolled_back = handler_transaction(|| {
        widgets.on_change("rolled back", count.clone());
        widgets.on_remove("not a finalizer!", async |_, _| Ok(None))
    });
    assert!(rolled_back.is_err());
    let first = handler_transaction(|| Ok::<_, ()>(note_runs(&widgets))).unwrap();
    first.has("a=1").await;

    let counting = widgets.on_change("count", count);
    crate::controllers::until("the late handler", async || calls.load(Ordering::SeqCst) == 1).await;
    assert_eq!(first.all().len(), 2, "a late handler runs the whole chain again");
    counting.unregister();
    let last = note_runs(&widgets);
    resize(&factory, &ns, "a", 2).await;
    last.has("a=2").await;
    assert_eq!((calls.load(Ordering::SeqCst), Arc::strong_count(&calls)), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_passes_its_deadline_is_cancelled_and_retried() {
    let (logs, ns) = (Logs::capture(), toys::namespace().await);
    let hasty = KindOptions::new().handler_timeout(Duration::from_millis(50));
    let factory = builder(&ns).kind::<Widget>(hasty).connect(env().await.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    widgets.on_change("stuck", async |_, _| std::future::pending().await);
    let runs = note_runs(&widgets);
    widgets.enqueue(&ns, "a");
    let _running = start(&factory).await;
    runs.until(|all| all.len() >= 2).await;
    logs.has(&["handler stuck: cancelled at its deadline of 50ms"]).await;
}
