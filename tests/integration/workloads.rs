//! The real workload controllers under `testenv`, and the readiness of what they write.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, core::GroupVersion};
use remuda_apply::Readiness;
use remuda_generic::prelude::*;
use remuda_rest::{ResourceType, Rest};
use remuda_testenv::{PodState, Pods, eventually_within};
use serde_json::{Value, json};

use crate::{
    controllers::{merge, until},
    support::workloads_env,
};

/// An object named `it`, in a namespace of its own.
struct Workload {
    rest: Rest,
    resource: ResourceType,
    key: Key,
    pods: Pods,
}

fn template(restart_policy: &str, image: &str) -> Value {
    let spec = json!({"restartPolicy": restart_policy, "containers": [{"name": "app", "image": image}]});
    json!({"metadata": {"labels": {"app": "it"}}, "spec": spec})
}

impl Workload {
    async fn create(api_version: &str, kind: &str, spec: Value) -> Self {
        let env = workloads_env().await;
        let namespace = env.namespace().await.unwrap();
        let rest = Rest::new(env.client().unwrap());
        let gvk = api_version.parse::<GroupVersion>().unwrap().with_kind(kind);
        let resource = rest.resolve(&gvk).await.unwrap();
        let key = Key::namespaced(&namespace, "it");
        let object =
            json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "it"}, "spec": spec});
        let created = rest.create(&resource, &key, &object, &Default::default()).await.unwrap();
        assert!(!Readiness::of_json(&created.decode().unwrap(), true).is_ready());
        Self { rest, resource, key, pods: env.pods(&namespace) }
    }

    async fn app(kind: &str, mut spec: Value) -> Self {
        spec["selector"] = json!({"matchLabels": {"app": "it"}});
        spec["template"] = template("Always", "one");
        Self::create("apps/v1", kind, spec).await
    }

    /// Changes the spec. The answer still has the status of before, and must not pass for ready.
    async fn edit(&self, spec: Value) {
        let patch = merge(json!({"spec": spec}));
        let answer = self.rest.patch(&self.resource, &self.key, None, &patch, &Default::default()).await;
        assert!(!Readiness::of_json(&answer.unwrap().decode().unwrap(), true).is_ready());
    }

    async fn becomes(&self, expected: &str) -> Readiness {
        let mut last = None;
        let reached = eventually_within(std::time::Duration::from_secs(90), expected, async || {
            let live = self.rest.get(&self.resource, &self.key).await.unwrap();
            last = Some(Readiness::of_json(&live.decode().unwrap(), true));
            last.clone().filter(|verdict| verdict.to_string().starts_with(expected))
        });
        reached.await.unwrap_or_else(|error| panic!("{error}; it is {last:?}"))
    }

    async fn images(&self) -> Vec<String> {
        let pods = Api::<Pod>::namespaced(self.rest.client().clone(), self.key.namespace().unwrap());
        let pods = pods.list(&Default::default()).await.unwrap();
        pods.into_iter().map(|pod| pod.spec.unwrap().containers.remove(0).image.unwrap()).collect()
    }

    async fn delete_with_its_pods(&self) {
        self.rest.delete(&self.resource, &self.key, &DeleteParams::background()).await.unwrap();
        until("the Pods to go", async || self.images().await.is_empty()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deployment_rolls_out_as_its_pods_are_made_ready() {
    let web = Workload::app("Deployment", json!({"minReadySeconds": 300})).await;
    web.becomes("0 of 1 available").await;
    assert_eq!(web.pods.make(PodState::Ready).await.unwrap().len(), 1);
    web.becomes("ready").await;
    web.edit(json!({"template": template("Always", "two")})).await;
    web.becomes("1 old replica left").await;
    let new = web.pods.make(PodState::Ready).await.unwrap();
    web.becomes("ready").await;
    until("the old Pod to go", async || web.images().await == ["two"]).await;
    web.pods.named(&new[0]).make(PodState::Unready).await.unwrap();
    web.becomes("0 of 1 available").await;
    web.delete_with_its_pods().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deployment_that_passes_its_deadline_has_failed_until_it_is_fixed() {
    let web = Workload::app("Deployment", json!({"progressDeadlineSeconds": 1})).await;
    assert!(web.becomes("ProgressDeadlineExceeded: 0 of 1 available").await.is_failed());
    let _healthy = web.pods.keep_healthy().await.unwrap();
    web.becomes("ready").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stateful_set_is_ready_with_old_pods_that_are_not_due_to_be_replaced() {
    let strategy = |partition: i32| json!({"rollingUpdate": {"partition": partition}});
    let db = Workload::app("StatefulSet", json!({"replicas": 2, "updateStrategy": strategy(1)})).await;
    let _ready = db.pods.keep(PodState::Ready).await.unwrap();
    db.becomes("ready").await;
    db.edit(json!({"template": template("Always", "two")})).await;
    db.becomes("ready").await;
    assert_eq!(db.images().await, ["one", "two"]);
    db.edit(json!({"updateStrategy": strategy(0)})).await;
    db.becomes("ready").await;
    assert_eq!(db.images().await, ["two", "two"]);
    let on_delete = json!({"type": "OnDelete", "rollingUpdate": null});
    db.edit(json!({"template": template("Always", "three"), "updateStrategy": on_delete})).await;
    db.becomes("ready").await;
    assert_eq!(db.images().await, ["two", "two"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_daemon_set_gets_a_pod_for_each_node() {
    let agent = Workload::app("DaemonSet", json!({})).await;
    agent.becomes("ready").await;
    workloads_env().await.add_node("first").await.unwrap();
    agent.becomes("0 of 1 available").await;
    let _healthy = agent.pods.keep_healthy().await.unwrap();
    agent.becomes("ready").await;
    agent.edit(json!({"template": template("Always", "two")})).await;
    agent.becomes("ready").await;
    assert_eq!(agent.images().await, ["two"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_completes_after_a_failed_attempt() {
    let job = Workload::create("batch/v1", "Job", json!({"template": template("Never", "one")})).await;
    job.becomes("0 of 1 completed").await;
    job.pods.labelled("job-name=it").make(PodState::Failed).await.unwrap();
    job.becomes("0 of 1 completed, after 1 failed attempt").await;
    let _healthy = job.pods.keep_healthy().await.unwrap();
    job.becomes("ready").await;
    job.delete_with_its_pods().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_whose_pods_keep_failing_fails_without_its_backoff() {
    let job = Workload::create("batch/v1", "Job", json!({"template": template("Never", "one")})).await;
    let _failing = job.pods.keep(PodState::Failed).await.unwrap();
    // With the default limit, the backoff alone would be more than ten minutes.
    assert!(job.becomes("BackoffLimitExceeded").await.is_failed());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rule_lets_a_pod_on_a_node_go_and_covers_only_what_it_selects() {
    let mut spec = template("Always", "one")["spec"].take();
    spec["nodeName"] = "elsewhere".into();
    let pod = Workload::create("v1", "Pod", spec).await;
    let error = pod.pods.labelled("a b&c").keep(PodState::Ready).await.unwrap_err();
    assert!(error.to_string().contains("a b&c"), "{error}");
    // A rule has had its first look by the time it is returned.
    let _other = pod.pods.labelled("app=other").keep(PodState::Failed).await.unwrap();
    pod.becomes("it has not started").await;
    let _healthy = pod.pods.keep_healthy().await.unwrap();
    pod.becomes("ready").await;
    pod.delete_with_its_pods().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn discovery_tells_which_kinds_have_a_status_subresource() {
    let rest = Rest::new(workloads_env().await.client().unwrap());
    assert!(rest.has_status_subresource(&ResourceType::of::<Pod>()).await.unwrap());
    let config_maps = ResourceType::of::<k8s_openapi::api::core::v1::ConfigMap>();
    assert!(!rest.has_status_subresource(&config_maps).await.unwrap());
}
