//! The three ways into the store: a list, a watch event, and our own write.
//!
//! They come in any order, and none takes a key back to an older state. Each is visible, in every index, when its call
//! returns. The listeners have heard of it once [`Store::delivered`] ends.

use std::sync::Arc;

use foldhash::HashSet;
use remuda_rest::Key;
use serde_json::Value;

use super::{
    Batch, Change, ChangeKind, Entry, Extent, KnownChange, Moment, Origin, Source, State, Store, Versions,
    Writer, body::Body, entry::ByKey, indexer::Placements, ordinal,
};
use crate::{Selector, object::Head};

/// A list on its way in. Readers see nothing of it until it is committed.
pub(crate) struct Listing {
    source: Source,
    began: Moment,
    entries: Vec<Arc<Entry>>,
}

impl Listing {
    /// Whether its commit takes more than a few milliseconds.
    pub fn is_long(&self) -> bool {
        self.entries.len() > 20_000
    }
}

impl Store {
    pub fn now(&self) -> Moment {
        self.writer.lock().versions.now()
    }

    pub fn has_listed_since(&self, source: &Source, moment: Moment) -> bool {
        self.writer.lock().versions.has_listed_since(source, moment)
    }

    pub fn has_reached(&self, source: &Source, version: u64) -> bool {
        self.writer.lock().versions.has_reached(source, version)
    }

    pub fn extent(&self, source: &Source) -> Option<Extent> {
        self.writer.lock().versions.extent(source)
    }

    pub fn extend(&self, source: &Source, by: Extent) {
        self.writer.lock().versions.extend(source, by);
    }

    pub fn awaits_departure(&self, source: &Source, moment: Moment) -> bool {
        self.writer.lock().versions.awaits_departure(source, moment)
    }

    /// Our last write, unless the watch or a list has passed it.
    pub fn unconfirmed_write(&self, source: &Source) -> Option<KnownChange> {
        self.writer.lock().versions.unconfirmed_write(source).cloned()
    }

    /// Whether the store holds this version of the object with other content.
    pub fn contradicts(&self, head: &Head<'_>, json: &[u8]) -> bool {
        self.get(head.name()).is_some_and(|held| {
            held.version() == head.version() && !held.with_json(|held| same_json(held, json))
        })
    }

    /// Call before the list is requested.
    pub fn begin_listing(&self, source: &Source) -> Listing {
        Listing { source: source.clone(), began: self.now(), entries: Vec::new() }
    }

    /// Adds an object to the list. An unchanged one shares its entry with the store, which is thus not held twice.
    pub fn stage(&self, listing: &mut Listing, head: &Head<'_>, json: &[u8]) {
        let entry = self.unchanged(head, json).unwrap_or_else(|| {
            let population = self.len().max(listing.entries.len());
            let body = self.packer.lock().pack(json, population);
            self.new_entry(head, json, body)
        });
        listing.entries.push(entry);
    }

    fn new_entry(&self, head: &Head<'_>, json: &[u8], body: Body) -> Arc<Entry> {
        self.owner_kinds.note(head, json);
        Arc::new(Entry::new(head, body, &self.tag_keys, self.shows_managed_fields))
    }

    /// The entry that already holds this very object.
    fn unchanged(&self, head: &Head<'_>, json: &[u8]) -> Option<Arc<Entry>> {
        // A restored server hands out versions again, so the content has the last word.
        self.get(head.name())
            .filter(|held| held.version() == head.version() && held.with_json(|held| same_json(held, json)))
    }

    /// Makes the store match a whole list, apart from what our own writes have shown to be newer.
    pub fn commit(&self, Listing { source, began, entries }: Listing, version: &str) {
        let (mut writer, placements) = self.lock_to_insert(&entries);
        if !writer.versions.has_source(&source) {
            return;
        }
        let was_listed = writer.versions.has_listed(&source);
        writer.versions.listed(&source, began, version);
        let mut missing: HashSet<_> =
            self.contents.read().within(source.namespace()).cloned().map(ByKey).collect();
        let mut steps = Vec::with_capacity(entries.len().saturating_sub(missing.len()));
        for entry in entries {
            let held = missing.take(entry.key().as_str());
            if held.is_none_or(|held| !is_unchanged(&held.0, &entry)) {
                steps.push((entry.key().clone(), Some(entry)));
            }
        }
        steps.extend(missing.into_iter().map(|gone| (gone.0.key().clone(), None)));
        steps.retain(|(key, _)| !writer.versions.has_floor(key));
        self.apply(&writer, steps, placements, was_listed.then_some(Origin::Live));
        self.set_state(&source, State::Readable);
        if !was_listed {
            self.notifier.queue(Batch::Existing(self.select(source.namespace(), &Selector::everything())));
        }
        drop(writer);
        self.notifier.deliver();
    }

