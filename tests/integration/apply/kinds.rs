//! Which kinds are accepted, and where their members are looked for.

use k8s_openapi::api::{
    core::v1::{ConfigMap, Secret},
    rbac::v1::PolicyRule,
};
use remuda_apply::{Apply, Error, ObjectSet};
use remuda_rest::{Key, ResourceType};
use remuda_testenv::Match;
use serde_json::json;

use super::{Bench, cluster_role, config_map, crd, gvk, object, rest, secret, set, with, within};

#[tokio::test(flavor = "multi_thread")]
async fn an_undeclared_kind_is_refused_with_the_fix() {
    let bench = Bench::new().await;
    let error = bench.refused(&bench.strict().with_kind::<ConfigMap>(), &set([&secret("s")])).await;
    assert!(
        matches!(error, Error::UndeclaredKind(_)) && error.to_string().contains("with_cache_types"),
        "{error}"
    );
    assert_eq!(bench.writes(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_set_fails_before_any_request() {
    let bench = Bench::new().await;
    let nameless = set([&config_map("c")]).with(&ConfigMap::default());
    let kindless = set([&with(&config_map("c"), json!({"kind": null}))]);
    for desired in [nameless, kindless] {
        assert!(matches!(bench.refused(&bench.apply(), &desired).await, Error::InvalidObject { .. }));
    }
    assert!(matches!(bench.refused(&bench.apply().with_set_id(""), &set([])).await, Error::Unnamed));
    assert_eq!(bench.proxy.count(Match::any()), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_never_becomes_part_of_another_path() {
    let bench = Bench::new().await;
    let theirs = bench.create(&secret("s")).await;
    // Outside the lister's namespace, a child is read by name first.
    let apply = bench.strict().with_kind::<ConfigMap>().with_lister_namespace("default");
    let apply = apply.with_adoption(remuda_apply::Adoption::Any);
    for name in ["../secrets/s", "a?b", "..", "a b"] {
        bench.refused(&apply, &set([&config_map(name)])).await;
    }
    assert_eq!(bench.proxy.count(Match::any().path_contains("/secrets")), 0);
    assert_eq!(bench.get(&theirs).await, theirs);
}

#[tokio::test(flavor = "multi_thread")]
async fn typed_and_dynamic_objects_mix_and_the_later_of_two_wins() {
    let bench = Bench::new().await;
    let later = within(&bench.namespace, &with(&config_map("c"), json!({"data": {"a": "2"}})));
    let typed: ConfigMap = serde_json::from_value(later).unwrap();
    let desired = set([&config_map("c"), &secret("s")]).with(&typed);
    assert_eq!(bench.run(&bench.apply(), &desired).await, ["create ConfigMap c", "create Secret s"]);
    assert_eq!(bench.get(&config_map("c")).await["data"]["a"], "2");
}

#[tokio::test(flavor = "multi_thread")]
async fn discovery_is_asked_once_about_the_kinds_in_use_and_notices_a_new_crd() {
    let bench = Bench::new().await;
    let (apply, group) =
        (bench.strict().with_kind::<ConfigMap>(), format!("{}.example.com", bench.namespace));
    for _ in 0..2 {
        apply.apply(&set([&config_map("c")])).await.unwrap();
    }
    let paths = bench.proxy.requests().into_iter().map(|request| request.path);
    assert_eq!(paths.filter(|path| !path.contains("configmaps")).collect::<Vec<_>>(), ["/api/v1"]);

    let apply = apply.with_dynamic_lookup();
    let desired = set([&object(&format!("{group}/v1"), "Gadget", "g", json!({}))]);
    assert!(bench.refused(&apply, &desired).await.to_string().contains("install its CRD"));
    let crd = crd(&group, json!({"type": "object"}));
    bench.env.install_crds([serde_json::from_value(crd.clone()).unwrap()]).await.unwrap();
    let apply = apply.with_owner(&bench.owner().await);
    assert_eq!(apply.apply(&desired).await.unwrap().changes().len(), 1);

    // The kind is still noted on the owner after its CRD has gone.
    bench.delete(&crd).await;
    bench.gone(&crd).await;
    assert!(apply.apply(&set([])).await.unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kind_is_the_same_in_every_version() {
    let bench = Bench::new().await;
    let spec = json!({"spec": {"maxReplicas": 3, "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}}});
    let [v1, v2] = ["autoscaling/v1", "autoscaling/v2"]
        .map(|api| object(api, "HorizontalPodAutoscaler", "h", spec.clone()));
    let apply = bench.strict().with_gvk(gvk(&v1));
    apply.apply(&set([&v1])).await.unwrap();
    assert_eq!(bench.run(&apply, &set([&v2])).await, ["update HorizontalPodAutoscaler.autoscaling h"]);
    bench.assert_settled(&apply, &set([&v2])).await;
    assert_eq!(bench.run(&apply, &set([])).await, ["delete HorizontalPodAutoscaler.autoscaling h"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn kinds_noted_on_the_owner_are_not_lost_to_an_old_copy_of_it() {
    let bench = Bench::new().await;
    let old = bench.owner().await;
    bench.apply().with_owner(&old).apply(&set([&secret("s")])).await.unwrap();
    let changes = bench.run(&bench.apply().with_owner(&old), &set([&config_map("c")])).await;
    assert_eq!(changes, ["create ConfigMap c", "delete Secret s"]);
    let by_key = bench.apply().with_owner_key(Key::of(&old), ResourceType::of::<ConfigMap>());
    assert_eq!(bench.run(&by_key, &set([])).await, ["delete ConfigMap c"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_set_with_nothing_to_look_for_makes_no_request() {
    let bench = Bench::new().await;
    let (apply, nothing) = (bench.apply().with_owner(&bench.owner().await), ObjectSet::new());
    assert!(apply.apply(&nothing).await.unwrap().is_empty() && apply.clean_up().await.unwrap().is_empty());
    assert!(!apply.was_orphaned().await.unwrap() && !apply.needs_finalizer(&nothing).await.unwrap());
    assert_eq!(bench.proxy.count(Match::any()), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn restrictions_refuse_a_child_and_name_the_option() {
    let bench = Bench::new().await;
    let apply = bench.apply().with_restrict_cluster_scoped().with_restrict_namespace(&bench.namespace);
    let desired =
        set([&cluster_role(&bench.namespace), &within("default", &config_map("c")), &config_map("c")]);
    let error = bench.refused(&apply, &desired).await;
    let text = error.to_string();
    assert!(text.contains("allow_cluster_scoped") && text.contains("allow_cross_namespace"), "{text}");
    assert_eq!(error.changes().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lister_namespace_limits_pruning_and_not_writing() {
    let bench = Bench::new().await;
    let outside = within(&bench.env.namespace().await.unwrap(), &config_map("c"));
    let apply = bench.apply().with_kind::<ConfigMap>().with_lister_namespace(&bench.namespace);
    let desired = set([&config_map("c"), &outside]);
    assert_eq!(bench.run(&apply, &desired).await.len(), 2);
    bench.assert_settled(&apply, &desired).await;
    assert_eq!(bench.run(&apply, &set([])).await, ["delete ConfigMap c"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_documented_verbs_in_one_namespace_are_enough() {
    let bench = Bench::new().await;
    let rule = PolicyRule {
        api_groups: Some(vec![String::new()]),
        resources: Some(vec!["secrets".into()]),
        verbs: ["get", "list", "create", "patch", "delete"].map(Into::into).into(),
        ..Default::default()
    };
    let user = bench.env.user("tenant", Some(&bench.namespace), vec![rule]).await.unwrap();
    let apply = Apply::new(rest(user.config())).with_set_id("s").with_kind::<Secret>();
    let error = apply.apply(&set([])).await.unwrap_err();
    assert!(error.to_string().contains("grant \"list\""), "{error}");
    let apply = apply.with_default_namespace(&bench.namespace);
    let retyped = with(&secret("s"), json!({"type": "example.com/x"}));
    for desired in [set([&secret("s")]), set([&retyped]), set([])] {
        assert_eq!(bench.run(&apply, &desired).await.len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_set_with_no_owner_loses_the_last_object_of_a_kind_after_a_restart() {
    let bench = Bench::new().await;
    let elsewhere = within(&bench.env.namespace().await.unwrap(), &secret("s"));
    let role = cluster_role(&bench.namespace);
    bench.apply().apply(&set([&config_map("c"), &elsewhere, &role])).await.unwrap();
    assert_eq!(bench.run(&bench.apply(), &set([&config_map("c"), &role])).await.len(), 1);
    assert!(!bench.exists(&elsewhere).await);
    assert_eq!(bench.run(&bench.apply(), &set([])).await.len(), 2);

    let rule = json!([{"apiGroups": [""], "resources": ["secrets", "configmaps"], "verbs": ["*"]}]);
    let user = bench
        .env
        .user("tenant", Some(&bench.namespace), serde_json::from_value(rule).unwrap())
        .await
        .unwrap();
    for desired in [set([&secret("s")]), set([])] {
        let apply = Apply::new(rest(user.config())).with_dynamic_lookup().with_set_id("tenant");
        let report = apply.with_default_namespace(&bench.namespace).apply(&desired).await.unwrap();
        assert_eq!(report.changes().len(), 1);
    }
}
