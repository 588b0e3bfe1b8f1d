//! The crate's errors, and how a panic in a user's code becomes one.

mod handler;
mod panic;

use std::{fmt, time::Duration};

pub(crate) use handler::Verdict;
pub use handler::{HandlerError, Skip, StatusError};
pub(crate) use panic::guarded_async;
pub(crate) use panic::{Panicked, guarded};
use remuda_rest::{DecodeError, Key, ResourceType};

use crate::ClientError;

/// Why a cache cannot answer.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// The first list is not in yet.
    #[error("the cache of {resource} is not filled: {}", if *.started { "waiting for the API server's first list" } else { "start the factory" })]
    NotFilled {
        /// The kind.
        resource: ResourceType,
        /// Whether the factory was started.
        started: bool,
    },
    /// Listing or watching fails. It is retried.
    #[error("the cache of {resource} is not ready: {cause}")]
    Failing {
        /// The kind.
        resource: ResourceType,
        /// The last failure.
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
    NotWatched {
        /// The kind.
        resource: ResourceType,
        /// The namespace asked for.
        namespace: String,
    },
    /// The namespace has left the scope since the run began. That is no failure of the key.
    #[error("the cache of {resource} no longer watches namespace {namespace:?}, which has left the scope")]
    LeftScope {
        /// The kind.
        resource: ResourceType,
        /// The namespace asked for.
        namespace: String,
    },
    /// The answer would, or might, hold an object that does not fit the Rust type.
    #[error(
        "cannot read {resource} {key}: {cause}; fix the object or the type, or use skipping_undecodable()"
    )]
    Undecodable {
        /// The kind.
        resource: ResourceType,
        /// The object.
        key: Key,
        /// The field at fault.
        cause: DecodeError,
    },
    /// No index has that name.
    #[error("the cache of {resource} has no index {index:?}; add it with add_indexer")]
    UnknownIndex {
        /// The kind.
        resource: ResourceType,
        /// The name asked for.
        index: String,
    },
    /// An index already has that name.
    #[error("the cache of {resource} already has an index {index:?}; choose another name")]
    RepeatedIndex {
        /// The kind.
        resource: ResourceType,
        /// The name that is taken.
        index: String,
    },
}

/// A handler that passed its deadline.
#[derive(Debug, thiserror::Error)]
#[error("cancelled at its deadline of {0:?}")]
pub(crate) struct Overdue(pub Duration);

/// The caches that are not filled or not watching, each with the reason.
#[derive(Debug, Clone)]
pub struct NotReady(pub Vec<CacheError>);

impl fmt::Display for NotReady {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for NotReady {}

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
    /// These handlers did not end in time, and were cancelled.
    #[error("cancelled what was still running after {grace:?}: {}", .running.join(", "))]
    GraceExceeded {
        /// The grace period.
        grace: Duration,
        /// Each as kind and key.
        running: Vec<String>,
    },
}
