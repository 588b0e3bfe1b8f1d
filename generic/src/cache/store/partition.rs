//! [`Partition`]: the part of a store that one list and one watch keep current.

use std::sync::Arc;

/// One namespace, or all namespaces.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Partition {
    namespace: Option<Arc<str>>,
    /// A namespace that leaves the scope and returns gets a new epoch, so late events from its earlier watch are
    /// ignored.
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
