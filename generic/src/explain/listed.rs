//! A list that is cut to a limit, and says by how much.

use std::ops::Deref;

use serde::Serialize;

/// The first items of a list that may be long.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Listed<T> {
    /// Those that were kept.
    pub items: Vec<T>,
    /// How many more there were.
    pub omitted: usize,
}

impl<T> Listed<T> {
    /// Calls `item` only if there are fewer than `most`.
    pub(crate) fn add(&mut self, most: usize, item: impl FnOnce() -> T) {
        match self.items.len() < most {
            true => self.items.push(item()),
            false => self.omitted += 1,
        }
    }

    pub(crate) fn first(most: usize, all: impl IntoIterator<Item = T>) -> Self {
        let mut all = all.into_iter().fuse();
        Self { items: all.by_ref().take(most).collect(), omitted: all.count() }
    }
}

impl<T> Default for Listed<T> {
    fn default() -> Self {
        Self { items: Vec::new(), omitted: 0 }
    }
}

impl<T> Deref for Listed<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}
