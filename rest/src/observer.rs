//! The hooks through which other crates observe a client's requests: caches learn of its writes, and metrics and
//! explanations of every request.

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
    /// The server's response.
    pub answer: &'a RawObject,
}

/// What a [`Write`] did, which decides what its response holds.
#[derive(Debug, Clone, Copy)]
pub enum WriteKind<'a> {
    /// A create, update or patch. The response is the object.
    Object,
    /// An update or patch of the status. The response is the object.
    Status,
    /// A write to another subresource of this object. The response is of another kind, such as `Scale`.
    Subresource(&'a Key),
    /// A delete of this object. The response is the object or a `Status`.
    Delete(&'a Key),
    /// A delete of many objects. The response lists them.
    DeleteCollection,
}

/// Is told the result of each write before the caller gets it.
#[async_trait]
pub trait WriteObserver: Send + Sync {
    /// Called before a write is sent. The returned guard is dropped when the write has failed, or
    /// [`wrote`](Self::wrote) is done.
    fn writing(&self, _: &ResourceType, _: Option<&Key>, _: WriteKind<'_>) -> Option<Box<dyn Send>> {
        None
    }

    /// Called after a write has succeeded. The caller waits for this.
    async fn wrote(&self, write: Write<'_>);
}

/// Is told of each attempt of a request, for metrics and explanations.
pub trait RequestObserver: Send + Sync {
    /// `resource` is `None` for discovery, and `code` if no response came. `took` is the time until the response's
    /// headers.
    fn requested(&self, verb: Verb, resource: Option<&ResourceType>, code: Option<u16>, took: Duration);

    /// Called after [`requested`](Self::requested) for a request about a kind, in the task that made the request.
    fn exchanged(&self, _: &Exchange<'_>) {}
}

/// One request about a kind, and the HTTP status code of its response.
#[derive(Debug)]
pub struct Exchange<'a> {
    /// The request's verb.
    pub verb: Verb,
    /// The kind.
    pub resource: &'a ResourceType,
    /// The object, unless the request was about a collection.
    pub key: Option<&'a Key>,
    /// `None` if no response came.
    pub code: Option<u16>,
    pub(crate) uri: &'a http::Uri,
}

impl Exchange<'_> {
    /// The subresource, which follows the object's name in the path.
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
