//! The children of a generating handler, through the life of their parent.

use k8s_openapi::api::{
    core::v1::{ConfigMap, Service},
    rbac::v1::ClusterRole,
};
use remuda_generic::{prelude::*, register_generating_handler};
use remuda_testenv::Match;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{Bench, cluster_role, config_map, object, set, within};
use crate::{controllers::Running, support::eventually};

/// A running controller. Dropping it cuts its handlers off wherever they are.
struct Process(SharedControllerFactory, Option<Running>);

impl Process {
    async fn stop(mut self) {
        self.1.take().unwrap().stop().await.unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn parent(name: &str) -> Value {
    let fields = json!({"metadata": {"labels": {"ours": "yes"}}, "spec": {"clusterIP": "None"}});
    object("v1", "Service", name, fields)
}

fn anywhere() -> GeneratingHandlerOptions {
    GeneratingHandlerOptions { allow_cluster_scoped: true, allow_cross_namespace: true, ..Default::default() }
}

/// A child that a reference can reach, one in another namespace, and a cluster-scoped one.
async fn scattered(bench: &Bench) -> Vec<Value> {
    let other = bench.env.namespace().await.unwrap();
    vec![config_map("near"), within(&other, &config_map("far")), cluster_role(&bench.namespace)]
}

/// Runs a controller of the labelled Services. It reports after each run whether there was a parent.
async fn start(
    bench: &Bench,
    options: GeneratingHandlerOptions,
    children: impl Fn(&str) -> ObjectSet + Clone + Send + Sync + 'static,
) -> (Process, UnboundedReceiver<bool>) {
    let ours =
        KindOptions::new().namespace(&bench.namespace).labels(Selector::everything().exists("ours").unwrap());
    let members = KindOptions::new().labels(Selector::everything().exists(remuda_apply::HASH_LABEL).unwrap());
    let builder = SharedControllerFactory::builder().defaults(members).kind::<Service>(ours);
    let factory = builder.connect(bench.proxy.config()).await.unwrap();
    let (parents, apply) = (factory.controller::<Service>(), factory.apply());
    let apply = match options.dynamic_lookup {
        true => apply,
        false => apply
            .with_cache_types(&factory.controller::<ConfigMap>())
            .with_cache_types(&factory.controller::<ClusterRole>()),
    };
    register_generating_handler(
        &parents,
        |service: &mut Service| &mut service.status,
        apply,
        Cond::new("Applied"),
        &bench.namespace,
        async move |parent, status| Ok((children(&parent.name_any()), status)),
        options,
    );
    let (ran, runs) = unbounded_channel();
    parents.on_change("report", async move |_, parent| {
        ran.send(parent.is_some()).ok();
        Ok(None)
    });
    let running = Running::spawn(&factory);
    (Process(factory, Some(running)), runs)
}

async fn start_with(
    bench: &Bench,
    options: GeneratingHandlerOptions,
    children: &[Value],
) -> (Process, UnboundedReceiver<bool>) {
    let desired = set(children);
    start(bench, options, move |_| desired.clone()).await
}

async fn condition(bench: &Bench, name: &str, status: &str) -> String {
    eventually("the condition", async || {
        let condition = &bench.get(&parent(name)).await["status"]["conditions"][0];
        (condition["status"] == status).then(|| condition["message"].as_str().unwrap_or_default().to_owned())
    })
    .await
}

async fn converged(
    options: GeneratingHandlerOptions,
) -> (Bench, Vec<Value>, Process, UnboundedReceiver<bool>) {
    let bench = Bench::new().await;
    let children = scattered(&bench).await;
    bench.create(&parent("p")).await;
    let (running, runs) = start_with(&bench, options, &children).await;
    condition(&bench, "p", "True").await;
    (bench, children, running, runs)
}

async fn ran_without_parent(runs: &mut UnboundedReceiver<bool>) {
    eventually("a run without the parent", async || runs.recv().await.filter(|present| !present)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn children_out_of_a_references_reach_go_with_a_parent_deleted_during_downtime() {
    for dynamic_lookup in [false, true] {
        let options = GeneratingHandlerOptions { dynamic_lookup, ..anywhere() };
        let (bench, children, running, _) = converged(options.clone()).await;
        running.stop().await;
        for (child, referenced) in children.iter().zip([true, false, false]) {
            assert_eq!(bench.get(child).await["metadata"]["ownerReferences"].is_array(), referenced);
        }
        bench.delete(&parent("p")).await;
        let _running = start_with(&bench, options, &children).await;
        for object in children.iter().chain([&parent("p")]) {
            bench.gone(object).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn children_that_go_left_behind_are_reported_at_start_up_and_stay() {
    let (logs, bench) = (crate::logs::Logs::capture(), Bench::new().await);
    let children = scattered(&bench).await;
    let owner = Key::namespaced(&bench.namespace, "p");
    let go = bench.apply().with_owner_key(owner, remuda_rest::ResourceType::of::<Service>());
    go.apply(&set(&children)).await.unwrap();
    let (running, mut runs) = start_with(&bench, anywhere(), &children).await;
    ran_without_parent(&mut runs).await;
    running.stop().await;
    for child in &children {
        logs.has(&["WARN", child["metadata"]["name"].as_str().unwrap(), "is absent"]).await;
        assert!(bench.exists(child).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_orphaning_delete_keeps_every_child_whether_or_not_the_controller_is_up() {
    for down in [false, true] {
        let (bench, children, mut running, mut runs) = converged(anywhere()).await;
        bench.await_the_collector().await;
        if down {
            running.stop().await;
            bench.delete_with(&parent("p"), DeleteParams::orphan()).await;
            eventually("the garbage collector to finish", async || {
                let finalizers = bench.get(&parent("p")).await["metadata"]["finalizers"].take();
                (finalizers.as_array()?.len() == 1).then_some(())
            })
            .await;
            (running, runs) = start_with(&bench, anywhere(), &children).await;
        } else {
            bench.delete_with(&parent("p"), DeleteParams::orphan()).await;
        }
        ran_without_parent(&mut runs).await;
        running.stop().await;
        assert!(!bench.exists(&parent("p")).await);
        for child in &children {
            assert_eq!(bench.get(child).await["metadata"]["ownerReferences"], Value::Null);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn children_stay_when_the_parent_only_leaves_the_cache() {
    let (bench, children, running, mut runs) = converged(anywhere()).await;
    bench.edit(&parent("p"), json!({"metadata": {"labels": null}})).await;
    ran_without_parent(&mut runs).await;
    running.stop().await;
    let (running, mut runs) = start_with(&bench, anywhere(), &children).await;
    ran_without_parent(&mut runs).await;
    running.stop().await;
    for child in &children {
        assert!(bench.exists(child).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_deleted_in_the_middle_of_a_pass_leaves_nothing_behind() {
    let bench = Bench::new().await;
    let children = scattered(&bench).await;
    bench.create(&parent("p")).await;
    let hold = bench.proxy.hold(Match::writes().path_contains("configmaps"));
    let (running, mut runs) = start_with(&bench, anywhere(), &children).await;
    hold.arrived().await.unwrap();
    bench.delete(&parent("p")).await;
    hold.release();
    ran_without_parent(&mut runs).await;
    running.stop().await;
    for child in &children {
        bench.gone(child).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_that_go_put_in_default_stays_there() {
    let bench = Bench::new().await;
    let children = [config_map(&bench.namespace)];
    let service: Service = serde_json::from_value(bench.create(&parent("p")).await).unwrap();
    let go = bench.strict().with_kind::<ConfigMap>().with_default_namespace("").with_owner(&service);
    go.apply(&set(&children)).await.unwrap();
    let in_default = within("default", &children[0]);
    let before = bench.get(&in_default).await;

    let (running, _) = start_with(&bench, Default::default(), &children).await;
    assert!(condition(&bench, "p", "False").await.contains("default_namespace"));
    running.stop().await;
    let options =
        GeneratingHandlerOptions { default_namespace: Some("default".into()), ..Default::default() };
    let _running = start_with(&bench, options, &children).await;
    condition(&bench, "p", "True").await;
    assert!(bench.get(&in_default).await == before && !bench.exists(&children[0]).await);
    bench.delete(&parent("p")).await;
    bench.gone(&in_default).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tampering_is_repaired_until_it_turns_into_a_fight() {
    let (bench, children, _running, _) = converged(anywhere()).await;
    let mut repairs = 0;
    let report = loop {
        bench.edit(&children[0], json!({"data": {"a": "theirs"}})).await;
        let report = eventually("a repair or a report", async || {
            let repaired = bench.get(&children[0]).await["data"]["a"] == "1";
            let condition = bench.get(&parent("p")).await["status"]["conditions"][0].take();
            let report = (condition["status"] == "False").then(|| condition["message"].to_string());
            (repaired || report.is_some()).then_some(report)
        });
        match report.await {
            Some(report) => break report,
            None => repairs += 1,
        }
        assert!(repairs < 20, "never reported");
    };
    assert!(repairs >= 10 && report.contains("data.a") && report.contains("rival"), "{repairs}: {report}");
    condition(&bench, "p", "True").await;
    assert_eq!(bench.get(&children[0]).await["data"]["a"], "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_controller_that_is_killed_again_and_again_converges_and_cleans_up() {
    let bench = Bench::new().await;
    let names: Vec<_> = (0..20).map(|n| format!("{}-{n}", bench.namespace)).collect();
    let children_of = |name: &str| [config_map(name), config_map(&format!("{name}-2")), cluster_role(name)];
    let mut random = fastrand::Rng::with_seed(5);
    let mut start_after_kills = async |is_deleting: bool| {
        for (round, batch) in names.chunks(5).enumerate() {
            // Each process gets work of its own, since the one before may have done all that there was.
            for name in batch {
                match is_deleting {
                    true => bench.delete(&parent(name)).await,
                    false => drop(bench.create(&parent(name)).await),
                }
            }
            if round == 3 {
                break;
            }
            // Other workers go on while one is held, so each is cut off at a point of its own.
            let part = ["clusterroles", "services"][random.usize(..2)];
            let hold = bench.proxy.hold(Match::writes().path_contains(part));
            let (running, _) = start(&bench, anywhere(), move |name| set(&children_of(name))).await;
            hold.arrived().await.unwrap();
            drop(running);
        }
        start(&bench, anywhere(), move |name| set(&children_of(name))).await.0
    };
    let running = start_after_kills(false).await;
    for name in &names {
        condition(&bench, name, "True").await;
        for child in children_of(name) {
            assert_eq!(bench.get(&child).await["data"], child["data"]);
        }
    }
    running.stop().await;

    let _running = start_after_kills(true).await;
    for name in &names {
        for object in children_of(name).iter().chain([&parent(name)]) {
            bench.gone(object).await;
        }
    }
}
