//! [`Query`]: lists or watches a set of objects, and passes each to the caller as JSON with its parsed metadata.

use std::time::Duration;

use kube::{
    api::{ListParams, WatchParams},
    core::ListMeta,
};
use remuda_rest::{
    __private::{EventType, Frame, PageEnd, Pager, WatchEvents},
    DecodeError, Key, Representation, ResourceType, Rest, Result,
};
use serde_json::value::RawValue;
use tokio::time::Instant;

use crate::{
    FieldSelector, Selector,
    support::{Head, MetadataOf},
};

/// A set of objects on the server, and whether to fetch them whole or only their metadata.
#[derive(Debug, Clone)]
pub(crate) struct Query {
    pub resource: ResourceType,
    pub namespace: Option<String>,
    pub labels: Selector,
    pub fields: FieldSelector,
    pub representation: Representation,
}

impl Query {
    /// The metadata of all the objects in one namespace, or in all.
    pub fn metadata(resource: &ResourceType, namespace: Option<&str>) -> Self {
        Self {
            resource: resource.clone(),
            namespace: namespace.map(str::to_owned),
            labels: Selector::everything(),
            fields: FieldSelector::everything(),
            representation: Representation::Metadata,
        }
    }

    /// The metadata of one object. It is fetched with a list, which needs no `get` permission and returns a
    /// resourceVersion.
    pub fn of(resource: &ResourceType, key: &Key) -> Self {
        Self {
            fields: FieldSelector::everything().named(key.name()),
            ..Self::metadata(resource, key.namespace())
        }
    }

    /// The same query, changed so that the server reads only one object for a page of one. A selector on the name stays,
    /// because RBAC may allow only that name.
    pub fn cheapest(self) -> Self {
        let fields = self.fields.only_names();
        Self { labels: Selector::everything(), fields, representation: Representation::Metadata, ..self }
    }

    /// The UID of the object under `key` on the server, if there is one.
    pub async fn live_uid(rest: &Rest, resource: &ResourceType, key: &Key) -> Result<Option<String>> {
        let mut uid = None;
        let found = |head: &Head<'_>, _: &[u8]| {
            if head.key() == *key {
                uid = Some(head.uid().to_owned());
            }
        };
        Self::of(resource, key).page(rest, ListParams::default(), found).await?;
        Ok(uid)
    }

    fn pager<'a>(&'a self, rest: &'a Rest, mut params: ListParams) -> Pager<'a> {
        params.label_selector = self.labels.to_query();
        params.field_selector = self.fields.to_query();
        Pager::new(rest, &self.resource, self.namespace.as_deref(), params, self.representation)
    }

    fn read_item(&self, frame: &Frame<'_>, item: impl FnOnce(&Head<'_>, &[u8])) -> Result<(), DecodeError> {
        let head = Head::parse(frame.outline)?;
        match trimmed(self.representation, &head, frame.json)? {
            Some(metadata) => item(&head, &metadata),
            None => item(&head, &head.complete(frame.json, self.resource.api())),
        }
        Ok(())
    }

    /// Reads one page. The selectors in `params` are replaced by ours.
    pub async fn page(
        &self,
        rest: &Rest,
        params: ListParams,
        mut item: impl FnMut(&Head<'_>, &[u8]),
    ) -> Result<ListMeta> {
        self.pager(rest, params).read_page(|frame| self.read_item(&frame, &mut item)).await
    }

    /// Reads every page into what `begin` makes, and returns that with the list's version.
    pub async fn pages<T>(
        &self,
        rest: &Rest,
        page_size: u32,
        mut begin: impl FnMut() -> T,
        mut item: impl FnMut(&mut T, &Head<'_>, &[u8]),
    ) -> Result<(T, String)> {
        let mut gathered = begin();
        let mut pager = self.pager(rest, ListParams::default().limit(page_size));
        loop {
            let page =
                pager.next_page(|frame| self.read_item(&frame, |head, json| item(&mut gathered, head, json)));
            match page.await? {
                PageEnd::More(_) => {}
                PageEnd::Last(page) => return Ok((gathered, page.resource_version.unwrap_or_default())),
                PageEnd::Restarted => gathered = begin(),
            }
        }
    }

    /// Watches from `version`. The server is asked to end the watch after `lifetime`. A watch that lasts a fifth
    /// longer, and at least 2 s longer, has lost its connection and fails.
    pub async fn watch(&self, rest: &Rest, version: &str, lifetime: Duration) -> Result<Watch> {
        let seconds = u32::try_from(lifetime.as_secs()).unwrap_or(u32::MAX).clamp(1, 43_200);
        let params = WatchParams {
            label_selector: self.labels.to_query(),
            field_selector: self.fields.to_query(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let body = rest
            .open_watch(&self.resource, self.namespace.as_deref(), &params, version, self.representation)
            .await?;
        let events = WatchEvents::new(body);
        let mut watch = Watch { events, representation: self.representation, overdue: Instant::now() };
        watch.allow(Duration::from_secs((seconds + (seconds / 5).max(2)).into()));
        Ok(watch)
    }
}

pub(crate) struct Watch {
    events: WatchEvents,
    representation: Representation,
    /// When the watch must have ended.
    overdue: Instant,
}

impl Watch {
    /// Whether HTTP/2 pings cover the watch, so that it fails by itself if its connection dies.
    pub fn is_pinged(&self) -> bool {
        self.events.body().is_pinged()
    }

    /// Makes the watch fail unless its next event arrives within `silence`.
    pub fn expect_within(&mut self, silence: Duration) {
        self.events.body_mut().allow(silence.min(self.overdue.saturating_duration_since(Instant::now())));
    }

    /// Whether a proxy still holds back the headers.
    pub fn is_held(&self) -> bool {
        self.events.body().is_held()
    }

    /// Gives the watch `allowed` from now to end.
    pub fn allow(&mut self, allowed: Duration) {
        self.overdue = Instant::now() + allowed;
        self.events.body_mut().allow(allowed);
    }

    /// Hands the next event to `take`. An error event comes back as an error. Safe to cancel.
    pub async fn next<T>(
        &mut self,
        take: impl FnOnce(EventType, &Head<'_>, &[u8]) -> T,
    ) -> Result<Option<T>> {
        let Some(event) = self.events.next::<Head<'_>>().await? else { return Ok(None) };
        match trimmed(self.representation, &event.outline, event.json) {
            Ok(metadata) => {
                Ok(Some(take(event.r#type, &event.outline, metadata.as_deref().unwrap_or(event.json))))
            }
            Err(error) => {
                drop(event);
                Err(self.events.body().fail(error.into()))
            }
        }
    }
}

const KIND: &str = "PartialObjectMetadata";

/// The object as the server would give it to a request for metadata.
pub(crate) fn metadata_only(json: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let MetadataOf::<Option<&RawValue>> { metadata } = remuda_rest::decode(json)?;
    let metadata = metadata.map_or("{}", RawValue::get);
    Ok(format!(r#"{{"kind":"{KIND}","apiVersion":"meta.k8s.io/v1","metadata":{metadata}}}"#).into_bytes())
}

/// The object's metadata, if only metadata was `wanted` and the server sent the whole object. Otherwise `None`.
fn trimmed(wanted: Representation, head: &Head<'_>, json: &[u8]) -> Result<Option<Vec<u8>>, DecodeError> {
    let is_too_much =
        wanted == Representation::Metadata && head.kind.as_ref().is_none_or(|kind| kind.0 != KIND);
    is_too_much.then(|| metadata_only(json)).transpose()
}
