//! The explorer's own requests about the objects that a run has written: it reads them, checks whether Kubernetes'
//! controllers are done with them, and undoes them when the run ends.

use std::collections::{BTreeMap, BTreeSet};

use http::{Method, Request, header};
use kube::core::GroupVersionKind;
use remuda_generic::{apply::Readiness, rest::Rest};
use serde_json::{Value, json};

use super::{
    journal::{Journal, WrittenObject},
    request::ObjectId,
};
use crate::{
    Result, TestEnv,
    admin::{collection, has_code, has_condition, items, meta, object_path, text},
    credentials::forwarding_client,
    error::Context,
    pods::has_missing_image,
    wait::{DEADLINE, eventually_within},
};

const JSON: &str = "application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// The resources whose status Kubernetes' controllers write, if the environment runs workloads.
const WORKLOADS: [&str; 7] = [
    "deployments.apps",
    "replicasets.apps",
    "statefulsets.apps",
    "daemonsets.apps",
    "jobs.batch",
    "replicationcontrollers",
    "pods",
];

/// The explorer's clients of the API server, and which controllers the environment runs.
#[derive(Clone)]
pub(super) struct ObjectClient {
    pub client: kube::Client,
    /// Forwards the operator's requests, and leaves retries to the operator.
    pub forwarding: kube::Client,
    discovery: Rest,
    collects_garbage: bool,
    pub runs_workloads: bool,
}

/// The objects that a run has written, as they are at one moment.
pub(super) struct RunSnapshot {
    pub namespace: String,
    pub written: BTreeMap<ObjectId, WrittenObject>,
    pub live: BTreeMap<ObjectId, Value>,
    /// The metadata of all objects in the collections that were read, by path.
    pub listed: BTreeMap<String, Vec<Value>>,
    /// Whether some key has ended with a terminal error.
    pub has_errors: bool,
}

/// An object that one of Kubernetes' controllers still has to change.
pub(super) struct Unfinished {
    pub why: String,
    /// The object's ID, path and resource version, if the run has written it.
    pub at: Option<(ObjectId, String, Value)>,
}

impl ObjectClient {
    pub fn new(env: &TestEnv) -> Result<Self> {
        let client = env.admin_client()?.0;
        Ok(Self {
            discovery: Rest::new(client.clone()),
            client,
            forwarding: forwarding_client(env.config())?,
            collects_garbage: env.plane.options.collects_garbage(),
            runs_workloads: env.plane.options.workloads,
        })
    }

    pub fn is_workload(&self, id: &ObjectId) -> bool {
        self.runs_workloads && WORKLOADS.contains(&id.resource.as_str())
    }

    /// `None` if the server has no such object.
    async fn send(&self, method: Method, path: &str, accept: &str, body: &Value) -> Result<Option<Value>> {
        let action = format!("{method} {path}");
        let media = match method {
            Method::PATCH if body.is_array() => "application/json-patch+json",
            Method::PATCH => "application/merge-patch+json",
            _ => JSON,
        };
        let request = Request::builder().method(method).uri(path);
        let request = request.header(header::ACCEPT, accept).header(header::CONTENT_TYPE, media);
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        match self.client.request(request.body(body).cannot(&action)?).await {
            Err(error) if has_code(&error, 404) => Ok(None),
            answer => answer.map(Some).cannot(action),
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        self.send(Method::GET, path, JSON, &Value::Null).await
    }

    pub async fn delete(&self, path: &str) -> Result<Option<Value>> {
        let options = json!({ "gracePeriodSeconds": 0, "propagationPolicy": "Background" });
        self.send(Method::DELETE, path, JSON, &options).await
    }

    /// Sends a JSON patch if `patch` is a list, and otherwise a merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<Option<Value>> {
        self.send(Method::PATCH, path, JSON, patch).await
    }

    pub async fn list_metadata(&self, path: &str) -> Result<Vec<Value>> {
        let mut list = self.send(Method::GET, path, METADATA, &Value::Null).await?.unwrap_or_default();
        Ok(list["items"].as_array_mut().map(std::mem::take).unwrap_or_default())
    }

    pub async fn snapshot(&self, journal: &Journal) -> Result<RunSnapshot> {
        let written = journal.entries.lock().written.clone();
        let collections: BTreeSet<_> =
            written.iter().map(|(id, it)| (&it.collection, &id.resource, &id.namespace)).collect();
        let lists =
            futures::future::try_join_all(collections.iter().map(|(path, ..)| self.get(path))).await?;
        let mut live = BTreeMap::new();
        let mut listed = BTreeMap::<String, Vec<Value>>::new();
        for ((path, resource, namespace), list) in collections.into_iter().zip(lists) {
            let listed = listed.entry(path.clone()).or_default();
            let mut list = list.unwrap_or_default();
            for mut object in list["items"].as_array_mut().map(std::mem::take).unwrap_or_default() {
                object["metadata"]["managedFields"] = Value::Null;
                listed.push(Value::from_iter([("metadata", object["metadata"].clone())]));
                let name = meta(&object, "name").to_owned();
                let id = ObjectId { resource: resource.clone(), namespace: namespace.clone(), name };
                if !written.contains_key(&id) {
                    continue;
                }
                if object["kind"].is_null() {
                    object["apiVersion"] = list["apiVersion"].clone();
                    object["kind"] = text(&list["kind"]).trim_end_matches("List").into();
                }
                if id.resource == "secrets" {
                    journal.secrets.note_object(&object);
                }
                live.insert(id, object);
            }
        }
        Ok(RunSnapshot { namespace: journal.namespace.clone(), written, live, listed, has_errors: false })
    }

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
        if !self.is_workload(id) || is_held_back {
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
        let pods = self.get(&path).await?.unwrap_or_default();
        let is_owned = |pod: &&Value| owners(pod).any(|owner| owner["uid"] == workload["metadata"]["uid"]);
        for pod in items(&pods["items"]).filter(is_owned).filter(|pod| has_missing_image(pod)) {
            self.delete(&object_path(&path, meta(pod, "name"))).await?;
        }
        Ok(())
    }

