//! The three ways into the store: a list, a watch event, and our own write.

use std::sync::{Arc, atomic::Ordering};

use foldhash::HashSet;
use remuda_rest::Key;
use serde_json::Value;

use super::{Change, Entry, Fate, Moment, Origin, Store, Witness, Writer, body::Body, entry::ByKey};
use crate::object::Head;

/// A list on its way in. Readers see nothing of it until it is committed.
pub(crate) struct Listing {
    source: usize,
    began: Moment,
    entries: Vec<Arc<Entry>>,
}

impl Store {
    pub fn now(&self) -> Moment {
        self.writer.lock().ledger.now()
    }

    pub fn has_listed_since(&self, source: usize, moment: Moment) -> bool {
        self.writer.lock().ledger.has_listed_since(source, moment)
    }

    pub fn has_reached(&self, source: usize, version: u64) -> bool {
        self.writer.lock().ledger.has_reached(source, version)
    }

    /// Our last write, unless the watch or a list has passed it.
    pub fn unconfirmed_write(&self, source: usize) -> Option<Witness> {
        self.writer.lock().ledger.unconfirmed_write(source).cloned()
    }

    /// Whether the store holds this version of the object with other content.
    pub fn contradicts(&self, head: &Head<'_>, json: &[u8]) -> bool {
        self.get(head.name()).is_some_and(|held| {
            held.version() == head.version() && !held.with_json(|held| same_json(held, json))
        })
    }

    /// Call before the list is requested.
    pub fn begin_listing(&self, source: usize) -> Listing {
        Listing { source, began: self.now(), entries: Vec::new() }
    }

    /// Adds an object to the list. An unchanged one shares its entry with the store, which is thus not held twice.
    pub fn stage(&self, listing: &mut Listing, head: &Head<'_>, json: &[u8]) {
        let entry = self.unchanged(head, json).unwrap_or_else(|| {
            self.owner_kinds.note(head, json);
            let population = self.len().max(listing.entries.len());
            Arc::new(Entry::new(head, self.packer.lock().pack(json, population)))
        });
        listing.entries.push(entry);
    }

    /// The entry that already holds this very object.
    fn unchanged(&self, head: &Head<'_>, json: &[u8]) -> Option<Arc<Entry>> {
        // A restored server hands out versions again, so the content has the last word.
        self.get(head.name())
            .filter(|held| held.version() == head.version() && held.with_json(|held| same_json(held, json)))
    }

    /// Makes the store match a whole list, apart from what our own writes have shown to be newer.
    pub fn commit(&self, Listing { source, began, entries }: Listing, version: &str) {
        let mut writer = self.writer.lock();
        writer.ledger.listed(source, began, version);
        let mut missing: HashSet<_> =
            self.contents.read().within(self.namespace_of(source)).cloned().map(ByKey).collect();
        let mut steps = Vec::new();
        for entry in entries {
            let held = missing.take(entry.key().as_str());
            if held.is_none_or(|held| !is_unchanged(&held.0, &entry)) {
                steps.push((entry.key().clone(), Some(entry)));
            }
        }
        steps.extend(missing.into_iter().map(|gone| (gone.0.key().clone(), None)));
        steps.retain(|(key, _)| !writer.ledger.has_floor(key));
        self.apply(&writer, steps);
        if writer.ledger.is_filled() && !self.filled.swap(true, Ordering::AcqRel) {
            let listeners = self.listeners.lock().clone();
            self.tell_existing(&listeners);
        }
    }

    /// Takes an added or modified event, or without `json` a deleted event.
    pub fn observe(&self, source: usize, head: &Head<'_>, json: Option<&[u8]>) {
        let key = head.key();
        let mut writer = self.writer.lock();
        writer.ledger.advance(source, head.version());
        if json.is_none() {
            writer.ledger.note_departure(head.uid(), !self.filtered);
        }
        if writer.ledger.admits_event(&key, head.version()) {
            self.put(&mut writer, key, json.map(|json| (head, json)));
        }
    }