    /// Takes an added or modified event, or without `json` a deleted event.
    pub fn observe(&self, source: &Source, head: &Head<'_>, json: Option<&[u8]>) {
        let key = head.key();
        let admits = |versions: &mut Versions| {
            versions.advance(source, head.version());
            versions.extend(source, change_to(head));
            if json.is_none() {
                versions.note_departure(head.uid(), !self.filtered);
            }
            versions.admits_event(&key, head.version())
        };
        // The echo of our own write is not worth an entry, nor a call of the indexers.
        let mut writer = self.writer.lock();
        if writer.versions.is_behind_floor(&key, head.version()) {
            admits(&mut writer.versions);
            return;
        }
        drop(writer);
        self.put(source, &key, json.map(|json| (head, json)), admits);
    }

    pub fn bookmark(&self, source: &Source, version: &str) {
        self.writer.lock().versions.advance(source, version);
    }

    /// Notes that the watch leaves out the events up to `version`. It refuses if one of them could be the end of an object
    /// that only our own write has shown.
    pub fn skip_to(&self, source: &Source, version: u64) -> bool {
        let mut writer = self.writer.lock();
        let may_skip = writer.versions.floors_up_to(source, version).all(|key| self.get(key).is_none());
        if may_skip {
            writer.versions.advance(source, &version.to_string());
        }
        may_skip
    }

    /// Takes what the server said of `key` as of `version`: the object, or that it is not one of ours.
    pub fn record_write(&self, source: &Source, key: &Key, version: u64, object: Option<(&Head<'_>, &[u8])>) {
        self.put(source, key, object, |versions| {
            let is_news = versions.admits_own(source, key, version);
            if is_news
                && let Some(write) = object.and_then(|(head, _)| KnownChange::of(head, ChangeKind::Saved))
            {
                versions.note_own_write(source, write);
            }
            match object {
                _ if !is_news => {}
                Some((head, _)) => versions.extend(source, change_to(head)),
                None => match self.get(key) {
                    Some(held) => versions.await_departure(source, held.uid()),
                    None => versions.extend(source, Extent { changed: 0, listed: version }),
                },
            }
            is_news
        });
    }

    /// Takes our own delete. False if the store never held that object, and so cannot place the delete in time.
    #[must_use]
    pub fn record_delete(&self, source: &Source, key: &Key, uid: &str) -> bool {
        let mut is_placed = false;
        self.put(source, key, None, |versions| {
            let held = self.get(key).is_some_and(|held| held.uid() == uid);
            let departed = !held && versions.has_departed(uid);
            if !departed || self.filtered {
                versions.add_tombstone(source, uid);
            }
            if held {
                let write = KnownChange { key: key.clone(), uid: uid.into(), kind: ChangeKind::Deleted };
                versions.note_own_write(source, write);
                versions.await_departure(source, uid);
            }
            is_placed = held || (departed && !self.filtered);
            held
        });
        is_placed
    }

    /// Changes one object if `admits` says so. The two are one step under the writer lock, so a version that counts as
    /// reached is always visible.
    fn put(
        &self,
        source: &Source,
        key: &Key,
        object: Option<(&Head<'_>, &[u8])>,
        admits: impl FnOnce(&mut Versions) -> bool,
    ) {
        let mut plain_size = None;
        let entry = object.map(|(head, json)| {
            self.unchanged(head, json).unwrap_or_else(|| {
                plain_size = Some(json.len());
                self.new_entry(head, json, Body::plain(json))
            })
        });
        let (mut writer, placements) = self.lock_to_insert(entry.as_slice());
        if self.is_changing() && !writer.versions.has_source(source) || !admits(&mut writer.versions) {
            return;
        }
        if let Some((entry, size)) = entry.as_ref().zip(plain_size) {
            writer.recent.add(entry, size);
        }
        let is_listed = self.is_filled() || writer.versions.has_listed(source);
        self.apply(&writer, vec![(key.clone(), entry)], placements, is_listed.then_some(Origin::Live));
        writer.recent.trim(|body| {
            let population = self.len();
            self.packer.lock().shrink(body, population)
        });
        drop(writer);
        self.notifier.deliver();
    }

    /// Makes all the steps visible at once, and with an `origin` queues those that changed anything for the listeners.
    pub(super) fn apply(
        &self,
        writer: &Writer,
        steps: Vec<(Key, Option<Arc<Entry>>)>,
        mut placements: Placements,
        origin: Option<Origin>,
    ) {
        let mut changes = Vec::new();
        let mut note =
            |old, new, touched| changes.extend(origin.map(|origin| Change { old, new, origin, touched }));
        let mut contents = self.contents.write();
        for (key, new) in steps {
            let new = new.filter(|entry| !writer.versions.has_tombstone(entry.uid()));
            let mut old = contents.get((&key).into()).cloned();
            if let Some(gone) = old.take_if(|old| new.as_ref().is_none_or(|new| new.uid() != old.uid())) {
                note(Some(gone), None, contents.set(&key, None));
            }
            if let Some(new) = new.filter(|new| old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new))) {
                old.iter().for_each(|old| new.succeed(old));
                let touched = contents.set(&key, Some((&new, placements.take(&new))));
                note(old, Some(new), touched);
            }
        }
        drop(contents);
        if !changes.is_empty() {
            self.notifier.queue(Batch::Live(changes));
        }
    }
}

fn change_to(head: &Head<'_>) -> Extent {
    Extent { changed: ordinal(head.version()).unwrap_or(0), listed: 0 }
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
