//! How far the watch has come, and what we know ahead of it from our own writes.
//!
//! An own write puts a *floor* under its key: watch events up to that version are old news. An own delete has no
//! version, so it leaves a *tombstone* for the UID instead. Both last until the watch or a newer list has passed them.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use foldhash::HashMap;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{ChangeKind, KnownChange, Partition};

/// A mark that the watch never confirms, as in a filtered cache, is dropped after this long.
const MARK_LIFETIME: Duration = Duration::from_secs(600);
const REMEMBERED_DEPARTURES: usize = 256;

/// A resourceVersion as a number, on servers where it is one.
pub(crate) fn version_number(version: &str) -> Option<u64> {
    version.parse().ok()
}

/// A moment in the order of the notes taken here.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

struct WriteMark {
    partition: Partition,
    moment: Moment,
    at: Instant,
}

/// The versions that a source must have reached to show all that this store has shown of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RequiredVersions {
    /// That of the last change, which a watch brings as an event.
    pub changed: u64,
    /// That of the last list, which no event need have.
    pub listed: u64,
}

/// How far one source has come.
#[derive(Default)]
struct WatchProgress {
    reached: Option<u64>,
    /// When the last finished list began.
    listed: Option<Moment>,
    last_own_write: Option<KnownChange>,
    required: RequiredVersions,
}

/// Kept under the store's writer lock, so that it always agrees with what readers see.
pub(crate) struct Versions {
    partitions: BTreeMap<Partition, WatchProgress>,
    floors: HashMap<Key, (u64, WriteMark)>,
    tombstones: HashMap<Box<str>, WriteMark>,
    /// UIDs that our own writes took out, until the watch tells at which version.
    awaited: HashMap<Box<str>, WriteMark>,
    /// UIDs that the watch took out lately, for when its event beats the answer to our own delete.
    departed: VecDeque<Box<str>>,
    clock: u64,
}

impl Versions {
    pub fn new(partitions: &[Partition]) -> Self {
        let partitions =
            partitions.iter().map(|partition| (partition.clone(), WatchProgress::default())).collect();
        Self {
            partitions,
            floors: HashMap::default(),
            tombstones: HashMap::default(),
            awaited: HashMap::default(),
            departed: VecDeque::new(),
            clock: 0,
        }
    }

    pub fn now(&mut self) -> Moment {
        self.clock += 1;
        Moment(self.clock)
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

    pub fn has_partition(&self, partition: &Partition) -> bool {
        self.partitions.contains_key(partition)
    }

    pub fn has_listed(&self, partition: &Partition) -> bool {
        self.partitions.get(partition).is_some_and(|progress| progress.listed.is_some())
    }

    pub fn has_listed_since(&self, partition: &Partition, moment: Moment) -> bool {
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
        self.partitions
            .get(partition)
            .filter(|progress| progress.reached.is_some())
            .map(|progress| progress.required)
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

    /// Whether an own write before `moment` took an object out at a version that is not in the extent yet.
    pub fn awaits_departure(&self, partition: &Partition, moment: Moment) -> bool {
        self.awaited.values().any(|mark| mark.partition == *partition && mark.moment < moment)
    }

    /// Whether our own write has already shown `key` at `version` or later.
    pub fn is_behind_floor(&self, key: &Key, version: &str) -> bool {
        self.floors
            .get(key)
            .is_some_and(|(floor, _)| version_number(version).is_some_and(|version| version <= *floor))
    }

    /// Whether a watch event is news for its key.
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

    /// Whether the state of `key` as of `version` is news. If so, that becomes its floor.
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
    pub fn unconfirmed_write(&self, partition: &Partition) -> Option<&KnownChange> {
        self.partitions.get(partition)?.last_own_write.as_ref().filter(|write| match write.kind {
            ChangeKind::Deleted => self.has_tombstone(&write.uid),
            ChangeKind::Saved(_) | ChangeKind::Departed(_) => self.has_floor(&write.key),
        })
    }

    /// The keys that our own writes show at `version` or earlier, ahead of the source's watch.
    pub fn floors_up_to(&self, partition: &Partition, version: u64) -> impl Iterator<Item = &Key> {
        let floors = self
            .floors
            .iter()
            .filter(move |(_, (floor, mark))| mark.partition == *partition && *floor <= version);
        floors.map(|(key, _)| key)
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

    /// A list holds all that was written before it began, even on a restored server whose versions went back.
    pub fn listed(&mut self, partition: &Partition, began: Moment, version: &str) {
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
