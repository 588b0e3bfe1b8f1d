//! A change that we know of, which a server can be asked about later.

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
    /// We deleted it, at a version that the server does not tell.
    Deleted,
}

impl KnownChange {
    /// `None` if the version is no number.
    pub fn of(head: &Head<'_>, kind: fn(u64) -> ChangeKind) -> Option<Self> {
        Some(Self { kind: kind(version_number(head.version())?), key: head.key(), uid: head.uid().into() })
    }
}
