//! Lists.

use std::ops::ControlFlow;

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
pub(crate) struct Head {
    pub metadata: ObjectMeta,
}

impl Server<'_> {
    /// The objects that `selection` finds, in one namespace or all. One may come twice.
    pub async fn list(
        self,
        resource: &ResourceType,
        namespace: Option<&str>,
        selection: ListParams,
    ) -> Result<Vec<RawObject>> {
        let mut items = Vec::new();
        let mut collect = |item| {
            items.push(item);
            ControlFlow::Continue(())
        };
        self.each(resource, namespace, selection, Representation::Whole, &mut collect).await?;
        Ok(items)
    }

    /// The first answer that `judge` gives for an object's metadata.
    pub async fn find<T: Send>(
        self,
        resource: &ResourceType,
        namespace: Option<&str>,
        selection: ListParams,
        judge: &mut (dyn FnMut(&Value) -> Option<T> + Send),
    ) -> Result<Option<T>> {
        let mut found = Ok(None);
        let mut look = |item| {
            found = decode(&item, Verb::List, resource).map(|object| judge(&object));
            if matches!(found, Ok(None)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        self.each(resource, namespace, selection, Representation::Metadata, &mut look).await?;
        found
    }

    /// Goes through a list without holding it all.
    pub async fn each(
        self,
        resource: &ResourceType,
        namespace: Option<&str>,
        selection: ListParams,
        representation: Representation,
        each: &mut (dyn FnMut(RawObject) -> ControlFlow<()> + Send),
    ) -> Result<()> {
        let mut pager =
            Pager::new(self.rest, resource, namespace, selection.limit(PAGE_SIZE), representation);
        let mut flow = ControlFlow::Continue(());
        loop {
            let page = pager.next_page(|item| {
                if flow.is_continue() {
                    flow = each(item.json.to_vec().into());
                }
                Ok(())
            });
            let end = page.await.map_err(|error| self.failed(resource, error))?;
            if flow.is_break() || matches!(end, PageEnd::Last(_)) {
                return Ok(());
            }
        }
    }

    /// Whether the label selector may find anything.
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

/// An object from a list, in the shape of one from a cache.
pub(crate) struct Listed {
    key: Key,
    uid: String,
    version: String,
    json: RawObject,
}

impl Listed {
    pub fn new(resource: &ResourceType, json: RawObject) -> Result<Self> {
        let Head { metadata } = decode(&json, Verb::List, resource)?;
        Ok(Self {
            key: Key::new(metadata.namespace.as_deref(), metadata.name.as_deref().unwrap_or_default()),
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            json,
        })
    }
}

impl CachedObject for Listed {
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
