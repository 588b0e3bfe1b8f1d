//! The client through which Remuda makes every request to the API server.
//!
//! [`Rest`] adds to kube's client what an unattended process needs: a deadline on every call, retries only where they are
//! safe, an optional rate limit, and [`Error`]s that name the action and hold no Secret value. It reports each write to
//! an observer, which is how caches show the program's own writes at once.

// The layers, lowest first. No module imports from a later layer.
// Names of objects and kinds, and their JSON.
mod decode;
mod groups;
mod key;
mod names;
mod resource;

// Errors, and the server's refusals within them.
mod error;
mod refusal;

// Reaching the server: settings, sockets and credentials.
mod config;
mod connection;
mod transport;

// The parts of one request.
mod action;
mod body;
mod limiter;
mod observer;
mod retry;
mod span;

// `Rest` itself, and the readers of its lists and watches.
mod client;
#[allow(missing_docs, reason = "only `__private` exports it")]
mod stream;

pub use body::BodyStream;
#[cfg(feature = "exec")]
pub use client::{Exec, ExecOutput, PortStream};
pub use client::{Impersonation, Representation, Rest};
pub use config::{InvalidKubeconfig, inline_config};
pub use decode::{DecodeError, RawObject, decode, decode_object};
pub use error::{Error, ErrorKind, Result, describe_chain};
pub use groups::is_built_in_group;
pub use key::{Key, ParseKeyError};
pub use limiter::RateLimit;
pub use refusal::DeniedBy;
pub use resource::{ResourceType, Scope, Verb};

/// For Remuda's other crates only. Any release may change it.
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        client::RestInternals,
        config::load as load_config,
        connection::program_name,
        names::{is_dns_label, is_dns_subdomain},
        observer::{Exchange, RequestObserver, Write, WriteKind, WriteObserver},
        refusal::message::{
            ExceededQuota, blocking_budget, exceeded_quota, is_allocation_failure, is_uid_mismatch,
        },
        resource::is_typed,
        retry::{doubled, retry_on_conflict},
        stream::{
            EventType, Frame, PageEnd, Pager, RawEvent, WatchEvents, only_annotations, without_managed_fields,
        },
    };
}
