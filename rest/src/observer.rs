use std::time::Duration;

use async_trait::async_trait;

use crate::{Key, RawObject, ResourceType, Verb};

/// A write that the server accepted. Dry runs are not reported.
#[derive(Debug)]
pub struct Write<'a> {
    /// The kind written to.
    pub resource: &'a ResourceType,
    /// What was done.
    pub kind: WriteKind<'a>,
    /// The server's answer.
    pub answer: &'a RawObject,
}

/// What a [`Write`] did, and so what its answer holds.
#[derive(Debug, Clone, Copy)]
pub enum WriteKind<'a> {
    /// A create, update or patch. The answer is the object.
    Object,
    /// An update or patch of the status. The answer is the object.
    Status,
    /// A write to another subresource of this object. The answer is of some other kind.
    Subresource(&'a Key),
    /// A delete of this object. The answer is the object or a `Status`.
    Delete(&'a Key),
    /// A delete of many objects. The answer lists them.
    DeleteCollection,
}

/// Hears of each write before the writer does.
#[async_trait]
pub trait WriteObserver: Send + Sync {
    /// A write is about to be sent. What this returns is dropped when it has failed, or [`wrote`](Self::wrote) is done.
    fn writing(&self, _: &ResourceType, _: Option<&Key>, _: WriteKind<'_>) -> Option<Box<dyn Send>> {
        None
    }

    /// The write's call returns once this does.
    async fn wrote(&self, write: Write<'_>);
}

/// Hears of each request, for metrics.
pub trait RequestObserver: Send + Sync {
    /// `resource` is absent for discovery, and `code` when no answer came. `took` ends with the headers.
    fn requested(&self, verb: Verb, resource: Option<&ResourceType>, code: Option<u16>, took: Duration);

    /// The same request with its object, if it was about a kind. It is told in the task that made it.
    fn exchanged(&self, _: &Exchange<'_>) {}
}

/// One request about a kind, and its answer's code.
#[derive(Debug)]
pub struct Exchange<'a> {
    /// What was asked.
    pub verb: Verb,
    /// The kind.
    pub resource: &'a ResourceType,
    /// The object, unless it was about a collection.
    pub key: Option<&'a Key>,
    /// Absent when no answer came.
    pub code: Option<u16>,
    pub(crate) uri: &'a http::Uri,
}

impl Exchange<'_> {
    /// What follows the object's name in the path.
    pub fn subresource(&self) -> Option<&str> {
        let group = if self.resource.api().group.is_empty() { 2 } else { 3 };
        let namespace = if self.key?.namespace().is_some() { 2 } else { 0 };
        self.uri.path().trim_start_matches('/').split('/').nth(group + namespace + 2)
    }

    /// Whether the server was told to store nothing.
    pub fn is_dry_run(&self) -> bool {
        self.uri.query().is_some_and(|query| query.split('&').any(|pair| pair.starts_with("dryRun=")))
    }
}
