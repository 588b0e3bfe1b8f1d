//! The paginated list requests that apply makes for kinds that have no cache.

use kube::{api::ListParams, core::ObjectMeta};
use remuda_rest::{
    __private::{PageEnd, Pager},
    Key, RawObject, Representation, ResourceType, Verb,
};
use serde::Deserialize;
use serde_json::Value;

use super::{Server, decode};
use crate::{CacheFailure, CachedObject, Result};

const PAGE_SIZE: u32 = 500;

/// An object of which only the metadata is read.
#[derive(Deserialize)]
pub(crate) struct MetadataOnly {
    pub metadata: ObjectMeta,
}

impl Server<'_> {
    /// The objects that match `selection`, in one namespace or all. An object may appear twice, because the list starts
    /// over if its continue token expires.
    pub async fn list(
        self,
        resource: &ResourceType,
        namespace: Option<&str>,
        selection: ListParams,
    ) -> Result<Vec<RawObject>> {
        let mut items = Vec::new();
        let mut collect = |item| {
            items.push(item);
            None::<()>
        };
        self.each(resource, namespace, selection, Representation::Whole, &mut collect).await?;
        Ok(items)
    }

    /// Lists only metadata, and returns the first `Some` that `test` gives for an object.
    pub async fn find<T: Send>(
        self,
        resource: &ResourceType,
        namespace: Option<&str>,
        selection: ListParams,
        mut test: impl FnMut(&Value) -> Option<T> + Send,
    ) -> Result<Option<T>> {
        let mut look = |item| decode(&item, Verb::List, resource).map(|object| test(&object)).transpose();
        self.each(resource, namespace, selection, Representation::Metadata, &mut look).await?.transpose()
    }

    /// Calls `each` for every object until it returns `Some`, page by page, so that the whole list is never in memory.
    pub async fn each<T: Send>(
        self,
        resource: &ResourceType,
        namespace: Option<&str>,
        selection: ListParams,
        form: Representation,
        each: &mut (dyn FnMut(RawObject) -> Option<T> + Send),
    ) -> Result<Option<T>> {
        let mut pager = Pager::new(self.rest, resource, namespace, selection.limit(PAGE_SIZE), form);
        let mut found = None;
        loop {
            let page = pager.next_page(|item| {
                found = found.take().or_else(|| each(item.json.to_vec().into()));
                Ok(())
            });
            let end = page.await.map_err(|error| self.failed(resource, error))?;
            if found.is_some() || matches!(end, PageEnd::Last(_)) {
                return Ok(found);
            }
        }
    }

    /// Whether the label selector may match any object. It asks for one object only.
    pub async fn has_any(
        self,
        resource: &ResourceType,
        namespace: Option<&str>,
        labels: &str,
    ) -> remuda_rest::Result<bool> {
        let params = ListParams::default().labels(labels).limit(1);
        let mut pager = Pager::new(self.rest, resource, namespace, params, Representation::Metadata);
        let mut found = false;
        let page = pager.next_page(|_| {
            found = true;
            Ok(())
        });
        Ok(matches!(page.await?, PageEnd::More(_)) || found)
    }
}

/// A listed object, wrapped so that a pass can treat it like a cached one.
pub(crate) struct ListedObject {
    key: Key,
    uid: String,
    version: String,
    json: RawObject,
}

impl ListedObject {
    pub fn new(resource: &ResourceType, json: RawObject) -> Result<Self> {
        let MetadataOnly { metadata } = decode(&json, Verb::List, resource)?;
        Ok(Self {
            key: Key::new(metadata.namespace.as_deref(), metadata.name.as_deref().unwrap_or_default()),
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            json,
        })
    }
}

impl CachedObject for ListedObject {
    fn key(&self) -> &Key {
        &self.key
    }

    fn uid(&self) -> &str {
        &self.uid
    }

    fn resource_version(&self) -> &str {
        &self.version
    }

    fn json(&self) -> Result<RawObject, CacheFailure> {
        Ok(self.json.clone())
    }
}
