//! The requests of a pass.

use std::sync::Arc;

use kube::{
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::ListMeta,
};
use remuda_rest::{Key, RawObject, ResourceType, Rest, Verb};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::Pass;
use crate::{CacheFailure, CachedObject, Error, HASH_LABEL, ObjectId, Result, json};

const PAGE_SIZE: u32 = 500;

/// The object as the server has it now.
pub(crate) async fn fetch(rest: &Rest, id: &ObjectId) -> Result<Option<Value>> {
    let found =
        rest.get_opt(&id.resource, &id.key).await.map_err(|error| failed(rest, &id.resource, error))?;
    found.map(|raw| decode(&raw, Verb::Get, &id.resource)).transpose()
}

pub(super) fn parse(resource: &ResourceType, object: &dyn CachedObject) -> Result<Value> {
    decode(&json_of(resource, object)?, Verb::Get, resource)
}

pub(super) fn json_of(resource: &ResourceType, object: &dyn CachedObject) -> Result<RawObject> {
    object.json().map_err(|cause| Error::cache(resource, cause))
}

pub(super) fn decode<'a, T: Deserialize<'a>>(
    raw: &'a RawObject,
    verb: Verb,
    resource: &ResourceType,
) -> Result<T> {
    raw.decode().map_err(|error| remuda_rest::Error::request(verb, resource, None, error.into()).into())
}

fn failed(rest: &Rest, resource: &ResourceType, error: remuda_rest::Error) -> Error {
    if error.is_not_served() {
        rest.forget(&resource.gvk());
    }
    error.into()
}

/// Makes `patch` fail unless the object is still as `live` shows it.
pub(super) fn guarded(mut patch: Value, live: &Value) -> Value {
    let version = json::meta(live, "resourceVersion");
    json::edit(&mut patch, &["metadata"], |meta| meta.insert("resourceVersion".into(), version.into()));
    patch
}

impl Pass<'_> {
    pub(super) async fn fetch(&self, id: &ObjectId) -> Result<Option<Value>> {
        fetch(self.apply.rest(), id).await
    }

    pub(super) async fn post(&self, id: &ObjectId, object: &RawValue, dry_run: bool) -> Result<RawObject> {
        let (rest, params) =
            (self.apply.rest(), PostParams { dry_run, field_manager: self.apply.field_manager() });
        let answer = rest.create(&id.resource, &id.key, &object, &params).await;
        answer.map_err(|error| failed(rest, &id.resource, error))
    }

    pub(super) async fn patch(&self, id: &ObjectId, patch: &Value) -> Result<Value> {
        let field_manager = self.apply.field_manager();
        let params = PatchParams { dry_run: self.dry_run, field_manager, ..PatchParams::default() };
        let rest = self.apply.rest();
        let answer = rest.patch(&id.resource, &id.key, None, &Patch::Merge(patch), &params).await;
        decode(&answer.map_err(|error| failed(rest, &id.resource, error))?, Verb::Patch, &id.resource)
    }

    /// Deletes the object only if it is still exactly as `live` shows it. False if it was gone already.
    pub(super) async fn delete(&self, id: &ObjectId, live: &Value) -> Result<bool> {
        if self.dry_run {
            return Ok(true);
        }
        let [uid, resource_version] =
            ["uid", "resourceVersion"].map(|field| Some(json::meta(live, field).to_owned()));
        let params = DeleteParams::background().preconditions(Preconditions { uid, resource_version });
        match self.apply.rest().delete(&id.resource, &id.key, &params).await {
            Ok(_) => Ok(true),
            Err(error) if error.is_not_found() => Ok(false),
            Err(error) => Err(failed(self.apply.rest(), &id.resource, error)),
        }
    }

    /// The objects that have the set's label, in one namespace or all.
    pub(super) async fn list(
        &self,
        resource: &ResourceType,
        namespace: Option<&str>,
    ) -> Result<Vec<Arc<dyn CachedObject>>> {
        #[derive(Deserialize)]
        struct Page<'a> {
            #[serde(default)]
            metadata: ListMeta,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }

        let rest = self.apply.rest();
        let mut params =
            ListParams::default().labels(&format!("{HASH_LABEL}={}", self.set.hash)).limit(PAGE_SIZE);
        let mut members = Vec::<Arc<dyn CachedObject>>::new();
        loop {
            let raw = rest
                .list(resource, namespace, &params)
                .await
                .map_err(|error| failed(rest, resource, error))?;
            let page: Page<'_> = decode(&raw, Verb::List, resource)?;
            for item in page.items.unwrap_or_default() {
                let json = RawObject::from(item.get().to_owned());
                let Head { metadata } = decode(&json, Verb::List, resource)?;
                let key = Key::new(metadata.namespace.as_deref(), &metadata.name);
                members.push(Arc::new(Listed { key, metadata, json }));
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(members);
            }
        }
    }
}

#[derive(Deserialize)]
struct Head {
    metadata: Metadata,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: Option<String>,
    uid: String,
    resource_version: String,
}

struct Listed {
    key: Key,
    metadata: Metadata,
    json: RawObject,
}

impl CachedObject for Listed {
    fn key(&self) -> &Key {
        &self.key
    }

    fn uid(&self) -> &str {
        &self.metadata.uid
    }

    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    fn json(&self) -> Result<RawObject, CacheFailure> {
        Ok(self.json.clone())
    }
}
