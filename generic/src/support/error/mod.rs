//! The crate's errors, and how a panic in a user's code becomes one.

mod handler;

use futures::FutureExt;
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

pub(crate) use handler::Verdict;
pub use handler::{HandlerError, Skip, StatusError};
use remuda_rest::{DecodeError, Key, ResourceType};

use crate::ClientError;

/// Why a cache cannot answer.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields hold")]
pub enum CacheError {
    /// The first list is not in yet.
    #[error("the cache of {resource} is not filled: {}", if *.started { "waiting for the API server's first list" } else { "start the factory" })]
    NotFilled { resource: ResourceType, started: bool },
    /// Listing or watching fails. It is retried.
    #[error("the cache of {resource} is not ready: {cause}")]
    Failing {
        resource: ResourceType,
        #[source]
        cause: ClientError,
    },
    /// The factory has shut down or was dropped, or the last [`WatchedKind`](crate::WatchedKind) of the kind was.
    #[error(
        "the cache of {0} has stopped, since its factory was shut down or dropped, or its watch has ended"
    )]
    Stopped(ResourceType),
    /// The factory has shut down, and has no cache to name.
    #[error("the factory has stopped, since it was shut down or dropped")]
    FactoryStopped,
    /// The options name an empty list of namespaces.
    #[error(
        "the cache of {0} would watch nothing, since its list of namespaces is empty; name one, or use all_namespaces()"
    )]
    NoNamespaces(ResourceType),
    /// The namespace is empty, or the kind has none.
    #[error(
        "cannot read the cache of {0} with that namespace: name one for a namespaced kind only, or list with None"
    )]
    Scope(ResourceType),
    /// The cache does not watch that namespace, and so cannot know.
    #[error(
        "the cache of {resource} does not watch namespace {namespace:?}; bring it into the scope, or ask the client"
    )]
    NotWatched { resource: ResourceType, namespace: String },
    /// The namespace has left the scope since the run began. This does not count as a failure of the key.
    #[error("the cache of {resource} no longer watches namespace {namespace:?}, which has left the scope")]
    LeftScope { resource: ResourceType, namespace: String },
    /// The answer would, or might, hold an object that does not fit the Rust type.
    #[error(
        "cannot read {resource} {key}: {cause}; fix the object or the type, or use skipping_undecodable()"
    )]
    Undecodable { resource: ResourceType, key: Key, cause: DecodeError },
    /// No index has that name.
    #[error("the cache of {resource} has no index {index:?}; add it with add_indexer")]
    UnknownIndex { resource: ResourceType, index: String },
    /// An index already has that name.
    #[error("the cache of {resource} already has an index {index:?}; choose another name")]
    RepeatedIndex { resource: ResourceType, index: String },
}

/// A handler that passed its deadline.
#[derive(Debug, thiserror::Error)]
#[error("cancelled at its deadline of {0:?}")]
pub(crate) struct Overdue(pub Duration);

/// The caches that are not filled or not watching, each with the reason.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
pub struct NotReady(pub Vec<CacheError>);

/// A remove handler's name that makes no valid finalizer.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "cannot register the remove handler {0:?}: the name goes into a finalizer, so use up to 63 letters, digits, '-', \
     '_' or '.', starting and ending with a letter or digit"
)]
pub struct InvalidHandlerName(pub String);

/// A name that no namespace can have.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "cannot watch the namespace {0:?}: use 1 to 63 lower-case letters, digits or '-', starting and ending with a letter \
     or digit"
)]
pub struct InvalidNamespace(pub String);

/// Why a factory's run did not end cleanly.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// A factory runs once.
    #[error("cannot run the factory: it is running or has run; build a new one")]
    AlreadyRan,
    /// The factory came from [`FactoryBuilder::for_preview`](crate::FactoryBuilder::for_preview).
    #[error("cannot run the factory: it was built for a preview")]
    BuiltForPreview,
    /// These handlers did not end in time, and were cancelled.
    #[error("cancelled what was still running after {grace:?}: {}", .running.join(", "))]
    GraceExceeded {
        /// The grace period.
        grace: Duration,
        /// Each as kind and key.
        running: Vec<String>,
    },
}

/// The panic's own message may quote anything, so it is left to the panic hook and kept out of logs and conditions.
#[derive(Debug, thiserror::Error)]
#[error("panicked; the panic's message is on standard error")]
pub(crate) struct Panicked;

/// Calls a user's function, and makes a panic an error.
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T, HandlerError>) -> Result<T, HandlerError> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|_| Panicked)?
}

/// [`guarded`] for a function that returns a future.
pub(crate) async fn guarded_async<T, E, Fut>(call: impl FnOnce() -> Fut) -> Result<T, E>
where
    E: From<HandlerError>,
    Fut: Future<Output = Result<T, E>>,
{
    AssertUnwindSafe(async { call().await }).catch_unwind().await.map_err(|_| HandlerError::from(Panicked))?
}
