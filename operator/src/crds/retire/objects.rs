//! Lists the objects of a CRD, and makes the API server store each one again, in the present storage version.
//!
//! Only metadata is read and sent, so the rewrite cannot lose a field.

use kube::api::{ListParams, Patch, PatchParams};
use remuda_rest::{
    __private::{Pager, retry_on_conflict},
    Error as ClientError, Key, RawObject, Representation, ResourceType, Rest,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::managed_fields;

/// The server may call a conversion webhook for each item in turn, all within one request's deadline.
const PAGE_SIZE: u32 = 200;

#[derive(Clone, Deserialize)]
pub(super) struct PartialObject {
    metadata: Metadata,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: Option<String>,
    name: String,
    resource_version: String,
    managed_fields: Vec<Value>,
}

pub(super) struct Rewriter<'a> {
    pub rest: &'a Rest,
    pub resource: ResourceType,
    /// The API version to remove from `managedFields`.
    pub retired: String,
    /// Whether any object may still be stored in that version. If not, only objects whose `managedFields` name it are
    /// written.
    pub may_be_stored: bool,
}

impl Rewriter<'_> {
    /// Lists all namespaces. The pages need not be consistent, since an object created meanwhile needs no rewrite.
    pub fn pager(&self) -> Pager<'_> {
        let params = ListParams::default().limit(PAGE_SIZE);
        Pager::new(self.rest, &self.resource, None, params, Representation::Metadata).inconsistent()
    }

    /// Rewrites one object, and returns whether the server stored anything. An object that is gone needs no rewrite.
    ///
    /// A conflict is retried, because the other write has not cleaned `managedFields`.
    pub async fn rewrite(&self, listed: PartialObject) -> Result<bool, ClientError> {
        let key = Key::new(listed.metadata.namespace.as_deref(), &listed.metadata.name);
        let key = &key;
        let mut known = Some(listed);
        let outcome = retry_on_conflict(|| {
            let known = known.take();
            async move {
                let object = match known {
                    Some(object) => object,
                    None => metadata_of(&self.rest.get(&self.resource, key).await?)?,
                };
                self.write(key, &object.metadata).await
            }
        });
        match outcome.await {
            Err(error) if error.is_not_found() => Ok(false),
            other => other,
        }
    }

    async fn write(&self, key: &Key, metadata: &Metadata) -> Result<bool, ClientError> {
        let kept = &self.resource.api().api_version;
        let cleaned = managed_fields::without(&metadata.managed_fields, &self.retired, kept);
        let mut patch = json!({"metadata": {"resourceVersion": metadata.resource_version}});
        match &cleaned {
            Some(entries) => patch["metadata"]["managedFields"] = json!(entries),
            None if self.may_be_stored => {}
            None => return Ok(false),
        }
        let patch = Patch::Merge(patch);
        let params = PatchParams::default();
        let stored = match self.rest.patch(&self.resource, key, None, &patch, &params).await {
            // Admission rules seldom cover `status`. A write to it stores the whole object, but cannot set
            // `managedFields`.
            Err(refusal) if cleaned.is_none() && is_refusal(&refusal) => {
                match self.rest.patch(&self.resource, key, Some("status"), &patch, &params).await {
                    Err(error) if !error.is_conflict() => return Err(refusal),
                    other => other?,
                }
            }
            other => other?,
        };
        Ok(metadata_of(&stored)?.metadata.resource_version != metadata.resource_version)
    }
}

fn metadata_of(object: &RawObject) -> Result<PartialObject, ClientError> {
    object.decode().map_err(|error| ClientError::new("read the server's answer", error.into()))
}

fn is_refusal(error: &ClientError) -> bool {
    error.status().is_some_and(|status| matches!(status.code, 400 | 403 | 422))
}
