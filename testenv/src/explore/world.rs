//! The objects that a run has written: reading them, telling whether Kubernetes is done with them, and undoing them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use http::{Method, Request, header};
use kube::core::GroupVersionKind;
use remuda_generic::{apply::Readiness, rest::Rest};
use serde_json::{Value, json};

use super::{
    journal::{Journal, Touched},
    target::ObjectId,
};
use crate::{
    Result, TestEnv,
    admin::{has_code, segment, text},
    error::Context,
    proxy::server::transparent,
    wait::{DEADLINE, Pause, within},
};

const JSON: &str = "application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// The kinds whose status Kubernetes writes, if it runs workloads.
const WORKLOADS: [&str; 7] = [
    "deployments.apps",
    "replicasets.apps",
    "statefulsets.apps",
    "daemonsets.apps",
    "jobs.batch",
    "replicationcontrollers",
    "pods",
];

/// The explorer's own way to the server.
#[derive(Clone)]
pub(super) struct Server {
    pub client: kube::Client,
    /// It leaves retries to the operator.
    pub transparent: kube::Client,
    discovery: Rest,
    collects_garbage: bool,
    pub runs_workloads: bool,
}

/// A run's world at one moment.
pub(super) struct Snapshot {
    pub namespace: String,
    pub touched: BTreeMap<ObjectId, Touched>,
    pub live: BTreeMap<ObjectId, Value>,
    /// The metadata of all objects in the collections that were read, by path.
    pub listed: BTreeMap<String, Vec<Value>>,
}

/// An object that one of Kubernetes' controllers has yet to change.
pub(super) struct Unfinished {
    pub why: String,
    /// The object with its path and version, if it is one of the run's own.
    pub at: Option<(ObjectId, String, Value)>,
}

impl Server {
    pub fn new(env: &TestEnv) -> Result<Self> {
        let mut config = env.config();
        config.read_timeout = Some(DEADLINE * 2);
        let client = crate::credentials::client(config)?;
        Ok(Self {
            discovery: Rest::new(client.clone()),
            client,
            transparent: crate::credentials::client(transparent(env.config()))?,
            collects_garbage: env.plane.options.collects_garbage(),
            runs_workloads: env.plane.options.workloads,
        })
    }

    pub fn is_workload(&self, id: &ObjectId) -> bool {
        self.runs_workloads && WORKLOADS.contains(&id.resource.as_str())
    }

