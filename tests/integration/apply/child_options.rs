//! Children that are created once, wanted only while their kind is served, or rolled by others, and claims that grow.

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{ConfigMap, Secret},
};
use kube::{api::Patch, core::PartialObjectMeta};
use remuda_apply::{APPLIED_ANNOTATION, INPUTS_ANNOTATION, ObjectSet, gvk_of};
use remuda_generic::{ResourceType, prelude::*, register_children_handler};
use remuda_testenv::Match;
use serde_json::{Value, json};

use super::{Bench, claim, config_map, crd, deployment, dynamic, gvk, object, secret, set, with};
use crate::{
    controllers::{from_json, start, until},
    support::workloads_env,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_child_that_is_created_once_keeps_its_first_content() {
    let bench = Bench::new().await;
    let generated = |value: &str| {
        let password = with(&secret("password"), json!({"stringData": {"a": value}}));
        let seed =
            with(&config_map("seed"), json!({"data": {"a": value}, "metadata": {"labels": {"run": value}}}));
        ObjectSet::new().with_created_once(&dynamic(&password)).with_created_once(&dynamic(&seed))
    };
    let apply = bench.apply();
    assert_eq!(
        bench.run(&apply, &generated("first")).await,
        ["create Secret password", "create ConfigMap seed"]
    );
    assert_eq!(bench.writes(), 2);
    bench.edit(&secret("password"), json!({"stringData": {"b": "theirs"}})).await;
    bench.assert_settled(&apply, &generated("second")).await;
    bench.assert_settled(&apply.with_injector(|_| Ok(())), &generated("third")).await;

    // Its membership is still maintained.
    let renamed = apply.with_set_id("renamed").with_former_set_ids([&bench.namespace]);
    assert_eq!(
        bench.run(&renamed, &generated("fourth")).await,
        ["update Secret password", "update ConfigMap seed"]
    );
    assert_eq!(bench.get(&secret("password")).await["data"], json!({"a": "Zmlyc3Q=", "b": "dGhlaXJz"}));
    let seed = bench.get(&config_map("seed")).await;
    assert_eq!((&seed["data"]["a"], &seed["metadata"]["labels"]["run"]), (&json!("first"), &json!("first")));
    assert_eq!(bench.run(&renamed, &ObjectSet::new()).await.len(), 2);

    // A child that was applied as usual loses nothing when it becomes one that is created once.
    bench.run(&apply, &set([&config_map("seed")])).await;
    bench.run(&apply, &generated("fifth")).await;
    assert_eq!(bench.get(&config_map("seed")).await["data"], json!({"a": "1"}));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_optional_child_comes_and_goes_with_its_crd() {
    let bench = Bench::new().await;
    let group = format!("{}.remuda.test", bench.namespace);
    let (definition, gadget) =
        (crd(&group, json!({"type": "object"})), object(&format!("{group}/v1"), "Gadget", "g", json!({})));
    let desired = set([&config_map("plain")]).with_if_served(&dynamic(&gadget));
    let apply = bench.strict().with_kind::<ConfigMap>().with_gvk(gvk(&gadget));
    let report = apply.apply(&desired).await.unwrap();
    assert!(report.is_ready() && report.changes().len() == 1 && report.recheck_after().is_some());
    assert!(apply.apply(&set([&gadget])).await.is_err());

    // With a cache of the kind, a handler hears of the CRD at once.
    let factory = bench.factory(KindOptions::new().namespace(&bench.namespace)).await;
    let gadgets = factory
        .dynamic_controller(&ResourceType::new(kube::core::ApiResource::from_gvk(&gvk(&gadget)), true));
    let cached = factory.apply().with_cache_types(&gadgets).with_kind::<ConfigMap>();
    let other = with(&gadget, json!({"metadata": {"name": "cached"}}));
    let children = set([&config_map("child")]).with_if_served(&dynamic(&other));
    let generate = async move |_| Ok::<_, HandlerError>(children);
    register_children_handler(
        &factory.controller::<Secret>(),
        cached,
        "optional",
        generate,
        Default::default(),
    );
    let running = start(&factory).await;
    bench.create(&secret("parent")).await;
    until("the other child", async || bench.exists(&config_map("child")).await).await;

    bench.env.install_crds([from_json(definition.clone())]).await.unwrap();
    until("the optional child", async || bench.exists(&other).await).await;
    // The handler writes through the same proxy, whose writes the next line counts.
    running.stop().await.unwrap();
    assert_eq!(bench.run(&apply, &desired).await, [format!("create Gadget.{group} g")]);

    bench.delete(&definition).await;
    until("a pass without the kind", async || match apply.apply(&desired).await {
        Ok(report) => report.recheck_after().is_some(),
        Err(error) if error.is_pending() => false,
        Err(error) => panic!("{error}"),
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_workload_rolls_once_for_each_change_of_its_inputs() {
    let bench = Bench::new().await;
    let web = deployment(json!({}));
    bench.create(&secret("theirs")).await;
    let desired = async |setting: &str, password: &str| {
        let settings = dynamic(&with(&config_map("settings"), json!({"data": {"a": setting}})));
        let ours = dynamic(&with(&secret("ours"), json!({"stringData": {"a": password}})));
        let theirs: PartialObjectMeta<Secret> =
            from_json(json!({"metadata": bench.get(&secret("theirs")).await["metadata"]}));
        set([&web]).rolled_by(&settings).rolled_by(&ours).rolled_by(&theirs).with(&settings).with(&ours)
    };
    let apply = bench.apply();
    assert_eq!(
        bench.run(&apply, &desired("1", "1").await).await.last().unwrap(),
        "create Deployment.apps web"
    );
    bench.assert_settled(&apply, &desired("1", "1").await).await;
    let rolls = async |desired: ObjectSet, others: &[&str]| {
        let report =
            apply.apply(&desired).await.unwrap().to_string().replace(&format!("{}/", bench.namespace), "");
        assert_eq!(Vec::from_iter(report.lines()), [others, &["update Deployment.apps web"]].concat());
        bench.assert_settled(&apply, &desired).await;
    };
    assert_eq!(apply.dry_run(&desired("1", "2").await).await.unwrap().changes().len(), 2);
    rolls(desired("2", "1").await, &["update ConfigMap settings"]).await;
    let inputs = async || {
        bench.get(&web).await["spec"]["template"]["metadata"]["annotations"][INPUTS_ANNOTATION].take()
    };
    let before = inputs().await;
    rolls(desired("2", "2").await, &["update Secret ours"]).await;
    // The same values give another annotation, so it is no digest of them.
    rolls(desired("2", "1").await, &["update Secret ours"]).await;
    assert!(before.is_string() && inputs().await != before);
    bench.edit(&secret("theirs"), json!({"stringData": {"a": "2"}})).await;
    rolls(desired("2", "1").await, &[]).await;
    bench.edit(&config_map("settings"), json!({"metadata": {"labels": {"team": "a"}}})).await;
    bench.assert_settled(&apply, &desired("2", "1").await).await;
    assert!(bench.get(&web).await["metadata"]["annotations"][APPLIED_ANNOTATION].is_string());

    let unread = dynamic(&secret("unread"));
    for (wrong, cause) in [
        (set([&web]).rolled_by(&unread), "neither in the set nor read from the cluster"),
        (set([&web]).rolled_by(&unread).then().with(&unread), "is in a later stage"),
        (set([&web]).rolled_by(&dynamic(&web)), "only a ConfigMap or a Secret"),
        (set([&config_map("a")]).rolled_by(&unread), "it has no pod template"),
        (ObjectSet::new().rolled_by(&unread), "rolled_by must follow"),
    ] {
        let error = apply.apply(&wrong).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_claims_of_a_stateful_set_grow_with_its_template() {
    // Replacing a StatefulSet takes the garbage collector. On the first shared server, each new CRD restarts the collector,
    // which then does nothing for 30 s if another test has just deleted a CRD or stopped a conversion webhook.
    let bench = Bench::on(workloads_env().await).await;
    let class = json!({"provisioner": "example.com/disk", "allowVolumeExpansion": true});
    bench.create(&object("storage.k8s.io/v1", "StorageClass", &bench.namespace, class)).await;
    let sized = |name: &str, size: &str| {
        with(
            &claim(name, Some(&bench.namespace)),
            json!({"spec": {"resources": {"requests": {"storage": size}}}}),
        )
    };
    let database = |size| {
        let spec =
            json!({"serviceName": "web", "replicas": 2, "volumeClaimTemplates": [sized("data", size)]});
        set([&with(&deployment(json!({})), json!({"kind": "StatefulSet", "spec": spec}))])
    };
    let claims =
        [("data-web-0", "1Gi"), ("data-web-1", "1Gi"), ("data-web-2", "5Gi"), ("data-web-1-0", "1Gi")];
    let claims = claims.map(|(name, size)| sized(name, size));
    let binding = bench.env.bind_claims(&bench.namespace).await.unwrap();
    for claim in &claims {
        bench.create(claim).await;
        until("the binding", async || bench.get(claim).await["status"]["phase"] == "Bound").await;
    }
    drop(binding);
    let sizes = async || {
        let all = futures::future::join_all(claims.iter().map(|claim| bench.get(claim))).await;
        Value::from_iter(all.iter().map(|claim| claim["spec"]["resources"]["requests"]["storage"].clone()))
    };
    let expanding = || bench.strict().with_kind::<StatefulSet>().with_claim_expansion();
    let (plain, apply) = (bench.strict().with_kind::<StatefulSet>(), expanding());
    apply.apply(&database("1Gi")).await.unwrap();
    let settle = async |apply: &Apply, size| {
        let mut last_error = None;
        let pass = async || apply.apply(&database(size)).await.map_err(|error| last_error = Some(error)).ok();
        let report = remuda_testenv::eventually("a pass", pass).await;
        report.unwrap_or_else(|timeout| panic!("{timeout}; the last error was {last_error:?}"))
    };

    // Without the option nothing grows. That is also what a crash after the replacement leaves.
    settle(&plain, "2Gi").await;
    assert_eq!(sizes().await, json!(["1Gi", "1Gi", "5Gi", "1Gi"]));
    let grown = ["update PersistentVolumeClaim data-web-0", "update PersistentVolumeClaim data-web-1"];
    assert_eq!(bench.run(&expanding(), &database("2Gi")).await, grown);
    settle(&apply, "3Gi").await;
    assert_eq!(sizes().await, json!(["3Gi", "3Gi", "5Gi", "1Gi"]));
    let lists = || bench.proxy.count(Match::any().path_contains("persistentvolumeclaims"));
    let before = lists();
    assert!(settle(&apply, "3Gi").await.is_empty() && lists() == before);
    settle(&apply, "1Gi").await;
    assert_eq!(sizes().await, json!(["3Gi", "3Gi", "5Gi", "1Gi"]));

    let fixed = object("storage.k8s.io/v1", "StorageClass", &bench.namespace, json!({}));
    bench.patch(&fixed, Patch::Merge(json!({"allowVolumeExpansion": false}))).await;
    until("the refusal", async || {
        let error = expanding().dry_run(&database("4Gi")).await.err();
        error.is_some_and(|error| error.to_string().contains("data-web-0"))
    })
    .await;
    let protected = apply.with_no_delete_gvk(gvk_of::<StatefulSet>()).apply(&database("6Gi")).await;
    assert!(protected.unwrap_err().to_string().contains("forbids deleting it"));
}
