//! The objects that changed last, which are not compressed yet.
//!
//! They are the likeliest to be read, or to be replaced. Compressing many at once also takes less time,
//! since the dictionary is then in the processor's cache.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use super::{Entry, body::Body};

/// At this many bytes, the older half is compressed.
const MOST_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct RecentChanges {
    /// Oldest first, each with its size.
    entries: VecDeque<(Weak<Entry>, usize)>,
    bytes: usize,
}

impl RecentChanges {
    pub fn add(&mut self, entry: &Arc<Entry>, size: usize) {
        self.entries.push_back((Arc::downgrade(entry), size));
        self.bytes += size;
    }

    /// Has `shrink` compress the oldest bodies over the limit. If it returns false for a body, the next call tries that again.
    pub fn trim(&mut self, mut shrink: impl FnMut(&Body) -> bool) {
        if self.bytes <= MOST_BYTES {
            return;
        }
        self.entries.retain(|(entry, size)| {
            let done = self.bytes > MOST_BYTES / 2 && entry.upgrade().is_none_or(|entry| shrink(&entry.body));
            self.bytes -= if done { *size } else { 0 };
            !done
        });
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{Partition, Store, body::tests::object},
        *,
    };
    use crate::{cache::NamespaceScope, support::Head};

    fn json(number: usize) -> Vec<u8> {
        let metadata = format!(r#"{{"metadata":{{"name":"{number}","resourceVersion":"{number}"}},"#);
        [metadata.as_bytes(), &object(0, number)[1..]].concat()
    }

    fn observe(store: &Store, numbers: std::ops::Range<usize>) {
        for json in numbers.map(json) {
            store.observe(&Partition::ALL, &Head::parse(&json).unwrap(), Some(&json));
        }
    }

    #[test]
    fn only_the_latest_objects_stay_plain_and_all_stay_whole() {
        let store = Store::new(&NamespaceScope::All, false, true);
        observe(&store, 0..1000);
        let entry = |number: usize| store.get(&remuda_rest::Key::cluster(&number.to_string())).unwrap();
        let plain = |number: &usize| entry(*number).body.size() == json(*number).len();
        // The first ones are what the dictionary is made of.
        assert!((100..1000).filter(plain).count() * json(999).len() <= MOST_BYTES);
        assert!((950..1000).all(|number| plain(&number)));
        assert!((0..1000).all(|number| entry(number).with_json(|held| held == json(number))));
    }

    #[test]
    fn an_object_that_is_being_read_is_compressed_later() {
        let store = Store::new(&NamespaceScope::All, false, true);
        observe(&store, 0..500);
        let entry = store.get(&remuda_rest::Key::cluster("499")).unwrap();
        entry.with_json(|held| {
            observe(&store, 500..800);
            assert_eq!(held, json(499));
        });
        assert_eq!(entry.body.size(), json(499).len());
        observe(&store, 800..900);
        assert!(entry.body.size() < 200 && entry.with_json(|held| held == json(499)));
    }
}
