//! Whatever can be added to a factory can be removed.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::ConfigMap, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::CustomResourceExt;
use remuda_generic::{CacheError, When, prelude::*, prometheus_client};
use remuda_testenv::{FaultProxy, Match};

use crate::{
    controllers::{Journal, builder, config_map, factory, namespace, outsider, start, until, value_of},
    support::env,
    toys::{Widget, lenient},
};

const PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn metrics(factory: &SharedControllerFactory) -> String {
    let mut registry = prometheus_client::registry::Registry::default();
    factory.register_metrics(&mut registry);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
    text
}

/// The series of queues, handlers, caches and watches.
fn series(factory: &SharedControllerFactory) -> Vec<String> {
    let text = metrics(factory);
    let lines = text.lines().filter(|line| !line.starts_with('#') && !line.starts_with("remuda_api_"));
    lines.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect()
}

pub(super) fn has_kinds(factory: &SharedControllerFactory, count: usize) -> bool {
    format!("{factory:?}").contains(&format!("kinds: {count},"))
}

#[cfg(target_os = "linux")]
pub(super) mod in_a_process_of_its_own {
    use std::{env::var, fs, path::Path, process::Command};

    use futures::future::join_all;
    use kube::config::Kubeconfig;
    use tokio::runtime::{Builder, Handle};

    use super::*;

    const KUBECONFIG: &str = "REMOVAL_KUBECONFIG";
    const NAMESPACE: &str = "REMOVAL_NAMESPACE";

    /// The tasks, the threads and the connections.
    pub fn usage() -> [usize; 3] {
        let entries = |folder| fs::read_dir(folder).unwrap().flatten();
        let targets = entries("/proc/self/fd").flat_map(|fd| fs::read_link(fd.path()));
        let sockets = targets.filter(|target| target.to_string_lossy().starts_with("socket:"));
        [Handle::current().metrics().num_alive_tasks(), entries("/proc/self/task").count(), sockets.count()]
    }

