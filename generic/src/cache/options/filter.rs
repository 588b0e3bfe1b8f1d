//! Which updates of an object run its key.

use std::sync::Arc;

use crate::{
    Object,
    cache::{Change, Entry, Origin},
    support::{OWNER_TAG, guarded, opaque_debug},
};

/// Decides which updates of an object queue its key.
///
/// Adds, deletes, resyncs and any update of an object that is being deleted always pass. The cache shows every update.
#[derive(Clone)]
pub struct EventFilter(Arc<Test>);

type Test = dyn Fn(&Entry, &Entry) -> bool + Send + Sync;

impl EventFilter {
    /// Passes an update if `passes(old, new)`, or if that panics or either object does not fit `K`.
    pub fn new<K: Object>(passes: impl Fn(&K, &K) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |old, new| {
            guarded(|| Ok(passes(&*old.decode()?, &*new.decode()?))).unwrap_or(true)
        }))
    }

    /// Passes changes of the spec. For a kind with no generation, such as ConfigMap, it passes everything.
    pub fn generation_changed() -> Self {
        Self(Arc::new(|old, new| new.generation().is_none() || old.generation() != new.generation()))
    }

    /// Passes changes of the labels.
    pub fn labels_changed() -> Self {
        let is_label = |(key, _): &(&str, &str)| *key != OWNER_TAG;
        Self(Arc::new(move |old, new| !old.tags().filter(is_label).eq(new.tags().filter(is_label))))
    }

    /// Passes changes of the annotations.
    pub fn annotations_changed() -> Self {
        let annotations = |entry: &Entry| entry.bare_metadata().map(|metadata| metadata.annotations);
        Self(Arc::new(move |old, new| annotations(old) != annotations(new)))
    }

    /// Passes what either filter passes.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self(Arc::new(move |old, new| (self.0)(old, new) || (other.0)(old, new)))
    }

    pub(crate) fn passes(&self, change: &Change) -> bool {
        match (&change.old, &change.new, change.origin) {
            (Some(old), Some(new), Origin::Live) => new.is_deleting() || (self.0)(old, new),
            _ => true,
        }
    }
}

opaque_debug!(EventFilter);
