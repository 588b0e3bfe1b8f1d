//! Records how far each watch has come, and which of our own writes the store shows ahead of the watch.
//!
//! Our own write sets a *floor* for its key: watch events up to that resourceVersion are outdated, and are ignored. Our
//! own delete has no resourceVersion, so it leaves a *tombstone* for the UID instead. Both last until the watch or a
//! newer list passes them.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use foldhash::HashMap;
use remuda_rest::Key;
use tokio::time::Instant;

use super::Partition;
use crate::support::Head;

/// A floor or tombstone that the watch never confirms, as in a cache with selectors, is dropped after this long.
const MARK_LIFETIME: Duration = Duration::from_secs(600);
const REMEMBERED_DEPARTURES: usize = 256;

/// A resourceVersion as a number, on servers where it is one.
pub(crate) fn version_number(version: &str) -> Option<u64> {
    version.parse().ok()
}

/// A logical clock value, which orders lists against our own writes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogicalTime(u64);

struct WriteMark {
    partition: Partition,
    moment: LogicalTime,
    at: Instant,
}

/// The resourceVersions that another process's watch must reach in order to show all that this store has shown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RequiredVersions {
    /// The version of the last change. A watch delivers an event with this version.
    pub changed: u64,
    /// The version of the last list. There may be no event with this version.
    pub listed: u64,
}

/// How far one partition's list and watch have come.
#[derive(Default)]
struct WatchProgress {
    reached: Option<u64>,
    /// When the last finished list began.
    listed: Option<LogicalTime>,
    last_own_write: Option<KnownChange>,
    required: RequiredVersions,
}

/// Kept under the store's writer lock, so that it always agrees with what readers see.
#[derive(Default)]
pub(crate) struct Versions {
    partitions: BTreeMap<Partition, WatchProgress>,
    floors: HashMap<Key, (u64, WriteMark)>,
    tombstones: HashMap<Box<str>, WriteMark>,
    /// The UIDs that our own writes removed, until the watch tells at which version.
    awaited: HashMap<Box<str>, WriteMark>,
    /// The UIDs that the watch removed lately, in case its event arrives before the response to our own delete.
    departed: VecDeque<Box<str>>,
    clock: u64,
}

impl Versions {
    pub fn now(&mut self) -> LogicalTime {
        self.clock += 1;
        LogicalTime(self.clock)
    }

    fn mark(&mut self, partition: &Partition) -> WriteMark {
        WriteMark { partition: partition.clone(), moment: self.now(), at: Instant::now() }
    }

    pub fn add(&mut self, partition: &Partition) {
        self.partitions.insert(partition.clone(), WatchProgress::default());
    }

    pub fn remove(&mut self, partition: &Partition) {
        self.partitions.remove(partition);
        self.floors.retain(|_, (_, mark)| mark.partition != *partition);
        self.tombstones.retain(|_, mark| mark.partition != *partition);
    }

    pub fn has_listed(&self, partition: &Partition) -> bool {
        self.partitions.get(partition).is_some_and(|progress| progress.listed.is_some())
    }

    pub fn has_listed_since(&self, partition: &Partition, moment: LogicalTime) -> bool {
        self.partitions.get(partition).is_some_and(|progress| progress.listed > Some(moment))
    }

    pub fn reached(&self, partition: &Partition) -> Option<u64> {
        self.partitions.get(partition)?.reached
    }

    pub fn has_reached(&self, partition: &Partition, version: u64) -> bool {
        self.reached(partition) >= Some(version)
    }

    pub fn advance(&mut self, partition: &Partition, version: &str) {
        if let Some(progress) = self.partitions.get_mut(partition) {
            progress.reached = version_number(version);
        }
    }

    /// `None` before the first list, and where versions are not numbers.
    pub fn required(&self, partition: &Partition) -> Option<RequiredVersions> {
        self.partitions.get(partition).and_then(|progress| progress.reached.and(Some(progress.required)))
    }

    pub fn extend(&mut self, partition: &Partition, by: RequiredVersions) {
        if let Some(WatchProgress { required, .. }) = self.partitions.get_mut(partition) {
            required.changed = required.changed.max(by.changed);
            required.listed = required.listed.max(by.listed);
        }
    }

    pub fn await_departure(&mut self, partition: &Partition, uid: &str) {
        let mark = self.mark(partition);
        self.awaited.insert(uid.into(), mark);
    }

    /// Whether we removed an object before `moment` at a version that is not known yet, and so is missing from
    /// `required`.
    pub fn awaits_departure(&self, partition: &Partition, moment: LogicalTime) -> bool {
        self.awaited.values().any(|mark| mark.partition == *partition && mark.moment < moment)
    }

    /// Whether our own write has already shown `key` at `version` or later.
    pub fn is_behind_floor(&self, key: &Key, version: &str) -> bool {
        let Some((floor, _)) = self.floors.get(key) else { return false };
        version_number(version).is_some_and(|version| version <= *floor)
    }

    /// Whether a watch event is newer than what our own writes have shown for its key.
    pub fn admits_event(&mut self, key: &Key, version: &str) -> bool {
        let (Some((floor, _)), Some(version)) = (self.floors.get(key), version_number(version)) else {
            return true;
        };
        let floor = *floor;
        if version >= floor {
            self.floors.remove(key);
        }
        version > floor
    }

