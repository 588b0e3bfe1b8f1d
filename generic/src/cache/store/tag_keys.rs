//! The keys of an object's tags. Most objects of a kind have the same ones, and share one copy.

use std::{hash::BuildHasher, sync::Arc};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use parking_lot::Mutex;

/// Each key is ended by a NUL.
pub(super) struct TagKeys(pub Box<str>);

#[derive(Default)]
pub(super) struct SharedTagKeys {
    /// No other lock is taken under it.
    known: Mutex<HashTable<Arc<TagKeys>>>,
    hasher: RandomState,
}

impl SharedTagKeys {
    pub fn get(&self, keys: &str) -> Arc<TagKeys> {
        let hash = |keys: &str| self.hasher.hash_one(keys);
        let mut known = self.known.lock();
        let slot = known.entry(hash(keys), |known| *known.0 == *keys, |known| hash(&known.0));
        slot.or_insert_with(|| Arc::new(TagKeys(keys.into()))).get().clone()
    }

    /// Forgets those that no object has.
    pub fn sweep(&self) {
        let mut known = self.known.lock();
        known.retain(|keys| Arc::strong_count(keys) > 1);
        let room = 2 * known.len();
        known.shrink_to(room, |known| self.hasher.hash_one(&*known.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_shared_for_as_long_as_they_are_held() {
        let shared = SharedTagKeys::default();
        let held = shared.get("a\0");
        (0..100).for_each(|number| drop(shared.get(&format!("{number}\0"))));
        shared.sweep();
        assert_eq!(shared.known.lock().len(), 1);
        assert!(Arc::ptr_eq(&held, &shared.get("a\0")));
    }
}
