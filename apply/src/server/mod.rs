//! The requests that one call of `apply` sends to the API server. Nothing here decides what to write.

mod list;
mod own_rights;
mod owner;

use std::ops::Range;

use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions, PropagationPolicy};
pub(crate) use list::{ListedObject, MetadataOnly};
use remuda_rest::{RawObject, ResourceType, Rest, Verb};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::{CachedObject, Error, ObjectId, Result, json, options::Options};

/// Sends the requests of one pass, with its field manager and its dry-run flag.
#[derive(Clone, Copy)]
pub(crate) struct Server<'a> {
    pub rest: &'a Rest,
    /// The connection to the children's cluster with strict field validation, so that unknown fields are refused.
    pub strict_rest: &'a Rest,
    pub options: &'a Options,
    /// Whether writes are dry runs.
    pub dry_run: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Body<'a> {
    Create(&'a RawValue),
    Patch(&'a Value),
}

/// A write that succeeds only if the object still has the version for which the write was chosen.
pub(crate) enum Edit {
    Delete(PropagationPolicy),
    Patch(Value),
}

/// How [`Server::edit`] ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EditResult {
    Done,
    /// The object was not there any more.
    Gone,
    /// The object needed no edit, or another object has taken its name.
    Skipped,
}

/// Yields one item for each retry that a write gets after a conflict.
pub(crate) const RETRIES: Range<usize> = 0..3;

impl Server<'_> {
    /// Sends requests to the owner's cluster, which may differ from the children's.
    pub fn of_owner(self) -> Self {
        Self { rest: self.options.rules.owner_cluster.as_ref().unwrap_or(self.rest), ..self }
    }

    pub fn dry(self) -> Self {
        Self { dry_run: true, ..self }
    }

    /// Reads the object from the API server. `None` if it does not exist.
    pub async fn fetch(self, id: &ObjectId) -> Result<Option<Value>> {
        let found = self.rest.get_opt(&id.resource, &id.key).await;
        let found = found.map_err(|error| self.failed(&id.resource, error))?;
        found.map(|raw| decode(&raw, Verb::Get, &id.resource)).transpose()
    }

    pub async fn send(self, id: &ObjectId, body: Body<'_>) -> Result<RawObject> {
        let dry_run = self.dry_run;
        let field_manager = Some(self.options.field_manager().to_owned());
        let answer = match body {
            Body::Create(object) => {
                self.rest.create(&id.resource, &id.key, &object, &PostParams { dry_run, field_manager }).await
            }
            Body::Patch(patch) => {
                let params = PatchParams { dry_run, field_manager, ..PatchParams::default() };
                self.rest.patch(&id.resource, &id.key, None, &Patch::Merge(patch), &params).await
            }
        };
        answer.map_err(|error| self.failed(&id.resource, error))
    }

    /// Deletes the object only if it still has the UID and resourceVersion of `live`. False if it was gone already.
    pub async fn delete(self, id: &ObjectId, live: &Value, policy: PropagationPolicy) -> Result<bool> {
        if self.dry_run {
            return Ok(true);
        }
        let [uid, resource_version] =
            ["uid", "resourceVersion"].map(|field| Some(json::meta(live, field).to_owned()));
        let params = DeleteParams { propagation_policy: Some(policy), ..DeleteParams::default() };
        let params = params.preconditions(Preconditions { uid, resource_version });
        match self.rest.delete(&id.resource, &id.key, &params).await {
            Ok(_) => Ok(true),
            Err(error) if error.is_not_found() => Ok(false),
            Err(error) => Err(self.failed(&id.resource, error)),
        }
    }

    /// Makes the edit that `choose` returns for `live`. After a conflict, reads the object and calls `choose` again.
    pub async fn edit(
        self,
        id: &ObjectId,
        live: &Value,
        choose: &mut (dyn FnMut(&Value) -> Option<Edit> + Send),
    ) -> Result<EditResult> {
        let mut retries = RETRIES;
        let mut current = None;
        loop {
            let live = current.as_ref().unwrap_or(live);
            let result = match choose(live) {
                None => return Ok(EditResult::Skipped),
                Some(Edit::Delete(policy)) => self.delete(id, live, policy).await,
                Some(Edit::Patch(patch)) => {
                    self.send(id, Body::Patch(&guarded(patch, live))).await.map(|_| true)
                }
            };
            match result {
                Err(error) if error.is_conflict() && retries.next().is_some() => {}
                Err(Error::Request(error)) if error.is_not_found() => return Ok(EditResult::Gone),
                other => return Ok(if other? { EditResult::Done } else { EditResult::Gone }),
            }
            match self.fetch(id).await? {
                Some(now) if json::meta(&now, "uid") == json::meta(live, "uid") => current = Some(now),
                Some(_) => return Ok(EditResult::Skipped),
                None => return Ok(EditResult::Gone),
            }
        }
    }

    /// Converts an error. If the kind is not served, its discovery entry is out of date and is dropped.
    fn failed(self, resource: &ResourceType, error: remuda_rest::Error) -> Error {
        if error.is_not_served() {
            self.rest.forget(&resource.gvk());
        }
        error.into()
    }
}

/// Adds the resourceVersion of `live` to `patch`, so that the patch fails if the object has changed.
pub(crate) fn guarded(mut patch: Value, live: &Value) -> Value {
    json::set(&mut patch, &["metadata"], "resourceVersion", json::meta(live, "resourceVersion"));
    patch
}

/// Turns a 403 into `None`, for a read that apply can do without.
pub(crate) fn unless_forbidden<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Request(error)) if error.is_forbidden() => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn json_of(resource: &ResourceType, object: &dyn CachedObject) -> Result<RawObject> {
    object.json().map_err(|cause| Error::cache(resource, cause))
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(
    raw: &'a RawObject,
    verb: Verb,
    resource: &ResourceType,
) -> Result<T> {
    raw.decode().map_err(|error| remuda_rest::Error::request(verb, resource, None, error.into()).into())
}
