//! A change that a cache has seen or made. Asking the server about it later shows whether the server was restored from
//! a backup.

use remuda_rest::Key;

use super::version_number;
use crate::support::Head;

#[derive(Clone)]
pub(crate) struct KnownChange {
    pub key: Key,
    pub uid: Box<str>,
    pub kind: ChangeKind,
}

#[derive(Clone, Copy)]
pub(crate) enum ChangeKind {
    /// The object was written, with this version.
    Saved(u64),
    /// At this version it was deleted, or left the selection.
    Departed(u64),
    /// We deleted the object. The response to a delete has no resourceVersion.
    Deleted,
}

impl KnownChange {
    /// `None` if the resourceVersion is not a number.
    pub fn of(head: &Head<'_>, kind: fn(u64) -> ChangeKind) -> Option<Self> {
        Some(Self { kind: kind(version_number(head.version())?), key: head.key(), uid: head.uid().into() })
    }
}