    /// Whether our own write of `key` at `version` is newer than what the store shows. If so, it becomes the key's
    /// floor.
    pub fn admits_own(&mut self, partition: &Partition, key: &Key, version: u64) -> bool {
        if self.has_reached(partition, version)
            || self.floors.get(key).is_some_and(|(floor, _)| *floor >= version)
        {
            return false;
        }
        let mark = self.mark(partition);
        self.floors.insert(key.clone(), (version, mark));
        true
    }

    pub fn note_own_write(&mut self, partition: &Partition, write: KnownChange) {
        if let Some(progress) = self.partitions.get_mut(partition) {
            progress.last_own_write = Some(write);
        }
    }

    /// Our last write, unless the watch or a list has passed it.
    pub fn unconfirmed_write(&self, partition: &Partition) -> Option<KnownChange> {
        let last = self.partitions.get(partition)?.last_own_write.as_ref()?;
        let is_ahead = match last.kind {
            ChangeKind::Deleted => self.has_tombstone(&last.uid),
            ChangeKind::Saved(_) | ChangeKind::Departed(_) => self.has_floor(&last.key),
        };
        is_ahead.then(|| last.clone())
    }

    /// The keys that have a floor at `version` or earlier.
    pub fn floors_up_to(&self, partition: &Partition, version: u64) -> impl Iterator<Item = &Key> {
        let floors = self.floors.iter().filter(move |(_, (_, mark))| mark.partition == *partition);
        floors.filter(move |(_, (floor, _))| *floor <= version).map(|(key, _)| key)
    }

    pub fn has_floor(&self, key: &Key) -> bool {
        self.floors.contains_key(key)
    }

    pub fn add_tombstone(&mut self, partition: &Partition, uid: &str) {
        let mark = self.mark(partition);
        self.tombstones.insert(uid.into(), mark);
    }

    pub fn has_tombstone(&self, uid: &str) -> bool {
        self.tombstones.contains_key(uid)
    }

    /// Notes a delete event. `for_good` is false in a filtered cache, where the object may come back.
    pub fn note_departure(&mut self, uid: &str, for_good: bool) {
        self.awaited.remove(uid);
        if for_good {
            self.tombstones.remove(uid);
        }
        if self.departed.len() == REMEMBERED_DEPARTURES {
            self.departed.pop_front();
        }
        self.departed.push_back(uid.into());
    }

    pub fn has_departed(&self, uid: &str) -> bool {
        self.departed.iter().rev().any(|departed| **departed == *uid)
    }

    /// Notes a finished list. It includes all that we wrote before it began, even on a restored server whose versions
    /// went back.
    pub fn listed(&mut self, partition: &Partition, began: LogicalTime, version: &str) {
        let reached = version_number(version);
        let Some(progress) = self.partitions.get_mut(partition) else { return };
        progress.reached = reached;
        progress.listed = Some(began);
        progress.required = RequiredVersions { changed: 0, listed: reached.unwrap_or(0) };
        let outlives = |mark: &WriteMark| mark.partition != *partition || mark.moment > began;
        self.awaited.retain(|_, mark| outlives(mark));
        self.tombstones.retain(|_, mark| outlives(mark));
        self.floors.retain(|_, (floor, mark)| {
            outlives(mark) && (mark.partition != *partition || Some(*floor) > reached)
        });
        let ahead =
            self.floors.values().filter(|(_, mark)| mark.partition == *partition).map(|(floor, _)| *floor);
        self.extend(partition, RequiredVersions { changed: 0, listed: ahead.max().unwrap_or(0) });
    }

    pub fn sweep(&mut self) {
        let is_young = |mark: &WriteMark| mark.at.elapsed() < MARK_LIFETIME;
        let reached =
            |mark: &WriteMark| self.partitions.get(&mark.partition).and_then(|progress| progress.reached);
        self.floors.retain(|_, (floor, mark)| is_young(mark) && Some(*floor) > reached(mark));
        self.tombstones.retain(|_, mark| is_young(mark));
        self.awaited.retain(|_, mark| is_young(mark));
        self.awaited.shrink_to(self.awaited.len() * 2);
        self.floors.shrink_to(self.floors.len() * 2);
        self.tombstones.shrink_to(self.tombstones.len() * 2);
    }
}

/// A change that the cache has seen or made. Asking the server about it later shows whether the server was restored.
#[derive(Clone)]
pub(crate) struct KnownChange {
    pub key: Key,
    pub uid: Box<str>,
    pub kind: ChangeKind,
}

#[derive(Clone, Copy)]
pub(crate) enum ChangeKind {
    /// The object was written, with this version.
    Saved(u64),
    /// At this version it was deleted, or left the selection.
    Departed(u64),
    /// We deleted the object. The response to a delete has no resourceVersion.
    Deleted,
}

impl KnownChange {
    /// `None` if the resourceVersion is not a number.
    pub fn of(head: &Head<'_>, kind: fn(u64) -> ChangeKind) -> Option<Self> {
        Some(Self { kind: kind(version_number(head.version())?), key: head.key(), uid: head.uid().into() })
    }
}
