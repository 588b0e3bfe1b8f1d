//! A change that we know of, which a server can be asked about later.

use remuda_rest::Key;

use super::ordinal;
use crate::object::Head;

#[derive(Clone)]
pub(crate) struct Witness {
    pub key: Key,
    pub uid: Box<str>,
    pub fate: Fate,
}

#[derive(Clone, Copy)]
pub(crate) enum Fate {
    /// The object was written, with this version.
    Saved(u64),
    /// At this version it was deleted, or left the selection.
    Departed(u64),
    /// We deleted it, at a version that the server does not tell.
    Deleted,
}

impl Witness {
    /// `None` if the version is no number.
    pub fn of(head: &Head<'_>, fate: fn(u64) -> Fate) -> Option<Self> {
        Some(Self { fate: fate(ordinal(head.version())?), key: head.key(), uid: head.uid().into() })
    }
}
