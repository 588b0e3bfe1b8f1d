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
mod names;
mod observer;
mod proxy;
mod raw;
mod redact;
mod refusal;
mod resource;
mod retry;
#[allow(missing_docs, reason = "only `__private` exports it")]
mod stream;
mod transport;
mod verbs;
mod warning;

pub use body::BodyStream;
pub use denial::DeniedBy;
pub use error::{Error, ErrorKind, Result};
pub use groups::is_built_in_group;
pub use impersonation::Impersonation;
pub use inline::{InvalidKubeconfig, inline_config};
pub use key::{Key, ParseKeyError};
pub use limiter::RateLimit;
pub use raw::{DecodeError, RawObject, decode, decode_object};
pub use resource::{ResourceType, Scope, Verb};
pub use transport::{Rest, describe_chain};
pub use verbs::Representation;

/// For Remuda's other crates only. Any release may change it.
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        agent::program_name,
        denial::{ExceededQuota, exceeded_quota, is_allocation_failure},
        names::{is_dns_label, is_dns_subdomain},
        observer::{Exchange, RequestObserver, Write, WriteKind, WriteObserver},
        resource::is_typed,
        retry::{doubled, retry_on_conflict},
        stream::{
            EventType, Frame, PageEnd, Pager, RawEvent, WatchEvents, only_annotations, without_managed_fields,
        },
        transport::RestInternals,
    };
}
