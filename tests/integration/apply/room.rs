//! Children that need what an old member holds.

use kube::api::{Api, DynamicObject, PostParams};
use remuda_apply::{Error, PRUNE_LABEL};
use remuda_testenv::TestEnv;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{Bench, config_map, dynamic, job, object, secret, set, with};
use crate::controllers::until;

/// Node ports and addresses are the whole cluster's, so these tests have a server on which no other test takes any.
async fn bench() -> Bench {
    static ENV: OnceCell<TestEnv> = OnceCell::const_new();
    let start = async || TestEnv::builder().controller("resourcequota").start().await.unwrap();
    Bench::on(ENV.get_or_init(start).await).await
}

/// Waits until the quota has counted what is there, and admission goes by that count.
async fn limit(bench: &Bench, resource: &str, hard: u8, used: u8) {
    let quota = object("v1", "ResourceQuota", "q", json!({"spec": {"hard": {resource: hard.to_string()}}}));
    match bench.exists(&quota).await {
        true => bench.edit(&quota, quota.clone()).await,
        false => drop(bench.create(&quota).await),
    }
    let counted = json!({"hard": {resource: hard.to_string()}, "used": {resource: used.to_string()}});
    until("the quota", async || bench.get(&quota).await["status"] == counted).await;

    // Admission reads quotas from a cache of its own.
    let probe = match resource {
        "configmaps" => config_map("probe"),
        "count/secrets" => secret("probe"),
        "count/jobs.batch" => with(&job("app"), json!({"metadata": {"name": "probe"}})),
        "services" => object("v1", "Service", "probe", json!({"spec": {"ports": [{"port": 80}]}})),
        _ => panic!("no probe for {resource}"),
    };
    let (kind, _) = bench.locate(&probe).await;
    let api =
        Api::<DynamicObject>::namespaced_with(bench.env.client().unwrap(), &bench.namespace, kind.api());
    let (probe, dry_run) = (dynamic(&probe), PostParams { dry_run: true, field_manager: None });
    let full = format!("used: {resource}={used}, limited: {resource}={hard}");
    until("admission to know the quota", async || match api.create(&dry_run, &probe).await {
        Ok(_) => used < hard,
        Err(kube::Error::Api(status)) => status.message.contains(&full),
        Err(error) => panic!("{error}"),
    })
    .await;
}