    pub fn bookmark(&self, source: usize, version: &str) {
        self.writer.lock().ledger.advance(source, version);
    }

    /// Takes what the server said of `key` as of `version`: the object, or that it is not one of ours.
    pub fn learn(&self, source: usize, key: &Key, version: u64, object: Option<(&Head<'_>, &[u8])>) {
        let mut writer = self.writer.lock();
        if writer.ledger.admits_own(source, key, version) {
            if let Some(write) = object.and_then(|(head, _)| Witness::of(head, Fate::Saved)) {
                writer.ledger.note_own_write(source, write);
            }
            self.put(&mut writer, key.clone(), object);
        }
    }

    /// Takes our own delete. False if the store never held that object, and so cannot place the delete in time.
    #[must_use]
    pub fn bury(&self, source: usize, key: &Key, uid: &str) -> bool {
        let mut writer = self.writer.lock();
        let held = self.get(key).is_some_and(|held| held.uid() == uid);
        let departed = !held && writer.ledger.has_departed(uid);
        if !departed || self.filtered {
            writer.ledger.bury(source, uid);
        }
        if held {
            let write = Witness { key: key.clone(), uid: uid.into(), fate: Fate::Deleted };
            writer.ledger.note_own_write(source, write);
            self.put(&mut writer, key.clone(), None);
        }
        held || (departed && !self.filtered)
    }

    /// Changes one object.
    fn put(&self, writer: &mut Writer, key: Key, object: Option<(&Head<'_>, &[u8])>) {
        let entry = object.map(|(head, json)| {
            self.unchanged(head, json).unwrap_or_else(|| {
                self.owner_kinds.note(head, json);
                let entry = Arc::new(Entry::new(head, Body::plain(json)));
                writer.recent.add(&entry, json.len());
                entry
            })
        });
        self.apply(writer, vec![(key, entry)]);
        writer.recent.trim(|body| {
            let population = self.len();
            self.packer.lock().shrink(body, population)
        });
    }

    /// Makes all the steps visible at once, and then tells of those that changed anything.
    fn apply(&self, writer: &Writer, steps: Vec<(Key, Option<Arc<Entry>>)>) {
        let place = |entry: &Entry| {
            let mut memo = None;
            writer.indexers.iter().map(|indexer| indexer.place(entry, &mut memo)).collect::<Vec<_>>()
        };
        let steps = steps.into_iter().map(|(key, new)| {
            let new = new.filter(|entry| !writer.ledger.is_dead(entry.uid()));
            (key, new.map(|entry| (place(&entry), entry)))
        });
        let steps: Vec<_> = steps.collect();

        let (mut changes, filled) = (Vec::new(), self.is_filled());
        let mut note = |old, new, touched| {
            changes.extend(filled.then_some(Change { old, new, origin: Origin::Live, touched }))
        };
        let mut contents = self.contents.write();
        for (key, new) in steps {
            let mut old = contents.get((&key).into()).cloned();
            if let Some(gone) = old.take_if(|old| new.as_ref().is_none_or(|(_, new)| new.uid() != old.uid()))
            {
                note(Some(gone), None, contents.set(&key, None));
            }
            if let Some((placements, new)) =
                new.filter(|(_, new)| old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new)))
            {
                old.iter().for_each(|old| new.succeed(old));
                let touched = contents.set(&key, Some((&new, placements)));
                note(old, Some(new), touched);
            }
        }
        drop(contents);
        changes.iter().for_each(|change| self.tell(change));
    }
}

/// The two differ in address alone when our own write came in after the list was read.
fn is_unchanged(held: &Arc<Entry>, listed: &Arc<Entry>) -> bool {
    Arc::ptr_eq(held, listed)
        || held.version() == listed.version()
            && held.with_json(|held| listed.with_json(|listed| same_json(held, listed)))
}

fn same_json(a: &[u8], b: &[u8]) -> bool {
    let parse = |json| serde_json::from_slice::<Value>(json).ok();
    a.trim_ascii() == b.trim_ascii() || parse(a).is_some_and(|a| Some(a) == parse(b))
}
