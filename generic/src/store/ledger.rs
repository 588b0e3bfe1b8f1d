//! How far the watch has come, and what we know ahead of it from our own writes.
//!
//! An own write puts a *floor* under its key: watch events up to that version are old news. An own delete has no
//! version, so it marks the UID as *dead* instead. Both last until the watch or a newer list has passed them.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{Fate, Witness};

/// A mark that the watch never confirms, as in a filtered cache, is dropped after this long.
const MARK_LIFETIME: Duration = Duration::from_secs(600);
const REMEMBERED_DEPARTURES: usize = 256;

/// A resourceVersion as a number, on servers where it is one.
pub(crate) fn ordinal(version: &str) -> Option<u64> {
    version.parse().ok()
}

/// A moment in the order of the ledger's notes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

#[derive(Clone, Copy)]
struct Mark {
    source: usize,
    moment: Moment,
    at: Instant,
}

/// One list and watch. A cache has one for each namespace that it is limited to, or one for all.
#[derive(Default, Clone)]
struct Source {
    reached: Option<u64>,
    /// When the last finished list began.
    listed: Option<Moment>,
    last_own_write: Option<Witness>,
}

pub(super) struct Ledger {
    sources: Vec<Source>,
    floors: HashMap<Key, (u64, Mark)>,
    dead: HashMap<Box<str>, Mark>,
    /// UIDs that the watch took out lately, for when its event beats the answer to our own delete.
    departed: VecDeque<Box<str>>,
    clock: u64,
}

impl Ledger {
    pub fn new(sources: usize) -> Self {
        let sources = vec![Source::default(); sources];
        Self {
            sources,
            floors: HashMap::default(),
            dead: HashMap::default(),
            departed: VecDeque::new(),
            clock: 0,
        }
    }

    pub fn now(&mut self) -> Moment {
        self.clock += 1;
        Moment(self.clock)
    }

    fn mark(&mut self, source: usize) -> Mark {
        Mark { source, moment: self.now(), at: Instant::now() }
    }

    pub fn is_filled(&self) -> bool {
        self.sources.iter().all(|source| source.listed.is_some())
    }

    pub fn has_listed_since(&self, source: usize, moment: Moment) -> bool {
        self.sources[source].listed.is_some_and(|began| began > moment)
    }

    pub fn has_reached(&self, source: usize, version: u64) -> bool {
        self.sources[source].reached.is_some_and(|reached| reached >= version)
    }

    pub fn advance(&mut self, source: usize, version: &str) {
        self.sources[source].reached = ordinal(version);
    }

    /// Whether a watch event is news for its key.
    pub fn admits_event(&mut self, key: &Key, version: &str) -> bool {
        let (Some((floor, _)), Some(version)) = (self.floors.get(key), ordinal(version)) else { return true };
        let floor = *floor;
        if version >= floor {
            self.floors.remove(key);
        }
        version > floor
    }

    /// Whether the state of `key` as of `version` is news. If so, that becomes its floor.
    pub fn admits_own(&mut self, source: usize, key: &Key, version: u64) -> bool {
        if self.has_reached(source, version)
            || self.floors.get(key).is_some_and(|(floor, _)| *floor >= version)
        {
            return false;
        }
        let mark = self.mark(source);
        self.floors.insert(key.clone(), (version, mark));
        true
    }

    pub fn note_own_write(&mut self, source: usize, write: Witness) {
        self.sources[source].last_own_write = Some(write);
    }

    /// Our last write, unless the watch or a list has passed it.
    pub fn unconfirmed_write(&self, source: usize) -> Option<&Witness> {
        self.sources[source].last_own_write.as_ref().filter(|write| match write.fate {
            Fate::Deleted => self.is_dead(&write.uid),
            Fate::Saved(_) | Fate::Departed(_) => self.has_floor(&write.key),
        })
    }

    pub fn has_floor(&self, key: &Key) -> bool {
        self.floors.contains_key(key)
    }

    pub fn bury(&mut self, source: usize, uid: &str) {
        let mark = self.mark(source);
        self.dead.insert(uid.into(), mark);
    }

    pub fn is_dead(&self, uid: &str) -> bool {
        self.dead.contains_key(uid)
    }

    /// Notes a delete event. `for_good` is false in a filtered cache, where the object may come back.
    pub fn note_departure(&mut self, uid: &str, for_good: bool) {
        if for_good {
            self.dead.remove(uid);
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
    pub fn listed(&mut self, source: usize, began: Moment, version: &str) {
        let reached = ordinal(version);
        self.sources[source].reached = reached;
        self.sources[source].listed = Some(began);
        let outlives = |mark: &Mark| mark.source != source || mark.moment > began;
        self.dead.retain(|_, mark| outlives(mark));
        self.floors
            .retain(|_, (floor, mark)| outlives(mark) && (mark.source != source || Some(*floor) > reached));
    }

    pub fn sweep(&mut self) {
        let is_young = |mark: &Mark| mark.at.elapsed() < MARK_LIFETIME;
        let sources = &self.sources;
        self.floors.retain(|_, (floor, mark)| is_young(mark) && Some(*floor) > sources[mark.source].reached);
        self.dead.retain(|_, mark| is_young(mark));
        self.floors.shrink_to(self.floors.len() * 2);
        self.dead.shrink_to(self.dead.len() * 2);
    }
}
