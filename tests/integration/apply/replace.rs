//! Replacing a child whose change the server refuses.

use remuda_apply::{Adoption, Error, PRUNE_LABEL};
use serde_json::json;

use super::{Bench, config_map, deployment, gvk, job, object, secret, set, with};

#[tokio::test(flavor = "multi_thread")]
async fn spelling_out_a_default_type_replaces_nothing() {
    let bench = Bench::new().await;
    let service = object("v1", "Service", "s", json!({"spec": {"ports": [{"port": 80}]}}));
    let apply = bench.apply();
    apply.apply(&set([&secret("s"), &service])).await.unwrap();
    let spelt = [
        with(&secret("s"), json!({"type": "Opaque"})),
        with(&service, json!({"spec": {"type": "ClusterIP"}})),
    ];
    assert_eq!(bench.run(&apply, &set(&spelt)).await, ["update Secret s", "update Service s"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_immutable_change_replaces_within_the_pass() {
    let bench = Bench::new().await;
    let long = "a".repeat(70);
    let daemons = with(&deployment(json!({})), json!({"kind": "DaemonSet"}));
    let service = object("v1", "Service", "s", json!({"spec": {"ports": [{"port": 80}]}}));
    let frozen = with(&secret("s"), json!({"immutable": true}));
    let apply = bench.apply();
    apply.apply(&set([&job(&format!("{long}:1")), &daemons, &service, &frozen])).await.unwrap();
    let labels = json!({"app": "other"});
    let next = set(&[
        job(&format!("{long}:2")),
        with(
            &daemons,
            json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}}),
        ),
        with(&service, json!({"spec": {"clusterIP": "None"}})),
        with(&frozen, json!({"stringData": {"a": "2"}})),
    ]);
    let changes = bench.run(&apply, &next).await;
    assert_eq!(
        changes,
        ["replace Job.batch job", "replace DaemonSet.apps web", "replace Service s", "replace Secret s"]
    );
    bench.assert_settled(&apply, &next).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_that_stops_naming_its_one_completion_is_kept() {
    let bench = Bench::new().await;
    let (apply, plain) = (bench.apply(), job("app"));
    apply.apply(&set([&with(&plain, json!({"spec": {"completions": 1}}))])).await.unwrap();
    let before = bench.get(&plain).await;
    apply.apply(&set([&plain])).await.unwrap();
    let after = bench.get(&plain).await;
    assert_eq!((&after["metadata"]["uid"], &after["spec"]), (&before["metadata"]["uid"], &before["spec"]));
    assert_eq!(bench.run(&apply, &set([&plain])).await, [""; 0]);

    let queue = with(&plain, json!({"spec": {"parallelism": 2}}));
    assert_eq!(bench.run(&apply, &set([&queue])).await, ["replace Job.batch job"]);
    assert!(bench.get(&queue).await["spec"]["completions"].is_null());
}

#[tokio::test(flavor = "multi_thread")]
async fn adopting_an_identical_job_keeps_it() {
    let bench = Bench::new().await;
    bench.create(&job("app")).await;
    let apply = bench.apply().with_adoption(Adoption::Unlabelled);
    assert_eq!(bench.run(&apply, &set([&job("app")])).await, ["adopt Job.batch job"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_deleted_for_an_invalid_replacement_or_against_a_protection() {
    let bench = Bench::new().await;
    let (apply, old) = (bench.apply(), job("old"));
    apply.apply(&set([&old])).await.unwrap();
    let uid = bench.uid(&old).await;
    let invalid = with(&job("new"), json!({"spec": {"template": {"spec": {"restartPolicy": "Always"}}}}));
    assert!(bench.refused(&apply, &set([&invalid])).await.to_string().contains("restartPolicy"));
    for apply in [apply.with_no_delete(), apply.with_no_delete_gvk(gvk(&old))] {
        assert!(matches!(bench.refused(&apply, &set([&job("new")])).await, Error::Protected { .. }));
    }
    bench.edit(&old, json!({"metadata": {"labels": {PRUNE_LABEL: "false"}}})).await;
    assert!(matches!(bench.refused(&apply, &set([&job("new")])).await, Error::Protected { .. }));
    assert_eq!(bench.uid(&old).await, uid);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_kind_is_replaced_only_on_request() {
    let bench = Bench::new().await;
    let frozen = with(&config_map("c"), json!({"immutable": true}));
    let (apply, next) = (bench.apply(), set([&with(&frozen, json!({"data": {"a": "2"}}))]));
    apply.apply(&set([&frozen])).await.unwrap();
    let error = bench.refused(&apply, &next).await.to_string();
    assert!(error.contains("field is immutable") && error.contains("with_replace_gvk"), "{error}");
    let invalid = set([&with(&frozen, json!({"data": {"not a key": ""}}))]);
    assert!(!bench.refused(&apply, &invalid).await.to_string().contains("with_replace_gvk"));
    assert_eq!(bench.run(&apply.with_replace_gvk(gvk(&frozen)), &next).await, ["replace ConfigMap c"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_finalizer_on_the_old_object_makes_the_replacement_pending() {
    let bench = Bench::new().await;
    let (apply, next) = (bench.apply(), set([&job("new")]));
    apply.apply(&set([&job("old")])).await.unwrap();
    bench.edit(&job("old"), json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    for _ in 0..2 {
        let error = apply.apply(&next).await.unwrap_err();
        assert!(error.is_pending() && error.retry_after().is_some(), "{error}");
    }
    bench.edit(&job("old"), json!({"metadata": {"finalizers": null}})).await;
    assert_eq!(bench.run(&apply, &next).await, ["create Job.batch job"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_binding_is_replaced_unless_the_callers_own_rights_come_from_it() {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let bench = Bench::new().await;
    let user = bench.env.user("operator", Some(&bench.namespace), Vec::new()).await.unwrap();
    let role = |name: &str, group: &str| {
        let rule = json!({"apiGroups": [group], "resources": ["*"], "verbs": ["*"]});
        object(&format!("{RBAC}/v1"), "Role", name, json!({"rules": [rule]}))
    };
    let binding = |name: &str, role: &str, subject: &str| {
        let fields = json!({"roleRef": {"kind": "Role", "name": role}, "subjects": [{"kind": "User", "name": subject}]});
        object(&format!("{RBAC}/v1"), "RoleBinding", name, fields)
    };
    for role in [role("grants", RBAC), role("old", "apps"), role("new", "batch")] {
        bench.create(&role).await;
    }
    let bindings = |own: &str, others: &str| {
        set(&[
            binding("own", own, user.name()),
            binding("side", others, user.name()),
            binding("theirs", others, "x"),
        ])
    };
    bench.apply().apply(&bindings("grants", "old")).await.unwrap();
    let apply = remuda_apply::Apply::new(super::rest(user.config())).with_gvk(gvk(&binding("", "", "")));
    let apply = apply.with_set_id(&bench.namespace).with_default_namespace(&bench.namespace);
    crate::support::eventually("the rights", async || apply.apply(&bindings("grants", "old")).await.ok())
        .await;

    let error = bench.refused(&apply, &bindings("new", "new")).await;
    assert!(
        matches!(error.failures(), [Error::OwnRights(_), Error::OwnRights(_)])
            && error.to_string().contains("own rights"),
        "{error}"
    );
    for (name, role) in [("own", "grants"), ("side", "old"), ("theirs", "new")] {
        assert_eq!(bench.get(&binding(name, "", "")).await["roleRef"]["name"], role);
    }

    // One who may do everything anyway loses nothing with a binding that only also names them.
    let everything = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    user.grant(serde_json::from_value(everything).unwrap()).await.unwrap();
    assert_eq!(
        bench.run(&apply, &bindings("grants", "new")).await,
        [format!("replace RoleBinding.{RBAC} side")]
    );
}
