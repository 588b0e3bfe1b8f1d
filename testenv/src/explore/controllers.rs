//! Knows what Kubernetes' controllers still have to do with a run's objects. Where the test environment lacks a controller,
//! or differs from a real cluster, it does that work itself.

use kube::core::GroupVersionKind;
use remuda_generic::apply::Readiness;
use serde_json::{Value, json};

use super::{
    objects::{ObjectClient, RunSnapshot},
    request::ObjectId,
};
use crate::{
    Result,
    admin::{collection, has_condition, items, meta, object_path, text},
    pods::has_missing_image,
};

#[derive(Clone, Copy)]
pub(super) struct Controllers<'a>(pub &'a ObjectClient);

/// An object that one of Kubernetes' controllers still has to change.
pub(super) struct Unfinished {
    pub why: String,
    /// The object's ID, path and resource version, if the run has written it.
    pub at: Option<(ObjectId, String, Value)>,
}

impl Controllers<'_> {
    /// Finds an object that Kubernetes' controllers still have to change. `watched` is the metadata of other objects,
    /// whose deletion the operator would see.
    pub async fn unfinished(&self, snapshot: &RunSnapshot, watched: &[Value]) -> Result<Option<Unfinished>> {
        let all: Vec<_> = snapshot.live.values().chain(watched).collect();
        for (id, object) in &snapshot.live {
            let path = object_path(&snapshot.written[id].collection, &id.name);
            let why = match self.is_rolling_out(id, object) {
                Some(why) => why,
                None if self.is_being_collected(object, &all).await? => "it is being deleted".to_owned(),
                None if self.collect_orphan(&path, object, &all).await? => "its owners are gone".to_owned(),
                None => continue,
            };
            let at = Some((id.clone(), path, object["metadata"]["resourceVersion"].clone()));
            return Ok(Some(Unfinished { why: format!("{} {}: {why}", id.resource, id.name), at }));
        }
        for object in watched.iter().filter(|object| object["metadata"]["namespace"] == *snapshot.namespace) {
            if self.is_being_collected(object, &all).await? {
                let why = format!("{} is being deleted", meta(object, "name"));
                return Ok(Some(Unfinished { why, at: None }));
            }
        }
        Ok(None)
    }

    /// Why a workload is not ready yet. Every Pod is made healthy, so every workload becomes ready unless it is held
    /// back.
    pub fn is_rolling_out(&self, id: &ObjectId, object: &Value) -> Option<String> {
        let is_held_back = object["spec"]["paused"] == true
            || object["spec"]["suspend"] == true
            || !object["metadata"]["deletionTimestamp"].is_null()
            || has_condition(object, "ReplicaFailure")
            || has_missing_image(object)
                && object["status"]["observedGeneration"]
                    .as_i64()
                    .is_none_or(|seen| object["metadata"]["generation"] == seen);
        if !self.0.is_workload(id) || is_held_back {
            return None;
        }
        match Readiness::of_json(object, true) {
            Readiness::InProgress(why) => Some(why),
            _ => None,
        }
    }

    /// Deletes the Pods of a StatefulSet that still have the missing image, once its template has another. Kubernetes waits
    /// for ever for such a Pod to become ready, and leaves its deletion to a person.
    pub async fn replace_stuck_pods(&self, id: &ObjectId, workload: &Value) -> Result<()> {
        if id.resource != "statefulsets.apps" || has_missing_image(workload) {
            return Ok(());
        }
        let path = collection("v1", Some(&id.namespace), "pods");
        let pods = self.0.get(&path).await?.unwrap_or_default();
        let is_owned = |pod: &&Value| owners(pod).any(|owner| owner["uid"] == workload["metadata"]["uid"]);
        for pod in items(&pods["items"]).filter(is_owned).filter(|pod| has_missing_image(pod)) {
            self.0.delete(&object_path(&path, meta(pod, "name"))).await?;
        }
        Ok(())
    }

    /// Takes an evicted Pod out of the `disruptedPods` of each disruption budget.
    ///
    /// Kubernetes does that when it sees the Pod terminate. Here a Pod has no grace period, so a StatefulSet may replace it
    /// before that is seen. The budget would then count the new Pod as disrupted for two minutes, and block evictions.
    pub async fn finish_eviction(&self, pod: &ObjectId) -> Result<()> {
        let path = collection("policy/v1", Some(&pod.namespace), "poddisruptionbudgets");
        let budgets = self.0.get(&path).await?.unwrap_or_default();
        for budget in
            items(&budgets["items"]).filter(|budget| !budget["status"]["disruptedPods"][&pod.name].is_null())
        {
            let status = format!("{}/status", object_path(&path, meta(budget, "name")));
            self.0.patch(&status, &json!({ "status": { "disruptedPods": { &pod.name: null } } })).await?;
        }
        Ok(())
    }

    /// Whether Kubernetes is about to delete the object, or to change its finalizers or owners.
    async fn is_being_collected(&self, object: &Value, all: &[&Value]) -> Result<bool> {
        let meta = &object["metadata"];
        if !self.0.collects_garbage {
            return Ok(false);
        }
        if !meta["deletionTimestamp"].is_null() {
            // A dependent with a third party's finalizer may block the deletion of its owner for ever.
            let is_blocked = all.iter().any(|other| {
                !other["metadata"]["deletionTimestamp"].is_null()
                    && finalizers(other).any(|name| name != "foregroundDeletion")
                    && owners(other)
                        .any(|owner| owner["uid"] == meta["uid"] && owner["blockOwnerDeletion"] == true)
            });
            let is_kubernetes = |name| match name {
                "foregroundDeletion" => !is_blocked,
                "batch.kubernetes.io/job-tracking" => self.0.runs_workloads,
                name => matches!(name, "orphan" | "customresourcecleanup.apiextensions.k8s.io"),
            };
            let is_emptying =
                object["kind"] == "Namespace" && !has_condition(object, "NamespaceFinalizersRemaining");
            return Ok(is_emptying || finalizers(object).any(is_kubernetes));
        }
        // The garbage collector deletes an object whose owners are all gone, and otherwise removes the dangling
        // references.
        Ok(self.count_gone_owners(object, all).await? > 0)
    }

    /// Stands in for the garbage collector where none runs. Returns whether it has deleted the object.
    async fn collect_orphan(&self, path: &str, object: &Value, all: &[&Value]) -> Result<bool> {
        if self.0.collects_garbage
            || owners(object).count() == 0
            || !object["metadata"]["deletionTimestamp"].is_null()
        {
            return Ok(false);
        }
        Ok(self.count_gone_owners(object, all).await? == owners(object).count()
            && self.0.delete(path).await?.is_some())
    }

    async fn count_gone_owners(&self, object: &Value, all: &[&Value]) -> Result<usize> {
        let mut count = 0;
        for owner in owners(object) {
            let is_known = all.iter().any(|other| other["metadata"]["uid"] == owner["uid"]);
            count += usize::from(!is_known && self.is_gone(owner, meta(object, "namespace")).await?);
        }
        Ok(count)
    }

    /// Whether an owner reference names a deleted object. False for an owner that the garbage collector cannot look up.
    async fn is_gone(&self, owner: &Value, namespace: &str) -> Result<bool> {
        let api_version = text(&owner["apiVersion"]);
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let gvk = GroupVersionKind::gvk(group, version, text(&owner["kind"]));
        let Ok(resource) = self.0.discovery.resolve(&gvk).await else { return Ok(false) };
        if resource.is_namespaced() && namespace.is_empty() {
            return Ok(false);
        }
        let owners =
            collection(api_version, resource.is_namespaced().then_some(namespace), &resource.api().plural);
        let live = self.0.get(&object_path(&owners, text(&owner["name"]))).await?;
        Ok(live.is_none_or(|live| live["metadata"]["uid"] != owner["uid"]))
    }
}

fn finalizers(object: &Value) -> impl Iterator<Item = &str> {
    items(&object["metadata"]["finalizers"]).map(text)
}

fn owners(object: &Value) -> impl Iterator<Item = &Value> {
    items(&object["metadata"]["ownerReferences"])
}
