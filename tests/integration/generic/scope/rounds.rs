//! Rounds of adding and removing a CRD and a namespace, in a process of their own. `SCOPE_ROUNDS` sets their number.

use std::{env::var, fs, path::Path, process::Command, sync::Arc, time::Duration};

use futures::future::join_all;
use kube::config::Kubeconfig;
use remuda_generic::CacheError;
use tokio::runtime::Builder;

use super::*;
use crate::{
    controllers::{from_json, namespace, start},
    generic::removal::{has_kinds, in_a_process_of_its_own::usage, metrics},
    support::env,
};

const KUBECONFIG: &str = "SCOPE_KUBECONFIG";
const TEST: &str = "SCOPE_TEST";
const ROUNDS: &str = "SCOPE_ROUNDS";
/// The server takes seconds to accept the first object of a new kind, so rounds overlap.
const AT_ONCE: usize = 4;
/// What each round puts into the cache, in a form that does not compress.
const PAYLOAD: usize = 200 << 10;

fn resident_kib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn crds_and_namespaces_that_come_and_go_leave_nothing_behind() {
    let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let rounds = var(ROUNDS).map_or(AT_ONCE, |rounds| rounds.parse().unwrap());
    if let (Ok(kubeconfig), Ok(test)) = (var(KUBECONFIG), var(TEST)) {
        return runtime.block_on(come_and_go(kubeconfig.as_ref(), &test, rounds));
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env_clear()
        .env(KUBECONFIG, runtime.block_on(env()).kubeconfig())
        .env(TEST, runtime.block_on(namespace()))
        .env(ROUNDS, rounds.to_string())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains(&format!("after {rounds} rounds")), "{said}");
    println!("{said}");
}

async fn come_and_go(kubeconfig: &Path, test: &str, rounds: usize) {
    let kubeconfig = Kubeconfig::read_from(kubeconfig).unwrap();
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    let factory = scoped(tenants_of(test)).connect(config.clone()).await.unwrap();
    let maps = factory.controller::<ConfigMap>();
    let cache = maps.cache();
    cache.add_indexer("name", |map| Ok(vec![map.name_any()])).unwrap();
    // Each key has a dependency and a timer when its namespace leaves.
    maps.on_change("lasting", async move |key, _| {
        drop(cache.get(key.namespace().unwrap(), "other"));
        Err(HandlerError::retry_after(Duration::from_secs(3600)))
    });
    let _running = start(&factory).await;
    let captured = Arc::new(());
    let run = async |numbers: std::ops::Range<usize>| {
        for batch in numbers.collect::<Vec<_>>().chunks(AT_ONCE) {
            let admin = SharedControllerFactory::builder().connect(config.clone()).await.unwrap();
            join_all(batch.iter().map(|number| round(&factory, &admin, test, *number, &captured))).await;
        }
        until("the kinds and closures to go", async || {
            has_kinds(&factory, 1) && Arc::strong_count(&captured) == 1
        })
        .await;
    };
    // Each connection has a task, and the client keeps some idle ones.
    let own_tasks = || {
        let [tasks, _, connections] = usage();
        tasks.saturating_sub(connections)
    };
    let series = || metrics(&factory).lines().filter(|line| line.contains(".remuda.test")).count();

    run(0..AT_ONCE).await;
    let tasks_before = own_tasks();
    let before = usage();
    let memory_before = resident_kib();
    run(AT_ONCE..AT_ONCE + rounds).await;
    until("the tasks and series to go", async || own_tasks() <= tasks_before && series() == 0).await;
    // A burst of requests leaves idle connections, which the client closes after 90 s.
    let are_closed = async || (usage()[2] <= before[2] + 4 * AT_ONCE).then_some(());
    remuda_testenv::eventually_within(Duration::from_secs(240), "the connections to go", are_closed)
        .await
        .unwrap();
    let memory = resident_kib();
    println!(
        "tasks, threads, connections: {before:?} and {memory_before} KiB before, {:?} and {memory} KiB after {rounds} rounds",
        usage()
    );
    assert!(memory < memory_before + (12 << 10));
}

async fn round(
    factory: &SharedControllerFactory,
    admin: &SharedControllerFactory,
    test: &str,
    number: usize,
    captured: &Arc<()>,
) {
    let ns = format!("{test}-{number}");
    let kind = OwnKind::new(admin, &ns);
    let runs = Journal::new();
    let journal = runs.clone();
    let captured = captured.clone();
    let optional = factory.while_served_dynamic(&kind.gvk, move |widgets| {
        let _held = &captured;
        note(&**widgets, &journal);
        Ok(())
    });
    let labelled = from_json(json!({"metadata": {"name": ns, "labels": {TENANT: test}}}));
    admin.controller::<Namespace>().create(&labelled).await.unwrap();
    let mut random = fastrand::Rng::with_seed(number as u64);
    let payload: String = std::iter::repeat_with(|| random.alphanumeric()).take(PAYLOAD).collect();
    admin.controller::<ConfigMap>().create(&config_map(&ns, "large", &payload)).await.unwrap();
    kind.install("Namespaced").await;
    kind.create(Some(&ns), "a").await;
    runs.has("a").await;
    let cache = factory.controller::<ConfigMap>().cache();
    until("the ConfigMap", async || matches!(cache.get(&ns, "large"), Ok(Some(_)))).await;

    kind.uninstall().await;
    until("the kind to go", async || !metrics(factory).contains(&kind.gvk.group)).await;
    optional.unregister();
    label(admin, &ns, None).await;
    until("the namespace to go", async || {
        matches!(cache.get(&ns, "large"), Err(CacheError::NotWatched { .. }))
    })
    .await;
}
