//! The part of a kind that one list and one watch cover.

use std::sync::Arc;

/// One namespace, or all. It stays valid whichever others a store has.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Source {
    namespace: Option<Arc<str>>,
    /// A namespace that leaves and returns is another source, so nothing from before can pass for news of it.
    stay: u64,
}

impl Source {
    pub const ALL: Self = Self { namespace: None, stay: 0 };

    pub fn of(namespace: &str, stay: u64) -> Self {
        Self { namespace: Some(namespace.into()), stay }
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    pub fn stay(&self) -> u64 {
        self.stay
    }
}
