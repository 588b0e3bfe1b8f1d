//! Eviction, scale, resize, approval, and the general calls.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::autoscaling::v1::Scale;
use kube::core::Status;
use remuda_core_v1::{self as core, MockPodController, Pod, PodController, prelude::*};
use remuda_generic::{Amount, RateLimit, WriteOptions};
use remuda_testenv::{FaultProxy, Match, PodState};
use serde_json::{Value, json};

use crate::{
    controllers::{builder, deployment, factory, from_json, merge, namespace, start, until},
    support::env,
};

pub fn pod(namespace: &str, name: &str) -> Pod {
    let container = json!({"name": "main", "image": "main:1", "resources": {"requests": {"cpu": "250m"}}});
    let metadata = json!({"namespace": namespace, "name": name, "labels": {"app": name}});
    from_json(json!({"metadata": metadata, "spec": {"containers": [container]}}))
}

pub fn signing_request_spec() -> Value {
    let request = rcgen::CertificateParams::default().serialize_request(&rcgen::KeyPair::generate().unwrap());
    let request = STANDARD.encode(request.unwrap().pem().unwrap());
    json!({"request": request, "signerName": "example.com/none", "usages": ["client auth"]})
}

/// A running factory whose watches deliver nothing, so that its caches show only its own writes.
async fn deaf_factory(
    namespace: &str,
    prepare: impl Fn(&SharedControllerFactory),
) -> (SharedControllerFactory, FaultProxy) {
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(namespace).connect(proxy.config()).await.unwrap();
    prepare(&factory);
    start(&factory).await;
    proxy.inject(Match::watch(), remuda_testenv::Fault::DelayEvents(Duration::from_secs(600)));
    (factory, proxy)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_eviction_is_blocked_done_or_too_late() {
    let namespace = namespace().await;
    let (factory, proxy) = deaf_factory(&namespace, |factory| drop(core::new(factory).pod().cache())).await;
    let (pods, budgets) =
        (core::new(&factory).pod(), remuda_policy_v1::new(&factory).pod_disruption_budget());
    let first = pods.create(&pod(&namespace, "db")).await.unwrap();
    env().await.pods(&namespace).make(PodState::Ready).await.unwrap();
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}});
    budgets
        .create(&from_json(json!({"metadata": {"namespace": namespace, "name": "keep"}, "spec": spec})))
        .await
        .unwrap();
    let allow = async |count: i32| {
        let status = json!({"observedGeneration": 1, "disruptionsAllowed": count, "currentHealthy": 1, "desiredHealthy": 1});
        budgets
            .patch_status(&namespace, "keep", &merge(json!({"status": status})), &PatchParams::default())
            .await
            .unwrap();
    };

    // The server asks for a retry after 10 s while the budget has no status, and for none afterwards.
    for _ in 0..2 {
        let answer = pods.evict(&first).await.unwrap();
        assert!(matches!(&answer, Eviction::Blocked { message } if message.contains("keep")), "{answer:?}");
        allow(0).await;
    }
    assert_eq!(proxy.count(Match::writes().path_contains("/eviction")), 2);

    allow(1).await;
    let rehearsal = pods.with_write_options(WriteOptions { dry_run: true, ..WriteOptions::default() });
    assert_eq!(rehearsal.evict(&first).await.unwrap(), Eviction::Evicted);
    pods.get(&namespace, "db").await.unwrap();
    assert_eq!(pods.evict(&first).await.unwrap(), Eviction::Evicted);
    assert_eq!(pods.cache().get(&namespace, "db").unwrap(), None);
    assert_eq!(pods.evict(&first).await.unwrap(), Eviction::Gone);

    let successor = pods.create(&pod(&namespace, "db")).await.unwrap();
    assert_eq!(pods.evict(&first).await.unwrap(), Eviction::Gone);
    assert_eq!(pods.get(&namespace, "db").await.unwrap().uid(), successor.uid());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_scale_and_a_resize_are_in_the_cache_at_once() {
    let namespace = namespace().await;
    let prepare = |factory: &_| {
        drop((core::new(factory).pod().cache(), remuda_apps_v1::new(factory).deployment().cache()))
    };
    let (factory, _proxy) = deaf_factory(&namespace, prepare).await;
    let (pods, deployments) = (core::new(&factory).pod(), remuda_apps_v1::new(&factory).deployment());
    let key = Key::of(&deployments.create(&deployment(&namespace, "web")).await.unwrap());
    assert_eq!(deployments.set_replicas(&key, 3).await.unwrap().spec.unwrap().replicas, Some(3));
    assert_eq!(
        deployments.cache().get(&namespace, "web").unwrap().unwrap().spec.as_ref().unwrap().replicas,
        Some(3)
    );
    let scale = deployments.get_scale(&key).await.unwrap();
    assert_eq!(deployments.get_subresource::<Scale>(&key, "scale").await.unwrap(), scale);
    assert_eq!(scale.status.unwrap().selector.as_deref(), Some("app=web"));

    let cpu = |pod: &mut Pod| {
        pod.spec.as_mut().unwrap().containers[0].resources.as_mut().unwrap().requests.clone().unwrap()["cpu"]
            .clone()
    };
    let mut resized = pods.create(&pod(&namespace, "db")).await.unwrap();
    let doubled = Amount::try_from(&cpu(&mut resized)).unwrap() * 2;
    resized.spec.as_mut().unwrap().containers[0].resources =
        Some(from_json(json!({"requests": {"cpu": doubled.to_string()}})));
    assert!(pods.update(&resized).await.unwrap_err().is_invalid());
    pods.resize(&resized).await.unwrap();
    assert_eq!(cpu(&mut Pod::clone(&pods.cache().get(&namespace, "db").unwrap().unwrap())).0, "500m");
    assert!(pods.resize(&resized).await.unwrap_err().is_conflict());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_signing_request_is_approved_or_denied_once() {
    let namespace = namespace().await;
    let requests = remuda_certificates_v1::new(&factory(&namespace).await).certificate_signing_request();
    let create = async || {
        let request = json!({"metadata": {"generateName": namespace}, "spec": signing_request_spec()});
        requests.create(&from_json(request)).await.unwrap()
    };
    let approved = requests.approve(&create().await, "Trusted", "the name is ours").await.unwrap();
    assert_eq!(Cond::new("Approved").get_reason(&approved.status), Some("Trusted"));
    assert_eq!(requests.approve(&approved, "Trusted", "the name is ours").await.unwrap(), approved);
    assert!(requests.deny(&approved, "Late", "").await.unwrap_err().is_invalid());
    let denied = requests.deny(&create().await, "Unknown", "the name is not ours").await.unwrap();
    assert!(Cond::new("Denied").is_true(&denied.status));
}

#[tokio::test(flavor = "multi_thread")]
async fn any_other_subresource_is_created_with_the_caller_s_types() {
    let namespace = namespace().await;
    let (factory, _proxy) = deaf_factory(&namespace, |factory| drop(core::new(factory).pod().cache())).await;
    let pods = core::new(&factory).pod();
    let key = Key::of(&pods.create(&pod(&namespace, "db")).await.unwrap());
    let binding: k8s_openapi::api::core::v1::Binding =
        from_json(json!({"metadata": {"name": "db"}, "target": {"name": "node-1"}}));
    assert!(pods.create_subresource::<Status>(&key, "binding", &binding).await.unwrap().is_success());
    let cached = pods.cache().get(&namespace, "db").unwrap().unwrap();
    assert_eq!(cached.spec.as_ref().unwrap().node_name.as_deref(), Some("node-1"));
    let escape = pods.get_subresource::<Status>(&key, "../../secrets").await.unwrap_err();
    assert!(escape.to_string().contains("is not a valid"), "{escape}");
}

#[tokio::test(flavor = "multi_thread")]
async fn subresource_calls_are_counted_limited_and_given_advice() {
    let (env, namespace) = (env().await, namespace().await);
    let nobody = env.user("nobody", Some(&namespace), Vec::new()).await.unwrap();
    let factory = builder(&namespace).connect(nobody.config()).await.unwrap();
    let (pods, db) = (core::new(&factory).pod(), pod(&namespace, "db"));
    let eviction = pods.evict(&db).await.unwrap_err().to_string();
    assert!(eviction.starts_with(&format!("cannot create v1 pods/eviction {namespace}/db")), "{eviction}");
    assert!(
        eviction.contains(r#"Permission::on::<Pod>([Verb::Create]).subresource("eviction")"#),
        "{eviction}"
    );
    let exec = pods.exec(&Key::of(&db), &Exec::new(["true"])).await.unwrap_err().to_string();
    assert!(exec.contains(r#"Permission::on::<Pod>([Verb::Get]).subresource("exec")"#), "{exec}");
    let mut registry = remuda_generic::prometheus_client::registry::Registry::default();
    factory.register_metrics(&mut registry);
    let mut metrics = String::new();
    remuda_generic::prometheus_client::encoding::text::encode(&mut metrics, &registry).unwrap();
    assert!(metrics.contains(r#"{verb="create",resource="pods",code="403"} 2"#), "{metrics}");

    let once = RateLimit::every(Duration::from_secs(600), NonZeroU32::MIN);
    let limited = core::new(&builder(&namespace).rate_limit(once).connect(env.config()).await.unwrap()).pod();
    assert_eq!(limited.evict(&db).await.unwrap(), Eviction::Gone);
    assert!(tokio::time::timeout(Duration::from_millis(500), limited.evict(&db)).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mock_controller_expects_subresource_calls() {
    let mut mock = MockPodController::new();
    mock.expect_evict().withf(|pod| pod.name_any() == "db").once().returning(|_| Ok(Eviction::Gone));
    mock.expect_exec()
        .once()
        .returning(|_, exec| Ok(ExecOutput { stdout: exec.stdin.clone(), ..ExecOutput::default() }));
    mock.expect_get_subresource_json().once().returning(|_, _| Ok(r#"{"spec":{"replicas":2}}"#.into()));
    let (pods, key): (PodController, _) = (Arc::new(mock), Key::namespaced("shop", "db"));
    assert_eq!(pods.evict(&pod("shop", "db")).await.unwrap(), Eviction::Gone);
    assert_eq!(pods.exec(&key, &Exec::new(["cat"]).with_stdin("hi")).await.unwrap().stdout, b"hi");
    assert_eq!(pods.get_subresource::<Scale>(&key, "scale").await.unwrap().spec.unwrap().replicas, Some(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_test_environment_binds_and_grows_claims() {
    let namespace = namespace().await;
    let factory = factory(&namespace).await;
    let class = json!({"metadata": {"name": namespace}, "provisioner": "example.com/none", "allowVolumeExpansion": true});
    remuda_storage_v1::new(&factory).storage_class().create(&from_json(class)).await.unwrap();
    let _rule = env().await.bind_claims(&namespace).await.unwrap();
    let (claims, volumes) =
        (core::new(&factory).persistent_volume_claim(), core::new(&factory).persistent_volume());
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": namespace, "resources": {"requests": {"storage": "1Gi"}}});
    claims
        .create(&from_json(json!({"metadata": {"namespace": namespace, "name": "data"}, "spec": spec})))
        .await
        .unwrap();
    for size in ["1Gi", "2Gi"] {
        let patch = merge(json!({"spec": {"resources": {"requests": {"storage": size}}}}));
        // Admission may not have seen the new class yet.
        until("the request", async || {
            claims.patch(&namespace, "data", &patch, &PatchParams::default()).await.is_ok()
        })
        .await;
        let status =
            json!({"phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": size}});
        until("the size", async || json!(claims.get(&namespace, "data").await.unwrap().status) == status)
            .await;
        let volume = claims.get(&namespace, "data").await.unwrap().spec.unwrap().volume_name.unwrap();
        assert_eq!(json!(volumes.get(&volume).await.unwrap().spec)["capacity"]["storage"], size);
    }
}