    /// `None` if the server has no such object.
    async fn send(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>> {
        let action = format!("{method} {path}");
        let media = if method == Method::PATCH { "application/merge-patch+json" } else { JSON };
        let request = Request::builder().method(method).uri(path);
        let request = request.header(header::ACCEPT, accept).header(header::CONTENT_TYPE, media);
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        match self.client.request(request.body(body).cannot(&action)?).await {
            Err(error) if has_code(&error, 404) => Ok(None),
            answer => answer.map(Some).cannot(action),
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        self.send(Method::GET, path, JSON, None).await
    }

    pub async fn delete(&self, path: &str) -> Result<Option<Value>> {
        let options = json!({ "gracePeriodSeconds": 0, "propagationPolicy": "Background" });
        self.send(Method::DELETE, path, JSON, Some(&options)).await
    }

    pub async fn list_metadata(&self, path: &str) -> Result<Vec<Value>> {
        let mut list = self.send(Method::GET, path, METADATA, None).await?.unwrap_or_default();
        Ok(list["items"].as_array_mut().map(std::mem::take).unwrap_or_default())
    }

    pub async fn snapshot(&self, journal: &Journal) -> Result<Snapshot> {
        let touched = journal.entries.lock().touched.clone();
        let collections: BTreeSet<_> =
            touched.iter().map(|(id, it)| (&it.collection, &id.resource, &id.namespace)).collect();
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
                let name = text(&object["metadata"]["name"]).to_owned();
                let id = ObjectId { resource: resource.clone(), namespace: namespace.clone(), name };
                if !touched.contains_key(&id) {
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
        Ok(Snapshot { namespace: journal.namespace.clone(), touched, live, listed })
    }

    /// `watched` is the metadata of further objects, whose removal the operator would hear of.
    pub async fn unfinished(&self, snapshot: &Snapshot, watched: &[Value]) -> Result<Option<Unfinished>> {
        let all: Vec<_> = snapshot.live.values().chain(watched).collect();
        for (id, object) in &snapshot.live {
            let why = match self.is_rolling_out(id, object) {
                Some(why) => Some(why),
                None => {
                    self.is_being_collected(object, &all).await?.then(|| "it is being deleted".to_owned())
                }
            };
            if let Some(why) = why {
                let path = snapshot.touched.get(id).map(|touched| touched.path(id));
                let at = path.map(|path| (id.clone(), path, object["metadata"]["resourceVersion"].clone()));
                return Ok(Some(Unfinished { why: format!("{} {}: {why}", id.resource, id.name), at }));
            }
        }
        for object in watched.iter().filter(|object| object["metadata"]["namespace"] == *snapshot.namespace) {
            if self.is_being_collected(object, &all).await? {
                let why = format!("{} is being deleted", text(&object["metadata"]["name"]));
                return Ok(Some(Unfinished { why, at: None }));
            }
        }
        Ok(None)
    }

    /// Every Pod becomes healthy, so every workload that is not held back becomes ready.
    pub fn is_rolling_out(&self, id: &ObjectId, object: &Value) -> Option<String> {
        let is_held_back = object["spec"]["paused"] == true
            || object["spec"]["suspend"] == true
            || !object["metadata"]["deletionTimestamp"].is_null()
            || has_condition(object, "ReplicaFailure");
        if !self.is_workload(id) || is_held_back {
            return None;
        }
        match Readiness::of_json(object, true) {
            Readiness::InProgress(why) => Some(why),
            _ => None,
        }
    }

    async fn is_being_collected(&self, object: &Value, all: &[&Value]) -> Result<bool> {
        let meta = &object["metadata"];
        if !self.collects_garbage {
            return Ok(false);
        }
        if !meta["deletionTimestamp"].is_null() {
            // A dependent that somebody else's finalizer holds may hold its owner for good.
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
        // The collector deletes an object whose owners are all gone, and otherwise takes out the dangling references.
        for owner in owners(object) {
            let is_known = all.iter().any(|other| other["metadata"]["uid"] == owner["uid"]);
            if !is_known && self.is_gone(owner, text(&meta["namespace"])).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// False also for an owner that the collector cannot look up.
    async fn is_gone(&self, owner: &Value, namespace: &str) -> Result<bool> {
        let api_version = text(&owner["apiVersion"]);
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let gvk = GroupVersionKind::gvk(group, version, text(&owner["kind"]));
        let Ok(resource) = self.discovery.resolve(&gvk).await else { return Ok(false) };
        let place = match (resource.is_namespaced(), namespace) {
            (true, "") => return Ok(false),
            (true, namespace) => format!("/namespaces/{namespace}"),
            (false, _) => String::new(),
        };
        let root = if group.is_empty() { "api" } else { "apis" };
        let path = format!(
            "/{root}/{api_version}{place}/{}/{}",
            resource.api().plural,
            segment(text(&owner["name"]))
        );
        Ok(self.get(&path).await?.is_none_or(|live| live["metadata"]["uid"] != owner["uid"]))
    }

    /// Removes what the run made, and puts back what it changed outside its namespace.
    pub async fn undo(&self, journal: &Journal) -> Result<()> {
        let mut touched: Vec<_> = journal.entries.lock().touched.clone().into_iter().collect();
        // What holds other objects goes after them.
        touched.sort_by_key(|(id, _)| {
            id.resource == "namespaces" || id.resource.starts_with("customresourcedefinitions.")
        });
        for (id, touched) in touched {
            let path = touched.path(&id);
            let mut pause = Pause::default();
            let mut failure = None;
            let what = format!("{path} to be as it was before the run");
            let undone = within(DEADLINE * 2, &what, async {
                loop {
                    let outcome = match &touched.original {
                        Some(original) => self.put_back(&touched.collection, &path, original).await,
                        None => self.remove(&id, &path).await,
                    };
                    match outcome {
                        Ok(true) => return,
                        outcome => failure = outcome.err(),
                    }
                    pause.wait().await;
                }
            });
            undone.await.map_err(|timeout| failure.unwrap_or(timeout))?;
        }
        Ok(())
    }

    /// Returns whether it is gone.
    async fn remove(&self, id: &ObjectId, path: &str) -> Result<bool> {
        let Some(mut left) = self.delete(path).await? else { return Ok(true) };
        if left["metadata"]["deletionTimestamp"].is_null() {
            return Ok(true);
        }
        if id.resource == "namespaces" {
            // The run's objects in it are gone already, and the namespace controller would take seconds to see that.
            left["spec"]["finalizers"] = json!([]);
            self.send(Method::PUT, &format!("{path}/finalize"), JSON, Some(&left)).await?;
        }
        self.send(Method::PATCH, path, JSON, Some(&json!({ "metadata": { "finalizers": null } }))).await?;
        Ok(false)
    }

    /// Returns whether it is back.
    async fn put_back(&self, collection: &str, path: &str, original: &Value) -> Result<bool> {
        let mut object = original.clone();
        object["metadata"]["uid"] = Value::Null;
        object["metadata"]["resourceVersion"] = Value::Null;
        let saved = match self.get(path).await? {
            None => self.send(Method::POST, collection, JSON, Some(&object)).await?,
            Some(live) if live["metadata"]["resourceVersion"] == original["metadata"]["resourceVersion"] => {
                return Ok(true);
            }
            Some(live)
                if live["metadata"]["deletionTimestamp"] != original["metadata"]["deletionTimestamp"] =>
            {
                self.send(Method::PATCH, path, JSON, Some(&json!({ "metadata": { "finalizers": null } })))
                    .await?;
                return Ok(false);
            }
            Some(live) => {
                object["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
                self.send(Method::PUT, path, JSON, Some(&object)).await?
            }
        };
        if let Some(mut saved) = saved.filter(|saved| saved["status"] != original["status"]) {
            saved["status"] = original["status"].clone();
            self.send(Method::PUT, &format!("{path}/status"), JSON, Some(&saved)).await?;
        }
        Ok(true)
    }
}

fn finalizers(object: &Value) -> impl Iterator<Item = &str> {
    object["metadata"]["finalizers"].as_array().into_iter().flatten().map(text)
}

fn owners(object: &Value) -> impl Iterator<Item = &Value> {
    object["metadata"]["ownerReferences"].as_array().into_iter().flatten()
}

fn has_condition(object: &Value, name: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == name && condition["status"] == "True")
}

impl Snapshot {
    pub fn live_uids(&self) -> HashSet<&str> {
        self.live.values().map(|object| text(&object["metadata"]["uid"])).collect()
    }
}
