//! Reads lists and watches off the connection, one object at a time.

mod brackets;
mod framer;
mod metadata;
mod partial;

use std::{ops::Range, time::Duration};

use framer::{Frame, Framer, LARGEST_OBJECT};
use kube::{
    api::{ListParams, WatchParams},
    core::{ListMeta, Status},
};
pub(crate) use metadata::{only_annotations, without_managed_fields};
pub(crate) use partial::metadata_only;
use remuda_rest::{BodyStream, DecodeError, ErrorKind, Key, Representation, ResourceType, Rest, Result};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use crate::{
    FieldSelector, Selector,
    object::{Head, MetadataOf},
};

/// How often a list is tried in pages whose tokens expire.
const PAGED_TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(200);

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

    /// Reads one page. The selectors in `params` are replaced by ours.
    pub async fn page(
        &self,
        rest: &Rest,
        mut params: ListParams,
        mut item: impl FnMut(&Head<'_>, &[u8]),
    ) -> Result<ListMeta> {
        params.label_selector = self.labels.to_query();
        params.field_selector = self.fields.to_query();
        let body =
            rest.open_list(&self.resource, self.namespace.as_deref(), &params, self.representation).await?;
        let mut objects = Objects { body, framer: Framer::new(true), patience: Some(rest.timeout()) };
        while let Some(range) = objects.next().await? {
            let Frame { json, outline, .. } = objects.framer.frame(range);
            let head = Head::parse(outline).map_err(|error| objects.body.fail(error.into()))?;
            match partial::trimmed(self.representation, &head, json)
                .map_err(|error| objects.body.fail(error.into()))?
            {
                Some(metadata) => item(&head, &metadata),
                None => item(&head, &head.complete(json, self.resource.api())),
            }
            tokio::task::coop::consume_budget().await;
        }
        let envelope = remuda_rest::decode::<MetadataOf<ListMeta>>(objects.framer.envelope());
        Ok(envelope.map_err(|error| objects.body.fail(error.into()))?.metadata)
    }

    /// Reads every page into what `begin` makes, and returns that with the list's version.
    ///
    /// If a page's token has expired, it begins again. After [`PAGED_TRIES`] it asks for the list in one piece.
    pub async fn pages<T>(
        &self,
        rest: &Rest,
        page_size: u32,
        mut begin: impl FnMut() -> T,
        mut item: impl FnMut(&mut T, &Head<'_>, &[u8]),
    ) -> Result<(T, String)> {
        let mut gathered = begin();
        let mut continue_token = None;
        let mut expiries = 0;
        loop {
            let continues = continue_token.is_some();
            let limit = (expiries < PAGED_TRIES).then_some(page_size);
            let params = ListParams { limit, continue_token: continue_token.take(), ..ListParams::default() };
            match self.page(rest, params, |head, json| item(&mut gathered, head, json)).await {
                Ok(page) => {
                    continue_token = page.continue_.filter(|token| !token.is_empty());
                    if continue_token.is_none() {
                        return Ok((gathered, page.resource_version.unwrap_or_default()));
                    }
                }
                Err(error) if error.is_expired() && continues && expiries < PAGED_TRIES => {
                    tracing::debug!(%error, "starting the list again");
                    expiries += 1;
                    sleep(remuda_rest::doubled(FIRST_PAUSE, expiries)).await;
                    gathered = begin();
                }
                Err(error) => return Err(error),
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
        let objects = Objects { body, framer: Framer::new(false), patience: None };
        let mut watch = Watch { objects, representation: self.representation, overdue: Instant::now() };
        watch.allow(Duration::from_secs((seconds + (seconds / 5).max(2)).into()));
        Ok(watch)
    }
}

struct Objects {
    body: BodyStream,
    framer: Framer,
    /// For a list, how long each piece may take, however long the whole does.
    patience: Option<Duration>,
}

impl Objects {
    async fn next(&mut self) -> Result<Option<Range<usize>>> {
        let broken = |why: String| ErrorKind::Connection(why);
        loop {
            if let Some(range) = self.framer.advance() {
                return Ok(Some(range));
            }
            match self.patience {
                Some(patience) => self.body.allow(patience),
                None => self.framer.relax(),
            }
            match self.body.chunk().await? {
                Some(chunk) if self.framer.feed(&chunk) => {}
                Some(_) => {
                    return Err(self
                        .body
                        .fail(broken(format!("an object is over {} MiB", LARGEST_OBJECT >> 20))));
                }
                None if self.framer.is_between_values() => return Ok(None),
                None => {
                    return Err(self
                        .body
                        .fail(broken("the answer ended in the middle of an object".to_owned())));
                }
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

pub(crate) struct Watch {
    objects: Objects,
    representation: Representation,
    /// When it must have ended.
    overdue: Instant,
}

impl Watch {
    /// Whether it fails by itself if its connection goes silent.
    pub fn is_pinged(&self) -> bool {
        self.objects.body.is_pinged()
    }

    /// Makes the next event due within `silence`.
    pub fn expect_within(&mut self, silence: Duration) {
        self.objects.body.allow(silence.min(self.overdue.saturating_duration_since(Instant::now())));
    }

    /// Whether a proxy still holds back the headers.
    pub fn is_held(&self) -> bool {
        self.objects.body.is_held()
    }

    /// Gives the watch `allowed` from now to end.
    pub fn allow(&mut self, allowed: Duration) {
        self.overdue = Instant::now() + allowed;
        self.objects.body.allow(allowed);
    }

    /// Hands the next event to `take`. An error event comes back as an error. Safe to cancel.
    pub async fn next<T>(
        &mut self,
        take: impl FnOnce(EventType, &Head<'_>, &[u8]) -> T,
    ) -> Result<Option<T>> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: EventType,
            #[serde(borrow)]
            object: Head<'a>,
        }
        let Some(range) = self.objects.next().await? else { return Ok(None) };
        let Frame { outline, inner: json, .. } = self.objects.framer.frame(range);
        let body = &self.objects.body;
        let undecodable = |error: DecodeError| body.fail(error.into());
        let event: Event<'_> = remuda_rest::decode(outline).map_err(undecodable)?;
        if event.r#type == EventType::Error {
            let status: Status = remuda_rest::decode(json).map_err(undecodable)?;
            return Err(body.fail(ErrorKind::Refused(status.boxed())));
        }
        let metadata = partial::trimmed(self.representation, &event.object, json).map_err(undecodable)?;
        Ok(Some(take(event.r#type, &event.object, metadata.as_deref().unwrap_or(json))))
    }
}
