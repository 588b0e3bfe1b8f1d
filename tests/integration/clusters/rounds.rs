//! Clusters that come and go leave nothing behind. It is counted in a process of its own.

use std::{env::var, fs, path::Path, process::Command, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::{prelude::*, register_children_handler};
use remuda_operator::{Cluster, Clusters, Operator};
use serde_json::json;
use tokio::{
    runtime::{Builder, Handle},
    sync::mpsc::unbounded_channel,
    time::timeout,
};

use super::{Place, read, selector};
use crate::{
    controllers::{builder, config_map, namespace, until},
    operator::{Operating, fetch},
    support::env,
};

const KUBECONFIG: &str = "ROUNDS_KUBECONFIG";
const NAMESPACE: &str = "ROUNDS_NAMESPACE";
const WARM_UP: usize = 20;

/// The tasks and the connections.
fn usage() -> [usize; 2] {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
    let sockets = targets.filter(|target| target.to_string_lossy().starts_with("socket:"));
    [Handle::current().metrics().num_alive_tasks(), sockets.count()]
}

fn heap_kib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

#[test]
fn adding_and_removing_a_cluster_200_times_leaves_nothing_behind() {
    let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    if let (Ok(kubeconfig), Ok(namespace)) = (var(KUBECONFIG), var(NAMESPACE)) {
        return runtime.block_on(add_and_remove(kubeconfig.as_ref(), &namespace));
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env_clear()
        // With an arena for each thread, the heap would depend on which thread ran what.
        .env("MALLOC_ARENA_MAX", "1")
        .env(KUBECONFIG, runtime.block_on(env()).kubeconfig())
        .env(NAMESPACE, runtime.block_on(namespace()))
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("after 200 rounds"), "{said}");
    println!("{said}");
}

async fn add_and_remove(kubeconfig: &Path, namespace: &str) {
    let kubeconfig = read(kubeconfig);
    let config = remuda_rest::inline_config(&kubeconfig).unwrap();
    let place = Place::at(config.clone().try_into().unwrap(), namespace);
    place.create("parent", json!({})).await;

    // A factory's handlers hold the sender, so the channel closes only when all of them have been dropped.
    let (announce, mut factories) = unbounded_channel();
    let setup = async move |cluster: Cluster| {
        let (tell, hear) = unbounded_channel();
        announce.send(hear).unwrap();
        let maps = cluster.factory().controller::<ConfigMap>();
        let apply = cluster.factory().apply().with_cache_types(&maps);
        let parents = cluster.parents::<ConfigMap>()?;
        let children = async move |parent: Arc<ConfigMap>| {
            maps.cache().get(&parent.namespace().unwrap(), "parent")?;
            Ok(match cluster.name() == "again" && parent.name_any() == "parent" {
                true => ObjectSet::new().with(&config_map(&parent.namespace().unwrap(), "child", "1")),
                false => ObjectSet::new(),
            })
        };
        register_children_handler(&parents, apply, "child", children, GeneratingHandlerOptions::default());
        parents.on_change("tell", async move |_, _| Ok(tell.send(()).map(|()| None)?));
        Ok(())
    };
    let watched = namespace.to_owned();
    let clusters = Clusters::new("set", setup)
        .secrets(namespace, selector())
        .factories(move || builder(&watched))
        .parents::<ConfigMap>()
        .removal_grace(Duration::from_secs(3600));
    let home = builder(namespace).connect(config).await.unwrap();
    let operator = Operator::new(&home).clusters(clusters.clone()).listen("127.0.0.1:0").unwrap();
    let address = operator.local_addr().unwrap();
    let operator = Operating::spawn(operator);

    let mut round = async |number: usize| {
        let name = if number.is_multiple_of(2) { "again".to_owned() } else { format!("once-{number}") };
        place.describe(&name, kubeconfig.clone()).await;
        let mut runs = factories.recv().await.unwrap();
        runs.recv().await.unwrap();
        place.forget(&name).await;
        while runs.recv().await.is_some() {}
    };
    let patience = Duration::from_secs(60);
    for number in 0..WARM_UP {
        timeout(patience, round(number)).await.unwrap();
    }
    until("the set to be empty", async || clusters.statuses().is_empty()).await;
    let before = usage();
    let heap_before = heap_kib();
    for number in WARM_UP..WARM_UP + 200 {
        timeout(patience, round(number)).await.unwrap();
    }

    // The two lasting clients may have gained a few idle connections, with a task each.
    let is_back = async || usage().into_iter().zip(before).all(|(now, before)| now <= before + 8);
    until("the tasks and connections to go", is_back).await;
    let after = usage();
    let heap = heap_kib();
    println!("tasks, connections, KiB: {before:?} {heap_before} before, {after:?} {heap} after 200 rounds");
    assert!(heap <= heap_before + 2048);
    until("the series to go", async || !fetch(address, "/metrics").await.1.contains("cluster=")).await;
    assert!(place.get("child").await.is_some());
    operator.stop().await.unwrap();
}
