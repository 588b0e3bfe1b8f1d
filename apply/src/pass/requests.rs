//! The requests of a pass.

use std::sync::Arc;

use kube::{
    api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions},
    core::ListMeta,
};
use remuda_rest::{Key, RawObject, Representation, ResourceType, Rest, Verb};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::Pass;
use crate::{CacheFailure, CachedObject, Error, ObjectId, Result, json};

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

pub(super) fn failed(rest: &Rest, resource: &ResourceType, error: remuda_rest::Error) -> Error {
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

    /// Patches apply's own marks, which the server knows all about.
    pub(super) async fn patch(&self, id: &ObjectId, patch: &Value) -> Result<Value> {
        self.patch_in(self.apply.rest(), id, patch).await
    }

    pub(super) async fn patch_in(&self, rest: &Rest, id: &ObjectId, patch: &Value) -> Result<Value> {
        let field_manager = self.apply.field_manager();
        let params = PatchParams { dry_run: self.dry_run, field_manager, ..PatchParams::default() };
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
        let mut items = Vec::new();
        let mut keep = |item| items.push(item);
        each_listed(
            self.apply.rest(),
            resource,
            namespace,
            &self.selector(),
            Representation::Whole,
            &mut keep,
        )
        .await?;
        let listed = items.into_iter().map(|json| {
            let Head { metadata } = decode(&json, Verb::List, resource)?;
            let key = Key::new(metadata.namespace.as_deref(), &metadata.name);
            Ok(Arc::new(Listed { key, metadata, json }) as _)
        });
        listed.collect()
    }
}

/// Calls `each` for every object that `selector` finds. One may come twice.
pub(super) async fn each_listed(
    rest: &Rest,
    resource: &ResourceType,
    namespace: Option<&str>,
    selector: &str,
    representation: Representation,
    each: &mut (dyn FnMut(RawObject) + Send),
) -> Result<()> {
    let mut params = ListParams::default().labels(selector).limit(PAGE_SIZE);
    loop {
        let page = match read_page(rest, resource, namespace, &params, representation).await {
            // A list that outlasts its token once is likely to do so again.
            Err(error) if error.is_expired() && params.continue_token.is_some() => {
                params = ListParams::default().labels(selector);
                continue;
            }
            other => other.map_err(|error| failed(rest, resource, error))?,
        };
        page.items.into_iter().flatten().for_each(|item| each(Box::<str>::from(item).into_string().into()));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// Whether `selector` may find anything.
pub(super) async fn has_any(
    rest: &Rest,
    resource: &ResourceType,
    namespace: Option<&str>,
    selector: &str,
) -> remuda_rest::Result<bool> {
    let params = ListParams::default().labels(selector).limit(1);
    let page = read_page(rest, resource, namespace, &params, Representation::Metadata).await?;
    Ok(page.items.is_some_and(|items| !items.is_empty())
        || page.metadata.continue_.is_some_and(|token| !token.is_empty()))
}

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    metadata: ListMeta,
    items: Option<Vec<Box<RawValue>>>,
}

async fn read_page(
    rest: &Rest,
    resource: &ResourceType,
    namespace: Option<&str>,
    params: &ListParams,
    representation: Representation,
) -> remuda_rest::Result<Page> {
    let mut body = rest.open_list(resource, namespace, params, representation).await?;
    let mut json = Vec::new();
    while let Some(chunk) = body.chunk().await? {
        json.extend_from_slice(&chunk);
    }
    remuda_rest::decode(&json).map_err(|error| body.fail(error.into()))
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