    /// Takes an evicted Pod out of the `disruptedPods` of each disruption budget.
    ///
    /// Kubernetes does that when it sees the Pod terminate. Here a Pod has no grace period, so a StatefulSet may replace it
    /// before that is seen. The budget would then count the new Pod as disrupted for two minutes, and block evictions.
    pub async fn finish_eviction(&self, pod: &ObjectId) -> Result<()> {
        let path = collection("policy/v1", Some(&pod.namespace), "poddisruptionbudgets");
        let budgets = self.get(&path).await?.unwrap_or_default();
        for budget in
            items(&budgets["items"]).filter(|budget| !budget["status"]["disruptedPods"][&pod.name].is_null())
        {
            let status = format!("{}/status", object_path(&path, meta(budget, "name")));
            self.patch(&status, &json!({ "status": { "disruptedPods": { &pod.name: null } } })).await?;
        }
        Ok(())
    }

    /// Whether Kubernetes is about to delete the object, or to change its finalizers or owners.
    async fn is_being_collected(&self, object: &Value, all: &[&Value]) -> Result<bool> {
        let meta = &object["metadata"];
        if !self.collects_garbage {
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
                "batch.kubernetes.io/job-tracking" => self.runs_workloads,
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
        if self.collects_garbage
            || owners(object).count() == 0
            || !object["metadata"]["deletionTimestamp"].is_null()
        {
            return Ok(false);
        }
        Ok(self.count_gone_owners(object, all).await? == owners(object).count()
            && self.delete(path).await?.is_some())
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
        let Ok(resource) = self.discovery.resolve(&gvk).await else { return Ok(false) };
        if resource.is_namespaced() && namespace.is_empty() {
            return Ok(false);
        }
        let owners =
            collection(api_version, resource.is_namespaced().then_some(namespace), &resource.api().plural);
        let live = self.get(&object_path(&owners, text(&owner["name"]))).await?;
        Ok(live.is_none_or(|live| live["metadata"]["uid"] != owner["uid"]))
    }

    /// Deletes what the run created, and restores what it changed outside its namespace.
    pub async fn undo(&self, journal: &Journal) -> Result<()> {
        let mut written: Vec<_> = journal.entries.lock().written.clone().into_iter().collect();
        // Namespaces and CRDs go last, because they contain other objects.
        written.sort_by_key(|(id, written)| {
            (
                id.resource == "namespaces" || id.resource.starts_with("customresourcedefinitions."),
                written.is_foreign(),
            )
        });
        for (id, written) in written {
            let path = object_path(&written.collection, &id.name);
            let mut failure = None;
            let attempt = async || {
                let outcome = match &written.original {
                    Some(original) => self.restore(&written.collection, &path, original).await,
                    // Its controller may create it again, until that sees its own object go.
                    None if written.is_foreign() => self.remove(&id, &path).await.map(|_| true),
                    None => self.remove(&id, &path).await,
                };
                let is_undone = matches!(outcome, Ok(true));
                failure = outcome.err();
                is_undone.then_some(())
            };
            let what = format!("{path} to be as it was before the run");
            eventually_within(DEADLINE * 2, &what, attempt)
                .await
                .map_err(|timeout| failure.unwrap_or(timeout))?;
        }
        Ok(())
    }

    /// Deletes an object, and returns whether it is gone.
    async fn remove(&self, id: &ObjectId, path: &str) -> Result<bool> {
        let Some(mut left) = self.delete(path).await? else { return Ok(true) };
        if left["metadata"]["deletionTimestamp"].is_null() {
            return Ok(true);
        }
        if id.resource == "namespaces" {
            // The run's objects in the namespace are already gone, and the namespace controller would take seconds to
            // see that.
            left["spec"]["finalizers"] = json!([]);
            self.send(Method::PUT, &format!("{path}/finalize"), JSON, &left).await?;
        }
        self.remove_finalizers(path).await.map(|_| false)
    }

    async fn remove_finalizers(&self, path: &str) -> Result<Option<Value>> {
        self.patch(path, &json!({ "metadata": { "finalizers": null } })).await
    }

    /// Takes one step toward restoring an object, and returns whether the object is restored.
    async fn restore(&self, collection: &str, path: &str, original: &Value) -> Result<bool> {
        let mut object = original.clone();
        object["metadata"]["uid"] = Value::Null;
        object["metadata"]["resourceVersion"] = Value::Null;
        let differs = |live: &Value, field| meta(live, field) != meta(original, field);
        let saved = match self.get(path).await? {
            None => self.send(Method::POST, collection, JSON, &object).await?,
            Some(live) if !differs(&live, "resourceVersion") => return Ok(true),
            Some(live) if differs(&live, "deletionTimestamp") => {
                return self.remove_finalizers(path).await.map(|_| false);
            }
            Some(live) => {
                object["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
                self.send(Method::PUT, path, JSON, &object).await?
            }
        };
        if let Some(mut saved) = saved.filter(|saved| saved["status"] != original["status"]) {
            saved["status"] = original["status"].clone();
            self.send(Method::PUT, &format!("{path}/status"), JSON, &saved).await?;
        }
        Ok(true)
    }
}

fn finalizers(object: &Value) -> impl Iterator<Item = &str> {
    items(&object["metadata"]["finalizers"]).map(text)
}

fn owners(object: &Value) -> impl Iterator<Item = &Value> {
    items(&object["metadata"]["ownerReferences"])
}
