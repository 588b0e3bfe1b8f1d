use std::time::Duration;

use crate::{FieldSelector, Selector};

/// Which objects to list.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ListOptions {
    /// Selects by label.
    pub labels: Selector,
    /// Selects by field.
    pub fields: FieldSelector,
    /// Asks for one page of at most this many. Without it, all pages are read.
    pub limit: Option<u32>,
    /// Continues after the page whose `metadata.continue_` this is.
    pub continue_token: Option<String>,
}

impl From<Selector> for ListOptions {
    fn from(labels: Selector) -> Self {
        Self { labels, ..Self::default() }
    }
}

/// Which objects to watch, from when, and for how long.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WatchOptions {
    /// Selects by label.
    pub labels: Selector,
    /// Selects by field.
    pub fields: FieldSelector,
    /// Starts after this version. Without it, the objects are listed first and each comes as an add.
    pub resource_version: Option<String>,
    /// When the server ends the watch. The default is [`Timeouts::watch`](crate::Timeouts::watch).
    pub timeout: Option<Duration>,
}

/// Settings for all of a client's writes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[doc(alias = "CreateOptions", alias = "UpdateOptions")]
pub struct WriteOptions {
    /// The server checks and answers, but stores nothing.
    pub dry_run: bool,
    /// The name that `managedFields` records.
    pub field_manager: Option<String>,
}
