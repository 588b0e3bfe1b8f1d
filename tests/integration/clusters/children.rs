//! Parents in the operator's cluster, with children in others.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{ConfigMap, Event};
use kube::Api;
use remuda_generic::{prelude::*, register_children_handler};
use remuda_operator::{Cluster, ClusterFault, Clusters, Operator};
use remuda_testenv::{Fault, Match};
use serde_json::json;

use super::{Place, fault_of, is_ready, proxy, read, selector};
use crate::{
    controllers::{Journal, builder, config_map, factory, until, value_of},
    operator::Operating,
    support::env,
    toys::{self, Widget, widget},
};

const FOR_EVER: Duration = Duration::from_secs(3600);

/// A parent has the child `<parent>-<cluster>` in `far`, through each cluster that it has as a label.
fn set(name: &str, home: &Place, far: &Place, grace: Duration) -> Clusters {
    let namespace = far.namespace.clone();
    let setup = async move |cluster: Cluster| {
        let apply = cluster.factory().apply().with_cache_types(&cluster.factory().controller::<ConfigMap>());
        let parents = cluster.parents::<ConfigMap>()?;
        let children = async move |parent: Arc<ConfigMap>| {
            let name = format!("{}-{}", parent.name_any(), cluster.name());
            Ok(match parent.labels().contains_key(cluster.name()) {
                true => ObjectSet::new().with(&config_map(&namespace, &name, &value_of(&parent))),
                false => ObjectSet::new(),
            })
        };
        let options = GeneratingHandlerOptions { allow_cross_namespace: true, ..Default::default() };
        register_children_handler(&parents, apply, "child", children, options);
        Ok(())
    };
    let namespace = far.namespace.clone();
    Clusters::new(name, setup)
        .secrets(&home.namespace, selector())
        .factories(move || builder(&namespace))
        .parents::<ConfigMap>()
        .removal_grace(grace)
}

