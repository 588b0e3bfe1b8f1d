//! When a cluster's factory runs, and what the operator shows of it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::Api;
use remuda_generic::{__private::Leadership, prelude::*};
use remuda_operator::{Cluster, ClusterFault, ClusterStatus, Clusters, Error, Operator};
use remuda_testenv::{Fault, Match};
use serde_json::json;
use tokio::sync::Semaphore;

use super::{Place, fault_of, is_ready, proxy, read};
use crate::{
    controllers::{Journal, builder, factory, merge, until},
    logs::Logs,
    operator::{Operating, answers, fetch},
    support::env,
};

/// Clusters whose handlers note their start and end, and in between take a permit.
struct Gated {
    clusters: Clusters,
    journal: Journal<String>,
    permits: Arc<Semaphore>,
}

impl Gated {
    fn new(place: &Place) -> Self {
        let journal = Journal::new();
        let permits = Arc::new(Semaphore::new(0));
        let shared = (journal.clone(), permits.clone(), Arc::new(AtomicUsize::new(1)));
        let setup = async move |cluster: Cluster| {
            let (journal, permits, factories) = shared;
            let name = format!("{} {}", cluster.name(), factories.fetch_add(1, Ordering::SeqCst));
            journal.push(format!("{name} set up"));
            cluster.factory().controller::<ConfigMap>().on_change("gated", async move |_, _| {
                journal.push(format!("{name} started"));
                permits.acquire().await?.forget();
                journal.push(format!("{name} ended"));
                Ok(None)
            });
            Ok(())
        };
        let clusters = place.confine(Clusters::new("set", setup));
        Self { clusters, journal, permits }
    }

    async fn lead(&self, place: &Place) -> Operating {
        let operator = Operator::new(&factory(&place.namespace).await).leader_election(place.election());
        Operating::spawn(operator.clusters(self.clusters.clone()))
    }
}

async fn leases(place: &Place) -> Api<Lease> {
    Api::namespaced(env().await.client().unwrap(), &place.namespace)
}

