//! Reads lists and watches off the connection, one object at a time.

mod partial;

use std::time::Duration;

use kube::{
    api::{ListParams, WatchParams},
    core::ListMeta,
};
pub(crate) use partial::metadata_only;
use remuda_rest::__private::EventType;
use remuda_rest::{
    __private::{Frame, PageEnd, Pager, WatchEvents},
    DecodeError, Key, Representation, ResourceType, Rest, Result,
};
use tokio::time::Instant;

use crate::{FieldSelector, Selector, support::Head};

/// A set of objects on the server, and how much of each we want.
#[derive(Debug, Clone)]
pub(crate) struct Query {
    pub resource: ResourceType,
    pub namespace: Option<String>,
    pub labels: Selector,
    pub fields: FieldSelector,
    pub representation: Representation,
}

impl Query {
    /// The metadata of one object, asked for by a list: that needs no `get` permission, and tells its own version.
    pub fn of(resource: &ResourceType, key: &Key) -> Self {
        Self {
            resource: resource.clone(),
            namespace: key.namespace().map(str::to_owned),
            labels: Selector::everything(),
            fields: FieldSelector::everything().named(key.name()),
            representation: Representation::Metadata,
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
        match partial::trimmed(self.representation, &head, frame.json)? {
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

    /// Watches from `version`. The server is asked to end the watch after `lifetime`, and one that outlives that by a
    /// fifth, or by 2 s if that is more, has lost its connection.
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
    /// When it must have ended.
    overdue: Instant,
}

impl Watch {
    /// Whether it fails by itself if its connection goes silent.
    pub fn is_pinged(&self) -> bool {
        self.events.body().is_pinged()
    }

    /// Makes the next event due within `silence`.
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
        match partial::trimmed(self.representation, &event.outline, event.json) {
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
