//! The three ways in which objects enter a store: a list, a watch event, and the response to our own write.
//!
//! They may come in any order, and none takes a key back to an older state. A change is visible, in every index, when
//! its call returns. The listeners have seen it once [`Store::delivered`] returns.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{MappedMutexGuard, MutexGuard};
use remuda_rest::Key;
use serde_json::Value;

use super::{
    Change, ChangeKind, Entry, KnownChange, LogicalTime, Origin, Partition, RequiredVersions, Store, Writer,
    body::Body, indexer::Placements, notify::Batch, partitions::PartitionState, version_number,
    versions::Versions,
};
use crate::{Selector, support::Head};

/// A list on its way in. Readers see nothing of it until it is committed.
pub(crate) struct Listing {
    partition: Partition,
    began: LogicalTime,
    entries: Vec<Arc<Entry>>,
}

impl Listing {
    /// Whether its commit takes more than a few milliseconds.
    pub fn is_long(&self) -> bool {
        self.entries.len() > 20_000
    }
}

impl Store {
    /// Locks the record of how far each watch has come. Call no other method of the store while holding the result.
    pub fn versions(&self) -> MappedMutexGuard<'_, Versions> {
        MutexGuard::map(self.writer.lock(), |writer| &mut writer.versions)
    }

    /// Whether the store holds this version of the object with other content.
    pub fn contradicts(&self, head: &Head<'_>, json: &[u8]) -> bool {
        self.get(head.name()).is_some_and(|held| {
            held.version() == head.version() && !held.with_json(|held| same_json(held, json))
        })
    }

    /// Call before the list is requested.
    pub fn begin_listing(&self, partition: &Partition) -> Listing {
        Listing { partition: partition.clone(), began: self.versions().now(), entries: Vec::new() }
    }

    /// Adds an object to the list. An unchanged object shares its entry with the store, so it is not in memory twice.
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
        // A restored server reuses resourceVersions, so the content must be compared too.
        self.get(head.name())
            .filter(|held| held.version() == head.version() && held.with_json(|held| same_json(held, json)))
    }

    /// Makes the store match a whole list, apart from what our own writes have shown to be newer.
    pub fn commit(&self, Listing { partition, began, entries }: Listing, version: &str) {
        let (mut writer, placements) = self.lock_to_insert(&entries);
        if !self.has_partition(&partition) {
            return;
        }
        let was_listed = writer.versions.has_listed(&partition);
        writer.versions.listed(&partition, began, version);
        let with_key = |entry: &Arc<Entry>| (entry.key().clone(), entry.clone());
        let mut missing: HashMap<_, _> =
            self.contents.read().within(partition.namespace()).map(with_key).collect();
        let mut steps = Vec::with_capacity(entries.len().saturating_sub(missing.len()));
        for entry in entries {
            if missing.remove(entry.key()).is_none_or(|held| !is_unchanged(&held, &entry)) {
                steps.push((entry.key().clone(), Some(entry)));
            }
        }
        steps.extend(missing.into_keys().map(|gone| (gone, None)));
        steps.retain(|(key, _)| !writer.versions.has_floor(key));
        self.apply(&writer, steps, placements, was_listed.then_some(Origin::Live));
        self.set_state(&partition, PartitionState::Readable);
        if !was_listed {
            self.notifier.queue(Batch::Existing(self.select(partition.namespace(), &Selector::everything())));
        }
        drop(writer);
        self.notifier.deliver();
    }

    /// Stores an added or modified event, or a deleted event if `json` is `None`.
    pub fn observe(&self, partition: &Partition, head: &Head<'_>, json: Option<&[u8]>) {
        let key = head.key();
        let admits = |versions: &mut Versions| {
            versions.advance(partition, head.version());
            versions.extend(partition, change_to(head));
            if json.is_none() {
                versions.note_departure(head.uid(), !self.filtered);
            }
            versions.admits_event(&key, head.version())
        };
        // The store already shows our own write, so the watch event for it needs no new entry and no call of the
        // indexers.
        let mut writer = self.writer.lock();
        if writer.versions.is_behind_floor(&key, head.version()) {
            admits(&mut writer.versions);
            return;
        }
        drop(writer);
        self.put(partition, &key, json.map(|json| (head, json)), admits);
    }

    /// Counts `version` as reached without the events before it. Returns false if one of those events could be the
    /// deletion of an object that the store knows only from our own write.
    pub fn skip_to(&self, partition: &Partition, version: u64) -> bool {
        let mut writer = self.writer.lock();
        let may_skip = writer.versions.floors_up_to(partition, version).all(|key| self.get(key).is_none());
        if may_skip {
            writer.versions.advance(partition, &version.to_string());
        }
        may_skip
    }

    /// Stores the result of our own write to `key` at `version`. `None` means that the object is not in this cache's
    /// selection.
    pub fn record_write(
        &self,
        partition: &Partition,
        key: &Key,
        version: u64,
        object: Option<(&Head<'_>, &[u8])>,
    ) {
        self.put(partition, key, object, |versions| {
            if !versions.admits_own(partition, key, version) {
                return false;
            }
            if let Some((head, _)) = object {
                if let Some(write) = KnownChange::of(head, ChangeKind::Saved) {
                    versions.note_own_write(partition, write);
                }
                versions.extend(partition, change_to(head));
            } else if let Some(held) = self.get(key) {
                versions.await_departure(partition, held.uid());
            } else {
                versions.extend(partition, RequiredVersions { changed: 0, listed: version });
            }
            true
        });
    }

    /// Stores our own delete. False if the store never held that object, and so cannot order the delete against the
    /// watch.
    #[must_use]
    pub fn record_delete(&self, partition: &Partition, key: &Key, uid: &str) -> bool {
        let mut is_placed = false;
        self.put(partition, key, None, |versions| {
            let held = self.get(key).is_some_and(|held| held.uid() == uid);
            let departed = !held && versions.has_departed(uid);
            if !departed || self.filtered {
                versions.add_tombstone(partition, uid);
            }
            if held {
                let write = KnownChange { key: key.clone(), uid: uid.into(), kind: ChangeKind::Deleted };
                versions.note_own_write(partition, write);
                versions.await_departure(partition, uid);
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
        partition: &Partition,
        key: &Key,
        object: Option<(&Head<'_>, &[u8])>,
        admits: impl FnOnce(&mut Versions) -> bool,
    ) {
        let held = object.and_then(|(head, json)| self.unchanged(head, json));
        let new = object.filter(|_| held.is_none());
        let entry = held.or_else(|| new.map(|(head, json)| self.new_entry(head, json, Body::plain(json))));
        let (mut writer, placements) = self.lock_to_insert(entry.as_slice());
        if self.has_dynamic_namespaces() && !self.has_partition(partition) || !admits(&mut writer.versions) {
            return;
        }
        if let Some((entry, (_, json))) = entry.as_ref().zip(new) {
            writer.recent.add(entry, json.len());
        }
        let is_listed = self.is_filled() || writer.versions.has_listed(partition);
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
        let mut note = |old, new, index_changes| {
            changes.extend(origin.map(|origin| Change { old, new, origin, index_changes }))
        };
        let mut contents = self.contents.write();
        for (key, new) in steps {
            let new = new.filter(|entry| !writer.versions.has_tombstone(entry.uid()));
            let mut old = contents.get((&key).into()).cloned();
            if let Some(gone) = old.take_if(|old| new.as_ref().is_none_or(|new| new.uid() != old.uid())) {
                note(Some(gone), None, contents.set(&key, None));
            }
            if let Some(new) = new.filter(|new| old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new))) {
                old.iter().for_each(|old| new.succeed(old));
                let placed = placements.remove(&Arc::as_ptr(&new)).unwrap_or_default();
                let index_changes = contents.set(&key, Some((&new, placed)));
                note(old, Some(new), index_changes);
            }
        }
        drop(contents);
        if !changes.is_empty() {
            self.notifier.queue(Batch::Live(changes));
        }
    }
}

fn change_to(head: &Head<'_>) -> RequiredVersions {
    RequiredVersions { changed: version_number(head.version()).unwrap_or(0), listed: 0 }
}

/// Equal objects have different entries only if our own write was stored after the list was read.
fn is_unchanged(held: &Arc<Entry>, listed: &Arc<Entry>) -> bool {
    Arc::ptr_eq(held, listed)
        || held.version() == listed.version()
            && held.with_json(|held| listed.with_json(|listed| same_json(held, listed)))
}

fn same_json(a: &[u8], b: &[u8]) -> bool {
    let parse = |json| serde_json::from_slice::<Value>(json).ok();
    a.trim_ascii() == b.trim_ascii() || parse(a).is_some_and(|a| Some(a) == parse(b))
}
