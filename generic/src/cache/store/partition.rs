//! The part of a kind that one list and one watch cover.

use std::sync::Arc;

/// One namespace, or all. It stays valid whichever others a store has.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Partition {
    namespace: Option<Arc<str>>,
    /// A namespace that leaves and returns is another source, so nothing from before can pass for news of it.
    epoch: u64,
}

impl Partition {
    pub const ALL: Self = Self { namespace: None, epoch: 0 };

    pub fn of(namespace: &str, epoch: u64) -> Self {
        Self { namespace: Some(namespace.into()), epoch }
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }
}
