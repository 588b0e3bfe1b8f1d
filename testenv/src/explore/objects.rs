//! The explorer's own client of the API server, and the snapshot that it takes of the objects that a run has written.

use std::collections::{BTreeMap, BTreeSet};

use http::{Method, Request, header};
use remuda_generic::rest::Rest;
use serde_json::{Value, json};

use super::{
    journal::{Journal, WrittenObject},
    request::ObjectId,
};
use crate::{
    Result, TestEnv,
    admin::{has_code, meta, text},
    credentials::forwarding_client,
    error::Context,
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
    pub discovery: Rest,
    pub collects_garbage: bool,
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

    /// Sends `object` with `method`, which is POST or PUT.
    pub async fn save(&self, method: Method, path: &str, object: &Value) -> Result<Option<Value>> {
        self.send(method, path, JSON, object).await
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
}
