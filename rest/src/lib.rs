//! The one way in which Remuda talks to the API server.
//!
//! [`Rest`] wraps a [`kube::Client`] and adds what an unattended process needs: a deadline on every call,
//! retries only where repeating is safe, an optional rate limit, and [`Error`]s that name the action and
//! hold no Secret value. It reports each write to an observer, which is how caches show our own
//! writes at once.

mod agent;
mod body;
mod connection;
mod denial;
mod discovery;
mod error;
mod field_path;
mod groups;
mod impersonation;
mod inline;
mod key;
mod kubeconfig;
mod limiter;
#[cfg(feature = "ring")]
mod link;
mod observer;
mod proxy;
mod raw;
mod redact;
mod refusal;
mod resource;
mod retry;
mod transport;
mod verbs;
mod warning;

#[doc(hidden)]
pub use agent::program_name;
pub use body::BodyStream;
pub use denial::DeniedBy;
pub use error::{Error, ErrorKind, Result};
pub use groups::is_built_in_group;
pub use impersonation::Impersonation;
pub use inline::{InvalidKubeconfig, inline_config};
pub use key::{Key, ParseKeyError};
pub use limiter::RateLimit;
#[doc(hidden)]
pub use observer::{Exchange, RequestObserver, Write, WriteKind, WriteObserver};
pub use raw::{DecodeError, RawObject, decode, decode_object};
pub use resource::{ResourceType, Scope, Verb};
#[doc(hidden)]
pub use retry::{doubled, retry_on_conflict};
pub use transport::{Rest, describe_chain};
pub use verbs::Representation;
