//! The commands of kubectl that `docs/deploying.md` names, for a machine that has no kubectl.

use std::collections::HashMap;

use kube::{
    api::{DynamicObject, ListParams},
    core::GroupVersionKind,
};
use remuda_generic::{ResourceType, prelude::*, rest::Rest};
use remuda_testenv::{TestEnv, User};
use serde_json::{Value, json};

pub struct Kubectl {
    pub rest: Rest,
    /// What kubectl keeps in the annotation `last-applied-configuration`.
    last_applied: HashMap<(String, Key), Value>,
}

pub fn component(object: &Value) -> &str {
    object["metadata"]["labels"]["remuda/component"].as_str().unwrap()
}

fn id(object: &Value) -> (String, Key) {
    let metadata = &object["metadata"];
    let key = Key::new(metadata["namespace"].as_str(), metadata["name"].as_str().unwrap());
    (object["kind"].as_str().unwrap().to_owned(), key)
}

/// `new`, with a null for each field that only `old` has.
fn with_removals(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return new.clone() };
    let removed = old.keys().map(|key| (key.clone(), Value::Null));
    let kept = new.iter().map(|(key, new)| (key.clone(), with_removals(old.get(key).unwrap_or(new), new)));
    Value::Object(removed.chain(kept).collect())
}

async fn deploy(env: &TestEnv, objects: &[Value]) -> User {
    let documents: Vec<_> = objects.iter().map(Value::to_string).collect();
    env.deploy(documents.join("\n---\n")).await.unwrap().user().clone()
}

impl Kubectl {
    /// The first `kubectl apply -f`. Returns the operator's ServiceAccount, once its roles are in force.
    pub async fn install(env: &TestEnv, objects: &[Value]) -> (Self, User) {
        let last_applied = objects.iter().map(|object| (id(object), object.clone())).collect();
        (Self { rest: Rest::new(env.client().unwrap()), last_applied }, deploy(env, objects).await)
    }

    async fn resource(&self, object: &Value) -> ResourceType {
        let version = object["apiVersion"].as_str().unwrap();
        let (group, version) = version.split_once('/').unwrap_or(("", version));
        self.rest.resolve(&GroupVersionKind::gvk(group, version, &id(object).0)).await.unwrap()
    }

    async fn get(&self, object: &Value) -> Option<Value> {
        let live = self.rest.get_opt(&self.resource(object).await, &id(object).1).await.unwrap();
        live.map(|live| live.decode().unwrap())
    }

    /// `kubectl auth reconcile -f`, which adds rules and removes none.
    pub async fn reconcile_roles(&self, env: &TestEnv, objects: &[Value]) {
        let mut merged = Vec::new();
        for object in objects.iter().filter(|one| component(one) == "rbac" || one["kind"] == "ServiceAccount")
        {
            let live = self.get(object).await.unwrap_or_default();
            let mut object = object.clone();
            if let Some(rules) = object.get_mut("rules").and_then(Value::as_array_mut) {
                rules.extend(live["rules"].as_array().into_iter().flatten().cloned());
            }
            merged.push(object);
        }
        deploy(env, &merged).await;
    }

    /// `kubectl apply -f`, without the objects of the components in `except`.
    pub async fn apply(&mut self, objects: &[Value], except: &[&str]) {
        for object in objects.iter().filter(|object| !except.contains(&component(object))) {
            let resource = self.resource(object).await;
            let old = self.last_applied.insert(id(object), object.clone()).unwrap_or_default();
            let key = id(object).1;
            let patch = Patch::Merge(with_removals(&old, object));
            match self.rest.patch(&resource, &key, None, &patch, &PatchParams::default()).await {
                Err(error) if error.is_not_found() => {
                    self.rest.create(&resource, &key, object, &Default::default()).await
                }
                patched => patched,
            }
            .unwrap();
        }
    }

    /// `kubectl delete --wait=false -f`.
    pub async fn delete(&self, objects: &[Value]) {
        for object in objects {
            self.delete_one(&self.resource(object).await, &id(object).1).await;
        }
    }

    /// `kubectl delete --wait=false --all-namespaces --selector`.
    pub async fn delete_selected(&self, resource: &ResourceType, selector: &str) {
        for object in self.list(resource, selector).await {
            self.delete_one(resource, &Key::of(&object)).await;
        }
    }

    async fn delete_one(&self, resource: &ResourceType, key: &Key) {
        let deleted = self.rest.delete(resource, key, &DeleteParams::background()).await;
        assert!(deleted.as_ref().err().is_none_or(|error| error.is_not_found()), "{:?}", deleted.err());
    }

    /// `kubectl get --all-namespaces --selector`. A kind that has gone has no objects.
    pub async fn list(&self, resource: &ResourceType, selector: &str) -> Vec<DynamicObject> {
        let list = match self.rest.list(resource, None, &ListParams::default().labels(selector)).await {
            Err(error) if error.is_not_served() => json!({"items": []}),
            list => list.unwrap().decode().unwrap(),
        };
        serde_json::from_value(list["items"].clone()).unwrap()
    }
}