    #[test]
    fn adding_and_removing_a_thousand_times_leaves_nothing_behind() {
        let mut runtime = Builder::new_multi_thread();
        runtime.worker_threads(2).thread_keep_alive(Duration::from_millis(100)).enable_all();
        let runtime = runtime.build().unwrap();
        if let (Ok(kubeconfig), Ok(namespace)) = (var(KUBECONFIG), var(NAMESPACE)) {
            return runtime.block_on(add_and_remove(kubeconfig.as_ref(), &namespace));
        }
        let namespace = runtime.block_on(namespace());
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
            .env_clear()
            .env(KUBECONFIG, runtime.block_on(env()).kubeconfig())
            .env(NAMESPACE, namespace)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && said.contains("after 1000 rounds"), "{said}");
        println!("{said}");
    }

    async fn add_and_remove(kubeconfig: &Path, namespace: &str) {
        let kubeconfig = Kubeconfig::read_from(kubeconfig).unwrap();
        let config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
        let factory = builder(namespace).connect(config).await.unwrap();
        // This cache stays throughout, while what is added to it comes and goes.
        let lasting = factory.controller::<kube::core::PartialObjectMeta<ConfigMap>>();
        let runs = Journal::new();
        let journal = runs.clone();
        lasting.on_change("lasting", async move |key, _| {
            if journal.all().is_empty() {
                journal.push(key.name().to_owned());
            }
            Ok(None)
        });
        let _running = start(&factory).await;
        let writer = factory.watch_kind::<ConfigMap>().await.unwrap().controller();
        writer.create(&config_map(namespace, "a", "1")).await.unwrap();
        until("the workers", async || !runs.all().is_empty()).await;
        // The client keeps idle connections, so it has a few from the start.
        join_all((0..4).map(|_| writer.get(namespace, "a"))).await;
        let before = usage();
        let series_before = series(&factory).len();

        let captured = Arc::new(());
        for round in 0..1000 {
            let config_maps = factory.watch_kind::<ConfigMap>().await.unwrap();
            let mut heard = Vec::new();
            let mut probe = || {
                let (tell, hear) = tokio::sync::mpsc::unbounded_channel();
                heard.push(hear);
                let captured = captured.clone();
                move || _ = tell.send(Arc::strong_count(&captured))
            };
            let tell = probe();
            let indexer = move |found: &ConfigMap| {
                tell();
                Ok(vec![value_of(found)])
            };
            config_maps.cache().add_indexer("value", indexer).unwrap();
            let tell = probe();
            config_maps.on_change(&format!("round-{round}"), async move |_, _| {
                tell();
                Ok(None)
            });
            let tell = probe();
            config_maps.informer().add_event_handler(async move |_| tell());

            let tell = probe();
            let indexer = move |_: &_| {
                tell();
                Ok(Vec::new())
            };
            lasting.cache().add_indexer("passing", indexer).unwrap();
            let tell = probe();
            let handler = lasting.on_change(&format!("passing-{round}"), async move |_, _| {
                tell();
                Ok(None)
            });
            let tell = probe();
            let event_handler = lasting.informer().add_event_handler(async move |_| tell());

            for hear in &mut heard {
                tokio::time::timeout(PATIENCE, hear.recv()).await.unwrap().unwrap();
            }
            assert_eq!(config_maps.cache().get_by_index("value", "1").unwrap().len(), 1);
            lasting.cache().remove_indexer("passing").unwrap();
            handler.and(event_handler).unregister();
        }

        until("the closures to go", async || Arc::strong_count(&captured) == 1).await;
        let is_back = async || usage().into_iter().zip(before).all(|(now, before)| now <= before);
        until("the tasks, threads and connections to go", is_back).await;
        until("the series to go", async || series(&factory).len() == series_before).await;
        assert!(has_kinds(&factory, 1), "{factory:?}");
        println!("tasks, threads, connections: {before:?} before, {:?} after 1000 rounds", usage());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_outlives_its_ordinary_handles_and_an_index_goes_when_it_is_removed() {
    let namespace = namespace().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(&namespace).connect(proxy.config()).await.unwrap();
    let cache = || factory.controller::<ConfigMap>().cache();
    cache().add_indexer("value", |found| Ok(vec![value_of(found)])).unwrap();
    let _running = start(&factory).await;
    factory.controller::<ConfigMap>().create(&config_map(&namespace, "a", "1")).await.unwrap();
    drop(factory.watch_kind::<ConfigMap>().await.unwrap());
    assert_eq!(cache().get_by_index("value", "1").unwrap().len(), 1);
    assert_eq!(proxy.count(Match::list()), 1);

    cache().remove_indexer("value").unwrap();
    assert!(matches!(cache().get_by_index("value", "1"), Err(CacheError::UnknownIndex { .. })));
    assert!(matches!(cache().remove_indexer("value"), Err(CacheError::UnknownIndex { .. })));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_removed_before_the_start_is_dropped_at_once() {
    let factory = factory(&namespace().await).await;
    let config_maps = factory.watch_kind::<ConfigMap>().await.unwrap();
    let captured = Arc::new(());
    let [handler, event_handler, resolver, task] = [(); 4].map(|()| captured.clone());
    config_maps.on_change("note", async move |_, _| {
        drop(handler);
        Ok(None)
    });
    let resolver = move |_: &ConfigMap| {
        let _held = &resolver;
        Ok(Vec::new())
    };
    related::watch("none", resolver, &config_maps, &config_maps);
    config_maps.informer().add_event_handler(async move |_| drop(event_handler)).unregister();
    let task = async move |_| {
        drop(task);
        Ok(())
    };
    factory.spawn("task", When::Leading, task).unregister();
    assert_eq!(Arc::strong_count(&captured), 3);
    drop(config_maps);
    assert_eq!(Arc::strong_count(&captured), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_matched_kind_that_goes_takes_its_cache_and_its_metrics_along() {
    let namespace = namespace().await;
    let group = format!("{namespace}.remuda.test");
    let mut crd = lenient(Widget::crd());
    crd.metadata.name = Some(format!("widgets.{group}"));
    crd.spec.group.clone_from(&group);
    let factory = factory(&namespace).await;
    let wanted = group.clone();
    let matching = factory.on_change_matching("note", move |gvk| gvk.group == wanted, async |_| Ok(None));
    let _running = start(&factory).await;
    let is_measured = || series(&factory).iter().any(|series| series.contains(&group));

    env().await.install_crds([crd.clone()]).await.unwrap();
    until("the kind to be watched", async || has_kinds(&factory, 3) && is_measured()).await;
    let crds = outsider().await.controller::<CustomResourceDefinition>();
    crds.delete(&crd.name_any(), &DeleteParams::default()).await.unwrap();
    until("the kind to go", async || has_kinds(&factory, 2) && !is_measured()).await;
    matching.unregister();
    until("the watches of CRDs and APIServices to go", async || has_kinds(&factory, 0)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_resolver_that_blocks_holds_up_no_read_no_new_index_and_no_removal() {
    let namespace = namespace().await;
    let factory = factory(&namespace).await;
    let config_maps = factory.watch_kind::<ConfigMap>().await.unwrap();
    let (release, released) = mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let entered = Journal::new();
    let journal = entered.clone();
    let resolver = move |found: &ConfigMap| {
        journal.push(found.name_any());
        // The thread may be the one that drives all I/O, so it hands that over first.
        _ = tokio::task::block_in_place(|| released.lock().unwrap().recv());
        Ok(Vec::new())
    };
    related::watch("slow", resolver, &config_maps, &config_maps);
    let _running = start(&factory).await;
    outsider().await.controller::<ConfigMap>().create(&config_map(&namespace, "a", "1")).await.unwrap();
    entered.until(|names| !names.is_empty()).await;

    config_maps.cache().add_indexer("value", |found| Ok(vec![value_of(found)])).unwrap();
    assert_eq!(config_maps.cache().get_by_index("value", "1").unwrap().len(), 1);
    drop(config_maps);
    assert!(has_kinds(&factory, 0));
    drop(release);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_read_an_index_runs_again_when_the_index_is_removed() {
    let ns = namespace().await;
    let factory = factory(&ns).await;
    let maps = factory.controller::<ConfigMap>();
    let cache = maps.cache();
    cache.add_indexer("value", |map| Ok(vec![value_of(map)])).unwrap();
    let answers = Journal::new();
    let journal = answers.clone();
    maps.on_change("read", async move |_, _| {
        journal.push(cache.get_by_index("value", "1").is_ok());
        Ok(None)
    });
    outsider().await.controller::<ConfigMap>().create(&config_map(&ns, "a", "1")).await.unwrap();
    let _running = start(&factory).await;
    answers.has(true).await;
    maps.cache().remove_indexer("value").unwrap();
    answers.has(false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_handler_gets_none_of_its_backlog_once_its_informer_is_removed() {
    let ns = namespace().await;
    let factory = factory(&ns).await;
    let maps = factory.watch_kind::<ConfigMap>().await.unwrap();
    for name in ["a", "b", "c"] {
        maps.create(&config_map(&ns, name, "1")).await.unwrap();
    }
    let informer = maps.informer();
    let calls = Journal::new();
    let journal = calls.clone();
    let go_on = tokio_util::sync::CancellationToken::new();
    let held = Arc::new(go_on.clone());
    let handlers_copy = held.clone();
    informer.add_event_handler(async move |_| {
        journal.push(());
        handlers_copy.cancelled().await;
    });
    factory.start().await;
    calls.has(()).await;
    drop(maps);
    go_on.cancel();
    until("the handler to be dropped", async || Arc::strong_count(&held) == 1).await;
    assert_eq!(calls.all().len(), 1);
}
