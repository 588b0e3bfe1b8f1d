//! What is a member, and what may be deleted.

use http::Method;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use remuda_apply::{Adoption, Error, HASH_LABEL, ObjectSet, PRUNE_LABEL};
use remuda_rest::{Key, ResourceType};
use remuda_testenv::{Fault, Match};
use serde_json::{Value, json};

use super::{Bench, config_map, object, secret, set, with, within, wrangler::portable};

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_of_a_child_is_not_pruned() {
    let bench = Bench::new().await;
    let (apply, name) = (bench.apply().with_kind::<ConfigMap>().with_kind::<Secret>(), "c".repeat(70));
    let child = config_map(&name);
    apply.apply(&set([&child])).await.unwrap();
    let live = portable(bench.get(&child).await);
    let copies = [
        with(&live, json!({"metadata": {"name": format!("{name}-backup")}})),
        within(&bench.env.namespace().await.unwrap(), &live),
        with(&live, json!({"kind": "Secret", "data": null})),
        with(&live, json!({"metadata": {"name": "labels-only", "annotations": null}})),
    ];
    for copy in &copies {
        bench.create(copy).await;
    }
    assert_eq!(bench.run(&apply, &set([])).await, [format!("delete ConfigMap {name}")]);
    assert!(apply.clean_up().await.unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn sets_whose_hashes_collide_leave_each_other_alone() {
    let bench = Bench::new().await;
    let owned_by = |namespace, name| {
        let apply = bench.strict().with_kind::<ConfigMap>();
        apply.with_owner_key(Key::namespaced(namespace, name), ResourceType::of::<ConfigMap>())
    };
    let (one, other) = (owned_by("prod", "web1"), owned_by("1prod", "web"));
    let (a, b) = (config_map("a"), config_map("b"));
    one.apply(&set([&a])).await.unwrap();
    assert_eq!(bench.run(&other, &set([&b])).await, ["create ConfigMap b"]);
    assert_eq!(bench.get(&a).await["metadata"]["labels"], bench.get(&b).await["metadata"]["labels"]);
    let error = bench.refused(&other.with_adoption(Adoption::Unlabelled), &set([&a])).await;
    assert!(
        error.to_string().contains("prod/web1") && error.to_string().contains("Adoption::Any"),
        "{error}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_of_no_set_is_adopted_only_on_request() {
    let bench = Bench::new().await;
    let theirs = bench.create(&config_map("c")).await;
    let desired = set([&config_map("c")]);
    let error = bench.refused(&bench.apply(), &desired).await;
    assert!(matches!(error, Error::NotAdopted(_)) && error.to_string().contains("with_adoption"), "{error}");
    assert_eq!(bench.get(&theirs).await, theirs);
    assert_eq!(
        bench.run(&bench.apply().with_adoption(Adoption::Unlabelled), &desired).await,
        ["adopt ConfigMap c"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_that_lost_its_label_or_its_annotations_is_repaired() {
    let bench = Bench::new().await;
    let (apply, child) = (bench.apply(), config_map("c"));
    apply.apply(&set([&child])).await.unwrap();
    let whole = portable(bench.get(&child).await);
    for damage in
        [json!({"labels": null}), json!({"labels": {HASH_LABEL: "x"}}), json!({"annotations": null})]
    {
        bench.edit(&child, json!({"metadata": damage})).await;
        assert_eq!(bench.run(&apply, &set([&child])).await, ["update ConfigMap c"]);
        assert_eq!(portable(bench.get(&child).await), whole);
    }
}

/// Runs `meanwhile` while the delete of a child is held, and tells whether the child is there afterwards.
async fn survives_held_delete(meanwhile: impl AsyncFnOnce(&Bench, &Value)) -> bool {
    let bench = Bench::new().await;
    let (apply, child, nothing) = (bench.apply().with_kind::<ConfigMap>(), config_map("c"), ObjectSet::new());
    apply.apply(&set([&child])).await.unwrap();
    let hold = bench.proxy.hold(Match::method(Method::DELETE));
    let (result, ()) = tokio::join!(apply.apply(&nothing), async {
        hold.arrived().await.unwrap();
        meanwhile(&bench, &child).await;
        hold.release();
    });
    result.unwrap();
    bench.exists(&child).await
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_recreated_while_our_delete_is_under_way_survives() {
    assert!(
        survives_held_delete(async |bench, child| {
            let twin = portable(bench.get(child).await);
            bench.delete(child).await;
            bench.create(&twin).await;
        })
        .await
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delete_under_way_yields_to_a_protection_but_not_to_any_change() {
    let label = |key: &'static str| {
        async move |bench: &Bench, child: &Value| {
            bench.edit(child, json!({"metadata": {"labels": {key: "false"}}})).await
        }
    };
    assert!(survives_held_delete(label(PRUNE_LABEL)).await);
    assert!(!survives_held_delete(label("other")).await);
    assert!(!survives_held_delete(async |bench, child| bench.delete(child).await).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_pruned_after_a_failure_and_the_other_children_go_ahead() {
    let bench = Bench::new().await;
    let apply = bench.apply();
    apply.apply(&set([&config_map("old")])).await.unwrap();
    let error = bench.refused(&apply, &set([&config_map("Bad_Name"), &config_map("good")])).await;
    assert_eq!((error.failures().len(), error.changes().len()), (1, 1));
    assert!(!error.is_conflict() && error.retry_after().is_none());
    assert!(bench.exists(&config_map("old")).await && bench.exists(&config_map("good")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_kinds_in_two_namespaces_go_after_a_restart_and_a_denied_delete_is_retried() {
    let bench = Bench::new().await;
    let other = bench.env.namespace().await.unwrap();
    let children =
        [config_map("c"), secret("s"), within(&other, &config_map("c")), within(&other, &secret("s"))];
    bench.apply().with_owner(&bench.owner().await).apply(&set(&children)).await.unwrap();

    let restarted = bench.apply().with_owner(&bench.owner().await);
    let denial = Fault::Status { code: 403, retry_after: None };
    let rule = bench
        .proxy
        .inject(Match::method(Method::DELETE).path_contains(format!("{other}/configmaps")), denial);
    assert_eq!(restarted.apply(&set([])).await.unwrap_err().changes().len(), 3);
    assert!(restarted.apply(&set([])).await.is_err() && bench.exists(&children[2]).await);
    rule.remove();
    assert_eq!(bench.run(&restarted, &set([])).await, [format!("delete ConfigMap {other}/c")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namespace_is_created_first_and_not_pruned_while_a_child_is_in_it() {
    let bench = Bench::new().await;
    let name = format!("{}-inner", bench.namespace);
    let (namespace, child) = (object("v1", "Namespace", &name, json!({})), within(&name, &config_map("c")));
    let apply = bench.apply().with_owner(&bench.owner().await);
    let created = bench.run(&apply, &set([&child, &namespace])).await;
    assert_eq!(created, [format!("create Namespace {name}"), format!("create ConfigMap {name}/c")]);
    assert!(bench.run(&apply, &set([&child])).await.is_empty());
    let deleted = bench.run(&apply, &set([])).await;
    assert_eq!(deleted, [format!("delete ConfigMap {name}/c"), format!("delete Namespace {name}")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_in_default_is_not_moved() {
    let bench = Bench::new().await;
    let child = config_map(&bench.namespace);
    let apply = bench.apply().with_owner(&bench.owner().await);
    apply
        .with_default_namespace("")
        .apply(&set([&child, &within(&bench.namespace, &config_map("old"))]))
        .await
        .unwrap();

    let apply = apply.with_set_owner_reference(true, false).with_restrict_namespace(&bench.namespace);
    let (desired, writes) = (set([&config_map("new"), &child]), bench.writes());
    let error = bench.refused(&apply, &desired).await;
    assert!(
        matches!(error, Error::MemberInDefault(_)) && error.to_string().contains("default_namespace"),
        "{error}"
    );
    assert_eq!(bench.writes(), writes);
    let kept = apply.with_forced_default_namespace("default");
    assert_eq!(bench.run(&kept, &set([&child])).await, ["delete ConfigMap old"]);
}
