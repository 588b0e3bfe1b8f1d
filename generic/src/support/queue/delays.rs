//! Keys that wait for a time. A key waits once, for the earliest time that was asked.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

use tokio::time::Instant;

/// A time, with a number that keeps equal times in order.
type Slot = (Instant, u64);

pub(super) struct Delays<T> {
    by_time: BTreeMap<Slot, T>,
    by_key: HashMap<T, Slot>,
    added: u64,
}

impl<T: Clone + Eq + Hash> Delays<T> {
    pub fn new() -> Self {
        Self { by_time: BTreeMap::new(), by_key: HashMap::new(), added: 0 }
    }

    pub fn insert(&mut self, key: T, due: Instant) {
        if self.by_key.get(&key).is_some_and(|(earlier, _)| *earlier <= due) {
            return;
        }
        self.added += 1;
        if let Some(later) = self.by_key.insert(key.clone(), (due, self.added)) {
            self.by_time.remove(&later);
        }
        self.by_time.insert((due, self.added), key);
    }

    pub fn discard_where(&mut self, is_unwanted: impl Fn(&T) -> bool) {
        for (_, slot) in self.by_key.extract_if(|key, _| is_unwanted(key)) {
            self.by_time.remove(&slot);
        }
    }

    pub fn due(&self, key: &T) -> Option<Instant> {
        self.by_key.get(key).map(|(due, _)| *due)
    }

    pub fn earliest(&self) -> Option<Instant> {
        self.by_time.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&T, Instant)> {
        self.by_time.iter().map(|((due, _), key)| (key, *due))
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        let key = self.by_time.first_entry().filter(|first| first.key().0 <= now)?.remove();
        self.by_key.remove(&key);
        Some(key)
    }
}
