//! The untyped informer of one kind: a store, and the tasks that keep the store current.
//!
//! `shared` defines the informer. It runs one `list_watch` task for each of its `namespaces`. `readiness` tells whether it
//! can answer reads, `own_writes` puts this process's writes into it, and `for_apply` lets apply read it.

mod annotations;
mod catch_up;
mod context;
mod for_apply;
mod list_watch;
mod namespace_watch;
mod namespaces;
mod own_writes;
mod readiness;
mod restore;
mod shared;

pub(crate) use annotations::{ControlAnnotation, pauses};
pub(crate) use context::CacheContext;
pub(crate) use for_apply::informer_of;
pub(crate) use namespaces::{LONGEST_START, NamespaceObserver, NamespaceState};
pub(crate) use own_writes::WriteEffect;
use remuda_rest::{DecodeError, Key, ResourceType};
pub(crate) use shared::{Purpose, SWEEP_EVERY, SharedInformer};

use crate::support::report;

pub(crate) fn report_undecodable(resource: &ResourceType, key: &Key, error: &DecodeError) {
    report!(
        WARN,
        format_args!("{resource} {key}: {error}"),
        { %resource, %key, %error, },
        "setting an object aside until it fits its Rust type"
    );
}