async fn operate(home: &Place, clusters: &Clusters) -> Operating {
    Operating::spawn(Operator::new(&factory(&home.namespace).await).clusters(clusters.clone()))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_that_hangs_takes_no_worker_from_the_others() {
    let [home, far] = [Place::new().await, Place::new().await];
    let slow = proxy().await;
    let stall = slow.inject(Match::writes(), Fault::Stall);
    home.describe("slow", read(slow.kubeconfig())).await;
    home.describe("live", read(env().await.kubeconfig())).await;
    let names: Vec<_> = (0..8).map(|number| format!("p{number}")).collect();
    for name in &names {
        home.create(name, json!({"slow": "", "live": ""})).await;
    }
    let operator = operate(&home, &set("set", &home, &far, FOR_EVER)).await;
    until("all its workers to hang", async || stall.hits() >= 5).await;
    for name in &names {
        home.edit(name, json!({"data": {"value": "2"}})).await;
        far.shows(&format!("{name}-live"), "2").await;
    }
    stall.remove();
    for name in &names {
        far.shows(&format!("{name}-slow"), "2").await;
    }

    home.edit("p0", json!({"metadata": {"labels": {"slow": null}}})).await;
    far.loses("p0-slow").await;
    until("its finalizer to go", async || home.finalizers("p0").await.len() == 1).await;
    assert!(home.finalizers("p0").await[0].contains("child-live"));
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_parent_waits_for_a_cluster_that_is_dead_invalid_or_briefly_gone() {
    let [home, far] = [Place::new().await, Place::new().await];
    let target = proxy().await;
    home.describe("a", read(target.kubeconfig())).await;
    home.describe("b", read(env().await.kubeconfig())).await;
    home.create("p", json!({"a": "", "b": ""})).await;
    let clusters = set("set", &home, &far, FOR_EVER);
    let operator = operate(&home, &clusters).await;
    far.shows("p-a", "1").await;
    far.shows("p-b", "1").await;

    target.inject(Match::any(), Fault::Cut);
    home.delete("p").await;
    far.loses("p-b").await;
    let events = Api::<Event>::namespaced(env().await.client().unwrap(), &home.namespace);
    let says_so = |event: &Event| event.message.as_ref().is_some_and(|note| note.contains("the cluster a,"));
    until("the event", async || events.list(&Default::default()).await.unwrap().iter().any(says_so)).await;

    home.describe("a", "{").await;
    let is_invalid =
        async || matches!(fault_of(&clusters, "a").await, ClusterFault::InvalidKubeconfig { .. });
    until("the Secret to be refused", is_invalid).await;
    home.forget("a").await;
    until("the cluster to go", async || !clusters.statuses().contains_key("a")).await;
    assert!(home.finalizers("p").await.iter().any(|name| name.contains("child-a")));
    assert!(far.get("p-a").await.is_some());

    target.clear();
    home.describe("a", read(target.kubeconfig())).await;
    home.loses("p").await;
    assert!(far.get("p-a").await.is_none());
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removed_cluster_keeps_its_children_and_frees_the_parents_even_if_it_went_during_downtime() {
    let [home, far] = [Place::new().await, Place::new().await];
    let kubeconfig = read(env().await.kubeconfig());
    for name in ["early", "late", "invalid"] {
        home.describe(name, kubeconfig.clone()).await;
    }
    home.create("deleted", json!({"early": ""})).await;
    home.create("kept", json!({"early": "", "late": "", "invalid": "", "foreign": ""})).await;
    let rivals = Place { namespace: crate::controllers::namespace().await, ..home.clone() };
    let foreign = set("another set", &rivals, &far, Duration::ZERO);
    foreign.insert("foreign", env().await.config()).unwrap();
    let operators =
        [operate(&home, &set("set", &home, &far, FOR_EVER)).await, operate(&home, &foreign).await];
    for child in ["deleted-early", "kept-early", "kept-late", "kept-invalid", "kept-foreign"] {
        far.shows(child, "1").await;
    }
    for operator in operators {
        operator.stop().await.unwrap();
    }

    home.forget("early").await;
    home.describe("invalid", "{").await;
    home.delete("deleted").await;
    let clusters = set("set", &home, &far, Duration::from_millis(500));
    let operator = operate(&home, &clusters).await;
    home.loses("deleted").await;
    is_ready(&clusters, "late").await;
    home.forget("late").await;
    until("the finalizers to go", async || home.finalizers("kept").await.len() <= 2).await;
    let left = home.finalizers("kept").await.join(" ");
    assert!(left.contains("child-invalid") && left.contains("child-foreign"), "{left}");
    for child in ["deleted-early", "kept-early", "kept-late"] {
        assert!(far.get(child).await.is_some());
    }

    home.edit("kept", json!({"data": {"value": "2"}})).await;
    home.describe("late", kubeconfig).await;
    far.shows("kept-late", "2").await;
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn no_finalizer_comes_off_while_the_secrets_cannot_be_read() {
    let [home, far] = [Place::new().await, Place::new().await];
    home.describe("a", read(env().await.kubeconfig())).await;
    home.create("p", json!({"a": ""})).await;
    let operator = operate(&home, &set("set", &home, &far, FOR_EVER)).await;
    far.shows("p-a", "1").await;
    operator.stop().await.unwrap();
    home.delete("p").await;

    let way_home = proxy().await;
    let secrets = Match::any().path_contains("/secrets");
    let denial = way_home.inject(secrets, Fault::Status { code: 403, retry_after: None });
    let factory = builder(&home.namespace).connect(way_home.config()).await.unwrap();
    let operator = Operator::new(&factory).listen("127.0.0.1:0").unwrap();
    let address = operator.local_addr().unwrap();
    let operator = Operating::spawn(operator.clusters(set("set", &home, &far, Duration::ZERO)));
    crate::operator::answers(address, "/readyz", 503, "clusters:").await;
    until("several attempts", async || denial.hits() >= 5).await;
    assert_eq!(home.finalizers("p").await.len(), 1);
    denial.remove();
    home.loses("p").await;
    assert!(far.get("p-a").await.is_none());
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_cluster_has_a_remove_handlers_finalizer_of_its_own() {
    let home = Place::new().await;
    home.create("p", json!({})).await;
    let cleaned = Journal::new();
    let journal = cleaned.clone();
    let setup = async move |cluster: Cluster| {
        assert!(cluster.parents::<Event>().is_err());
        cluster.parents::<ConfigMap>()?.on_remove("clean", async move |_, _| {
            journal.push(cluster.name().to_owned());
            Ok(None)
        })?;
        Ok(())
    };
    let clusters = Clusters::new("set", setup).parents::<ConfigMap>().removal_grace(Duration::ZERO);
    for name in ["a", "b", "c"] {
        clusters.insert(name, env().await.config()).unwrap();
    }
    let operator = operate(&home, &clusters).await;
    until("the finalizers", async || home.finalizers("p").await.len() == 3).await;
    clusters.remove("c");
    until("one to go", async || home.finalizers("p").await.len() == 2).await;
    home.delete("p").await;
    home.loses("p").await;
    let cleaned: std::collections::BTreeSet<_> = cleaned.all().into_iter().collect();
    assert_eq!(Vec::from_iter(cleaned), ["a", "b"]);
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_cluster_has_its_stages_teardown_and_condition_for_parents_whose_namespace_comes_and_goes() {
    let home = toys::namespace().await;
    let far = Place::new().await;
    let target = proxy().await;
    let namespace = far.namespace.clone();
    let setup = async move |cluster: Cluster| {
        let name = if cluster.name() == "a" { "a" } else { "b" };
        let apply = cluster.factory().apply().with_cache_types(&cluster.factory().controller::<ConfigMap>());
        let generate = async move |parent: Arc<Widget>, status| {
            let map =
                |part: &str| config_map(&namespace, &format!("{name}-{part}"), &parent.spec.size.to_string());
            let stages = ObjectSet::new().with(&map("first")).then().with(&map("second"));
            Ok((
                Generated::<toys::ToyStatus>::new(stages)
                    .with_teardown(ObjectSet::new().with(&map("farewell"))),
                status,
            ))
        };
        let options = GeneratingHandlerOptions { allow_cross_namespace: true, ..Default::default() };
        let parents = cluster.parents::<Widget>()?;
        toys::register_widget_generating_handler(&parents, apply, Cond::new(name), "app", generate, options);
        Ok(())
    };
    let namespace = far.namespace.clone();
    let clusters = Clusters::new("set", setup).factories(move || builder(&namespace));
    let clusters = clusters.parents::<Widget>().removal_grace(Duration::ZERO);
    for name in ["a", "b"] {
        clusters.insert(name, target.config()).unwrap();
    }
    let list = Namespaces::new();
    let factory = SharedControllerFactory::builder().defaults(KindOptions::new().namespace_list(&list));
    let factory = factory.connect(env().await.config()).await.unwrap();
    let operator = Operating::spawn(Operator::new(&factory).clusters(clusters.clone()));
    let admin = crate::controllers::outsider().await;
    let widgets = admin.controller::<Widget>();
    widgets.create(&widget(&home, "p", 1)).await.unwrap();
    is_ready(&clusters, "a").await;
    is_ready(&clusters, "b").await;
    list.insert(&home).unwrap();
    let both_hold =
        |status: &toys::ToyStatus| status.conditions.iter().filter(|one| one.status == "True").count() == 2;
    toys::status_where(&admin, &home, "p", both_hold).await;
    assert_eq!(widgets.get(&home, "p").await.unwrap().finalizers().len(), 6);

    list.remove(&home);
    toys::resize(&admin, &home, "p", 2).await;
    list.insert(&home).unwrap();
    for child in ["a-second", "b-second"] {
        assert!(far.shows(child, "2").await.owner_references().is_empty());
    }

    clusters.remove("b");
    until("its finalizers to go", async || widgets.get(&home, "p").await.unwrap().finalizers().len() == 3)
        .await;
    widgets.delete(&home, "p", &DeleteParams::default()).await.unwrap();
    until("the parent to go", async || widgets.get(&home, "p").await.is_err()).await;
    let deletion = |child: &str| {
        let wanted = Match::writes().path_contains(child);
        target.requests().iter().rposition(|request| request.matches(&wanted)).unwrap()
    };
    assert!(deletion("a-farewell") < deletion("a-first") && deletion("a-second") < deletion("a-first"));
    assert!(far.get("a-first").await.is_none() && far.get("b-first").await.is_some());
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn under_sharding_the_leader_runs_every_parent_for_each_cluster() {
    let [home, far] = [Place::new().await, Place::new().await];
    home.describe("a", read(env().await.kubeconfig())).await;
    let start = async || {
        let factory = factory(&home.namespace).await;
        let runs = Journal::<String>::new();
        let journal = runs.clone();
        factory.controller::<ConfigMap>().on_change("note", async move |key, _| {
            journal.push(key.name().to_owned());
            Ok(None)
        });
        let clusters = set("set", &home, &far, FOR_EVER);
        let sharding = remuda_operator::Sharding::new(&home.namespace, "lock").unwrap();
        let operator = Operator::new(&factory).sharding(sharding).clusters(clusters.clone());
        (Operating::spawn(operator), clusters, runs)
    };
    let names: Vec<_> = (0..24).map(|number| format!("p{number}")).collect();
    for name in &names {
        home.create(name, json!({"a": ""})).await;
    }
    let all_show = async |value| {
        for name in &names {
            home.edit(name, json!({"data": {"value": value}})).await;
        }
        for name in &names {
            far.shows(&format!("{name}-a"), value).await;
        }
    };
    let (leader, its_clusters, _) = start().await;
    is_ready(&its_clusters, "a").await;
    let (other, others_clusters, others_runs) = start().await;
    let moved = others_runs.until(|runs| !runs.is_empty()).await.remove(0);
    all_show("2").await;
    far.delete(&format!("{moved}-a")).await;
    far.shows(&format!("{moved}-a"), "2").await;
    assert!(!matches!(others_clusters.statuses().get("a"), Some(remuda_operator::ClusterStatus::Ready)));

    leader.stop().await.unwrap();
    all_show("3").await;
    home.delete(&moved).await;
    home.loses(&moved).await;
    assert!(far.get(&format!("{moved}-a")).await.is_none());
    other.stop().await.unwrap();
}
