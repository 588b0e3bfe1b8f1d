//! The part of a kind that one list and one watch cover.

use std::sync::Arc;

/// One namespace, or all. It is known by its name, so it stays valid whichever others a store has.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Source(Option<Arc<str>>);

impl Source {
    pub const ALL: Self = Self(None);

    pub fn of(namespace: &str) -> Self {
        Self(Some(namespace.into()))
    }

    pub fn namespace(&self) -> Option<&str> {
        self.0.as_deref()
    }
}
