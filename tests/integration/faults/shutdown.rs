use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::{RunError, When, prelude::*};
use tokio::{runtime::Handle, sync::Semaphore};

use crate::{
    controllers::{Journal, builder, config_map, namespace, start, timeouts, until},
    logs::Logs,
    support::env,
    toys::{self, Widget, note_runs, setup, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn running_handlers_finish_and_waiting_keys_do_not_start() {
    let ns = toys::namespace().await;
    let factory = builder(&ns)
        .kind::<Widget>(KindOptions::new().workers(1))
        .connect(env().await.config())
        .await
        .unwrap();
    let (widgets, config_maps, gate) =
        (factory.controller::<Widget>(), factory.controller::<ConfigMap>(), Arc::new(Semaphore::new(0)));
    let (runs, cache, waiting, read_back) =
        (note_runs(&widgets), config_maps.cache(), gate.clone(), Journal::new());
    let journal = read_back.clone();
    widgets.on_change("slow", async move |key, _| {
        drop(waiting.acquire().await?);
        config_maps.create(&config_map(key.namespace().unwrap(), key.name(), "")).await?;
        journal.push(cache.list(None, &Selector::everything())?.len());
        Ok(None)
    });
    ["first", "second"].into_iter().for_each(|name| widgets.enqueue(&ns, name));
    // The first key goes on only once the drain has begun.
    factory.spawn("release", When::Always, async move |stop| {
        stop.cancelled().await;
        gate.add_permits(1);
        Ok(())
    });
    let shutdown = async { drop(runs.has("first gone").await) };
    factory.run(shutdown).await.unwrap();
    assert_eq!((runs.all().len(), read_back.all()), (1, vec![1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panicking_and_a_stuck_handler_stop_neither_other_keys_nor_shutdown() {
    let (logs, ns, grace) = (Logs::capture(), toys::namespace().await, Duration::from_millis(200));
    let bounds = Timeouts { stuck: Duration::from_millis(100), shutdown: grace, ..timeouts() };
    let factory = builder(&ns).timeouts(bounds).connect(env().await.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    widgets.on_change("moody", async |key, _| match key.name() {
        "panics" => panic!("on purpose"),
        "stuck" => std::future::pending().await,
        _ => Ok(None),
    });
    let runs = note_runs(&widgets);
    let running = start(&factory).await;
    for name in ["stuck", "panics", "fine"] {
        widgets.create(&widget(&ns, name, 1)).await.unwrap();
    }
    runs.has("fine=1").await;
    runs.until(|all| all.iter().filter(|run| *run == "panics=1").count() >= 3).await;
    logs.has(&["WARN", "has not returned", "moody", &format!("{ns}/stuck")]).await;
    assert_eq!(
        running.stop().await,
        Err(RunError::GraceExceeded { grace, running: vec![format!("Widget {ns}/stuck")] })
    );
}

/// Gives `held` to every kind of callback, each of which also holds its own controller or factory.
fn entangle(factory: &SharedControllerFactory, held: &Arc<()>) {
    let (widgets, config_maps) = (factory.controller::<Widget>(), factory.controller::<ConfigMap>());
    let knot = Arc::new((held.clone(), widgets.clone(), config_maps.cache()));
    let [a, b, c, d, e] = std::array::from_fn(|_| knot.clone());
    widgets.on_change("read", async move |_, _| Ok(a.2.list(None, &Selector::everything()).map(|_| None)?));
    widgets.on_remove("tidy", async move |_, _| Ok(Some(b).and(None))).unwrap();
    widgets.cache().add_indexer("index", move |_| Ok(vec![c.1.resource_type().to_string()])).unwrap();
    related::watch(
        "related",
        move |_: &ConfigMap| Ok(vec![Key::cluster(&d.1.resource_type().to_string())]),
        &widgets,
        &config_maps,
    );
    widgets.informer().add_event_handler(async move |_| drop(e));
    factory.every("tick", Duration::from_millis(10), async move || {
        Ok(knot.2.list(None, &Selector::everything()).map(drop)?)
    });
    let apply = factory.apply().with_cache_types(&config_maps);
    let generate = async |_, status| Ok((ObjectSet::new().with(&config_map("", "child", "")), status));
    toys::register_widget_generating_handler(
        &widgets,
        apply,
        NoCondition,
        "child",
        generate,
        GeneratingHandlerOptions::default(),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn no_task_and_no_handler_outlives_a_factory_however_it_ends() {
    let (ns, _, outsider) = setup().await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    drop(outsider);
    let (held, tasks) = (Arc::new(()), || Handle::current().metrics().num_alive_tasks());
    until("the set-up's connections to close", async || tasks() == 0).await;
    for ending in ["shutdown", "abort", "dropped run", "never run", "only started"] {
        let factory = toys::factory_on(env().await.config(), &ns).await;
        entangle(&factory, &held);
        let runs = note_runs(&factory.controller::<Widget>());
        let worked = async { drop(runs.has("a=1").await) };
        match ending {
            "shutdown" => factory.run(worked).await.unwrap(),
            "abort" => {
                tokio::join!(factory.run(std::future::pending()), async { (worked.await, factory.abort()) })
                    .0
                    .unwrap()
            }
            "dropped run" => {
                tokio::select! { _ = factory.run(std::future::pending()) => unreachable!(), () = worked => {} }
            }
            "only started" => tokio::join!(factory.start(), factory.ready()).1.unwrap(),
            _ => {}
        }
        assert!(ending != "shutdown" || Arc::strong_count(&held) == 1);
        drop(factory);
        until(ending, async || Arc::strong_count(&held) == 1 && tasks() == 0).await;
    }
}

#[test]
fn an_event_handler_that_is_running_while_the_runtime_shuts_down_can_still_use_timers() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let journal = Journal::<&str>::new();
    let shutdown = Arc::new(std::sync::Barrier::new(2));
    runtime.block_on(async {
        let ns = namespace().await;
        let factory = builder(&ns).connect(env().await.config()).await.unwrap();
        let config_maps = factory.controller::<ConfigMap>();
        let (steps, shutdown) = (journal.clone(), shutdown.clone());
        config_maps.informer().add_event_handler(async move |_| {
            steps.push("started");
            shutdown.wait();
            // Nothing shows when the runtime would stop its timers.
            std::thread::sleep(Duration::from_millis(200));
            tokio::time::sleep(Duration::from_secs(3600)).now_or_never();
            steps.push("polled a timer");
        });
        let _running = start(&factory).await;
        config_maps.create(&config_map(&ns, "a", "")).await.unwrap();
        journal.has("started").await;
    });
    shutdown.wait();
    drop(runtime);
    assert_eq!(journal.all(), ["started", "polled a timer"]);
}