async fn holder(place: &Place) -> String {
    leases(place).await.get("lock").await.unwrap().spec.unwrap().holder_identity.unwrap_or_default()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_kubeconfig_replaces_the_factory_once_the_old_one_has_drained_and_new_metadata_does_not() {
    let place = Place::new().await;
    place.create("work", json!({})).await;
    let [first, second] = [proxy().await, proxy().await];
    place.describe("a", read(first.kubeconfig())).await;
    let gated = Gated::new(&place);
    let operator = gated.lead(&place).await;
    gated.journal.has("a 1 started").await;

    let note = merge(json!({"metadata": {"annotations": {"note": "x"}}, "stringData": {"other": "x"}}));
    place.secrets.patch("a", &PatchParams::default(), &note).await.unwrap();
    // Secrets are heard in order, so this one shows that the change was.
    place.describe("marker", "").await;
    fault_of(&gated.clusters, "marker").await;
    gated.permits.add_permits(1);
    place.edit("work", json!({"data": {"value": "2"}})).await;
    gated.journal.until(|all| all.len() == 4).await;
    assert_eq!(gated.journal.take(), ["a 1 set up", "a 1 started", "a 1 ended", "a 1 started"]);

    let probes = || first.count(Match::any().path_contains("/version"));
    let before = probes();
    place.describe("a", read(second.kubeconfig())).await;
    until("the drain to go on", async || probes() >= before + 2).await;
    assert_eq!(second.count(Match::any()), 0);
    gated.permits.add_permits(2);
    assert_eq!(gated.journal.has("a 2 ended").await, ["a 1 ended", "a 2 set up", "a 2 started", "a 2 ended"]);

    let unlabel = merge(json!({"metadata": {"labels": null}}));
    place.secrets.patch("a", &PatchParams::default(), &unlabel).await.unwrap();
    until("the cluster to go", async || !gated.clusters.statuses().contains_key("a")).await;
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn clusters_run_on_the_leader_alone_and_are_drained_before_it_releases_the_lease() {
    let place = Place::new().await;
    place.create("work", json!({})).await;
    let target = proxy().await;
    place.describe("a", read(target.kubeconfig())).await;
    let [old, new] = [Gated::new(&place), Gated::new(&place)];
    let leader = old.lead(&place).await;
    old.journal.has("a 1 started").await;
    let first_holder = holder(&place).await;
    let standby = new.lead(&place).await;
    until("the standby", async || matches!(new.clusters.statuses().get("a"), Some(ClusterStatus::Standby)))
        .await;

    let probes = || target.count(Match::any().path_contains("/version"));
    let before = probes();
    let stopping = tokio::spawn(leader.stop());
    until("the drain to go on", async || probes() >= before + 2).await;
    assert_eq!(holder(&place).await, first_holder);
    assert!(new.journal.all().is_empty());
    old.permits.add_permits(1);
    stopping.await.unwrap().unwrap();
    assert_eq!(old.journal.all().last().unwrap(), "a 1 ended");
    new.journal.has("a 1 started").await;

    let theft = merge(json!({"spec": {"holderIdentity": "rival"}}));
    leases(&place).await.patch("lock", &PatchParams::default(), &theft).await.unwrap();
    assert!(matches!(standby.ended().await, Err(Error::LeadershipLost { .. })));
    let permits = Arc::downgrade(&new.permits);
    let Gated { clusters, journal, .. } = new;
    drop(clusters);
    until("the handler to be dropped", async || permits.strong_count() <= 1).await;
    assert_eq!(journal.all(), ["a 1 set up", "a 1 started"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clusters_handler_takes_no_step_past_the_operators_fence() {
    let place = Place::new().await;
    place.create("work", json!({})).await;
    let gated = Gated::new(&place);
    gated.clusters.insert("a", env().await.config()).unwrap();
    let home = factory(&place.namespace).await;
    let leads = Arc::new(AtomicBool::new(true));
    let fence = leads.clone();
    home.fence(move || fence.load(Ordering::SeqCst)).unwrap();
    let operator = Operating::spawn(Operator::new(&home).clusters(gated.clusters.clone()));
    gated.journal.has("a 1 started").await;
    leads.store(false, Ordering::SeqCst);
    gated.permits.add_permits(1);
    operator.ended().await.unwrap();
    assert_eq!(gated.journal.all(), ["a 1 set up", "a 1 started"]);
    assert!(!home.is_drained());
}

#[tokio::test(flavor = "multi_thread")]
async fn failing_clusters_are_reported_hold_up_nothing_and_heal() {
    let logs = Logs::capture();
    let place = Place::new().await;
    place.create("work", json!({})).await;
    let is_mended = Arc::new(AtomicBool::new(false));
    let mended = is_mended.clone();
    let runs = Journal::new();
    let journal = runs.clone();
    let setup = async move |cluster: Cluster| {
        assert!(cluster.name() != "buggy" || mended.load(Ordering::SeqCst));
        let maps = cluster.factory().controller::<ConfigMap>();
        maps.clone().on_change("read", async move |key, _| {
            journal.push(cluster.name().to_owned());
            maps.get(key.namespace().unwrap(), key.name()).await?;
            Ok(None)
        });
        Ok(())
    };
    let namespace = place.namespace.clone();
    let patient = Timeouts { request: Duration::from_secs(600), ..crate::controllers::timeouts() };
    let clusters =
        Clusters::new("set", setup).factories(move || builder(&namespace).timeouts(patient.clone()));
    let [dead, denied, silent] = [proxy().await, proxy().await, proxy().await];
    dead.inject(Match::any(), Fault::Cut);
    denied.inject(Match::list(), Fault::Status { code: 403, retry_after: None });
    let stalled = silent.inject(Match::any().path_contains("configmaps/work"), Fault::Stall);
    let direct = env().await.config();
    clusters.insert("live", direct.clone()).unwrap();
    clusters.insert("buggy", direct.clone()).unwrap();
    for (name, proxy) in [("dead", &dead), ("denied", &denied), ("silent", &silent)] {
        clusters.insert(name, proxy.config()).unwrap();
    }
    assert!(matches!(clusters.insert("a\"b", direct), Err(Error::InvalidClusterName(_))));
    let home = factory(&place.namespace).await;
    home.controller::<ConfigMap>().on_change("own", async |_, _| Ok(None));
    let operator = Operator::new(&home).leader_election(place.election()).listen("127.0.0.1:0").unwrap();
    let address = operator.local_addr().unwrap();
    let operator = Operating::spawn(operator.clusters(clusters.clone()));

    runs.has("live").await;
    is_ready(&clusters, "live").await;
    assert!(matches!(fault_of(&clusters, "dead").await, ClusterFault::Unreachable(_)));
    assert!(matches!(fault_of(&clusters, "denied").await, ClusterFault::Caches(_)));
    assert!(matches!(fault_of(&clusters, "buggy").await, ClusterFault::Setup(_)));
    logs.has(&["cluster dead is failing"]).await;
    logs.has(&["cluster{name=\"denied\"}", "WARN"]).await;
    answers(address, "/readyz", 200, "ok").await;
    let metrics = answers(address, "/metrics", 200, "remuda_cluster_ready{cluster=\"dead\"} 0").await;
    assert!(metrics.contains("remuda_cluster_ready{cluster=\"live\"} 1"), "{metrics}");
    assert!(metrics.contains("workqueue_depth{cluster=\"live\",name=\"configmaps\"}"), "{metrics}");
    assert!(metrics.contains("workqueue_depth{name=\"configmaps\"}"), "{metrics}");
    assert!(metrics.contains("remuda_api_requests_total{cluster=\"live\","), "{metrics}");
    let described: Vec<_> = metrics.lines().filter(|line| line.starts_with("# TYPE")).collect();
    assert_eq!(described.len(), described.iter().collect::<std::collections::HashSet<_>>().len());

    assert!(clusters.remove("live") && !clusters.remove("live"));
    until("its series to go", async || !fetch(address, "/metrics").await.1.contains("\"live\"")).await;
    dead.clear();
    denied.clear();
    is_mended.store(true, Ordering::SeqCst);
    for name in ["dead", "denied", "buggy"] {
        runs.has(name).await;
        is_ready(&clusters, name).await;
    }

    until("a handler to wait for the silent cluster", async || stalled.hits() > 0).await;
    silent.inject(Match::any(), Fault::Stall);
    operator.stop().await.unwrap();
    assert_eq!(holder(&place).await, "");
}