fn exposed(name: &str, node_port: u16, spec: Value) -> Value {
    let ports = json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": node_port}]});
    object("v1", "Service", name, json!({"spec": with(&ports, spec)}))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renamed_service_takes_over_the_node_port_and_the_address() {
    let bench = bench().await;
    let apply = bench.apply();
    apply.apply(&set([&exposed("old", 30001, json!({})), &config_map("later")])).await.unwrap();
    let changes = bench.run(&apply, &set([&exposed("new", 30001, json!({}))])).await;
    assert_eq!(changes, ["delete Service old", "create Service new", "delete ConfigMap later"]);

    let address = bench.get(&exposed("new", 0, json!({}))).await["spec"]["clusterIP"].take();
    let same_address = exposed("newer", 30002, json!({"clusterIP": address}));
    apply.apply(&set([&same_address])).await.unwrap();
    assert_eq!(bench.get(&same_address).await["spec"]["clusterIP"], address);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_goes_early_for_an_invalid_child_or_against_a_protection() {
    let bench = bench().await;
    let (apply, old, new) =
        (bench.apply(), exposed("old", 30011, json!({})), exposed("new", 30011, json!({})));
    apply.apply(&set([&old])).await.unwrap();
    let invalid = with(&new, json!({"spec": {"sessionAffinity": "Sticky"}}));
    let error = bench.refused(&apply, &set([&invalid])).await;
    assert!(error.to_string().contains("sessionAffinity"), "{error}");
    let error = bench.refused(&apply, &set([&new, &config_map("Bad_Name")])).await;
    assert_eq!(error.failures().len(), 2);
    let waiting = format!("these are not pruned: Service {}/old", bench.namespace);
    assert!(error.to_string().ends_with(&waiting) && error.unpruned().len() == 1, "{error}");

    bench.edit(&old, json!({"metadata": {"labels": {PRUNE_LABEL: "false"}}})).await;
    let error = bench.refused(&apply, &set([&new])).await;
    assert!(error.to_string().contains("already allocated") && error.unpruned().is_empty(), "{error}");
    assert!(bench.exists(&old).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_port_moves_between_children_in_one_pass() {
    let bench = bench().await;
    let apply = bench.apply();
    let services = |ports: &[u16]| -> Vec<_> {
        ["a", "b", "c"].iter().zip(ports).map(|(name, port)| exposed(name, *port, json!({}))).collect()
    };
    for ports in [&[30021, 30022, 30023][..], &[30022, 30024, 30023], &[30023, 30024]] {
        apply.apply(&set(&services(ports))).await.unwrap();
        bench.assert_settled(&apply, &set(&services(ports))).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_that_keeps_its_node_port_is_replaced_but_not_for_an_address_that_is_taken() {
    let bench = bench().await;
    let (apply, old) = (bench.apply(), exposed("s", 30031, json!({})));
    apply.apply(&set([&old])).await.unwrap();
    let theirs = exposed("theirs", 30032, json!({}));
    let address = bench.create(&theirs).await["spec"]["clusterIP"].take();
    let (uid, desired) = (bench.uid(&old).await, set([&exposed("s", 30031, json!({"clusterIP": address}))]));
    let error = bench.refused(&apply, &desired).await;
    assert!(error.to_string().contains("/theirs has its address") && bench.uid(&old).await == uid, "{error}");
    bench.delete(&theirs).await;
    assert_eq!(bench.run(&apply, &desired).await, ["replace Service s"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn renamed_children_fit_into_a_full_quota() {
    for (resource, child) in [("configmaps", config_map as fn(&str) -> Value), ("count/secrets", secret)] {
        let bench = bench().await;
        let apply = bench.apply();
        apply.apply(&set(&["a", "b", "kept"].map(child))).await.unwrap();
        limit(&bench, resource, 3, 3).await;
        let desired = set(&["c", "d", "kept"].map(child));
        let changes = bench.run(&apply, &desired).await;
        let actions: Vec<_> = changes.iter().filter_map(|line| line.split(' ').next()).collect();
        assert_eq!(actions, ["delete", "create", "delete", "create"]);
        bench.assert_settled(&apply, &desired).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_is_replaced_in_a_full_quota_but_not_if_the_new_one_could_not_be_created() {
    let bench = bench().await;
    let apply = bench.apply();
    apply.apply(&set([&job("old")])).await.unwrap();
    let uid = bench.uid(&job("old")).await;
    limit(&bench, "count/jobs.batch", 0, 1).await;
    let error = bench.refused(&apply, &set([&job("new")])).await;
    assert!(matches!(error, Error::Request(_)) && error.to_string().contains("exceeded quota"), "{error}");
    limit(&bench, "count/jobs.batch", 1, 1).await;
    let invalid = with(&job("new"), json!({"spec": {"template": {"spec": {"restartPolicy": "Always"}}}}));
    bench.refused(&apply, &set([&invalid])).await;
    assert_eq!(bench.uid(&job("old")).await, uid);
    assert_eq!(bench.run(&apply, &set([&job("new")])).await, ["replace Job.batch job"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_goes_for_a_child_that_a_second_quota_refuses_or_for_room_that_two_children_need() {
    let bench = bench().await;
    let (apply, old) = (bench.apply(), exposed("old", 30041, json!({})));
    apply.apply(&set([&old])).await.unwrap();
    let uid = bench.uid(&old).await;
    let twins = ["a", "b"].map(|name| exposed(name, 30041, json!({})));
    assert!(bench.refused(&apply, &set(&twins)).await.to_string().contains("already allocated"));

    let second =
        object("v1", "ResourceQuota", "r", json!({"spec": {"hard": {"services.loadbalancers": "0"}}}));
    bench.create(&second).await;
    until("the second quota", async || bench.get(&second).await["status"]["used"].is_object()).await;
    // Admission learns of quotas in order, so this wait covers both.
    limit(&bench, "services", 1, 1).await;
    let balanced = exposed("new", 30042, json!({"type": "LoadBalancer"}));
    let too_many = [exposed("a", 30043, json!({})), exposed("b", 30044, json!({}))];
    for desired in [set([&balanced]), set(&too_many)] {
        assert!(bench.refused(&apply, &desired).await.to_string().contains("exceeded quota"));
    }
    assert_eq!(bench.uid(&old).await, uid);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_default_priority_class_can_be_renamed() {
    let bench = bench().await;
    let class = |name| {
        object("scheduling.k8s.io/v1", "PriorityClass", name, json!({"globalDefault": true, "value": 1}))
    };
    let apply = bench.apply();
    apply.apply(&set([&class("old")])).await.unwrap();
    until("admission to know the default", async || {
        bench.apply().with_set_id("x").dry_run(&set([&class("x")])).await.is_err()
    })
    .await;
    assert_eq!(apply.apply(&set([&class("new")])).await.unwrap().changes().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_a_finalizer_holds_counts_as_room_on_its_way() {
    let bench = bench().await;
    let (apply, [a, b, c]) = (bench.apply(), ["a", "b", "c"].map(config_map));
    apply.apply(&set([&a, &b])).await.unwrap();
    limit(&bench, "configmaps", 2, 2).await;
    bench.edit(&b, json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    bench.delete(&b).await;
    let error = apply.apply(&set([&c])).await.unwrap_err();
    assert!(error.is_pending() && error.changes().is_empty(), "{error}");

    bench.edit(&b, json!({"metadata": {"finalizers": null}})).await;
    limit(&bench, "configmaps", 2, 1).await;
    assert_eq!(bench.run(&apply, &set([&c])).await, ["create ConfigMap c", "delete ConfigMap a"]);
}
