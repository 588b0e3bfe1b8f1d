//! Which key runs next: the order of waiting keys, and the rule that a key runs once at a time.

use std::{collections::BTreeMap, hash::Hash};

use foldhash::HashMap;
use tokio::time::Instant;

/// While both lanes hold keys, every this-many-th turn goes to the backlog.
const BACKLOG_TURN: u32 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Fresh,
    Backlog,
}

/// Where a key is in a queue, and since or until when.
pub(crate) enum Position {
    Running(Instant),
    Ready(Instant),
    Delayed(Instant),
}

struct Waiting {
    lane: Lane,
    place: u64,
    since: Instant,
}

struct Running {
    since: Instant,
    again: Option<Lane>,
}

pub(super) struct Lanes<T> {
    lanes: [BTreeMap<u64, T>; 2],
    waiting: HashMap<T, Waiting>,
    running: HashMap<T, Running>,
    places: u64,
    turns: u32,
}

impl<T: Clone + Eq + Hash> Lanes<T> {
    pub fn new() -> Self {
        Self {
            lanes: Default::default(),
            waiting: HashMap::default(),
            running: HashMap::default(),
            places: 0,
            turns: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Tells whether this asks for a run that was not already due.
    pub fn push(&mut self, key: T, lane: Lane, now: Instant) -> bool {
        if let Some(running) = self.running.get_mut(&key) {
            return running.again.replace(running.again.map_or(lane, |asked| asked.min(lane))).is_none();
        }
        let since = match self.waiting.get(&key) {
            Some(waiting) if waiting.lane <= lane => return false,
            Some(waiting) => {
                self.lanes[waiting.lane as usize].remove(&waiting.place);
                waiting.since
            }
            None => now,
        };
        self.places += 1;
        self.lanes[lane as usize].insert(self.places, key.clone());
        self.waiting.insert(key, Waiting { lane, place: self.places, since }).is_none()
    }

    /// Starts the next key, and tells since when it waited.
    pub fn pop(&mut self, now: Instant) -> Option<(T, Instant)> {
        let [fresh, backlog] = &mut self.lanes;
        self.turns = if fresh.is_empty() || backlog.is_empty() { 0 } else { self.turns + 1 };
        let lane = if fresh.is_empty() || self.turns == BACKLOG_TURN { backlog } else { fresh };
        self.turns %= BACKLOG_TURN;
        let (_, key) = lane.pop_first()?;
        let waiting = self.waiting.remove(&key)?;
        if self.waiting.is_empty() {
            self.waiting.shrink_to(64);
        }
        self.running.insert(key.clone(), Running { since: now, again: None });
        Some((key, waiting.since))
    }

    pub fn discard_where(&mut self, is_unwanted: impl Fn(&T) -> bool) {
        for (_, waiting) in self.waiting.extract_if(|key, _| is_unwanted(key)) {
            self.lanes[waiting.lane as usize].remove(&waiting.place);
        }
    }

    /// Ends a run, and tells since when it ran.
    pub fn finish(&mut self, key: &T, now: Instant) -> Option<Instant> {
        let running = self.running.remove(key)?;
        if let Some(lane) = running.again {
            self.push(key.clone(), lane, now);
        }
        Some(running.since)
    }

    pub fn position(&self, key: &T) -> Option<Position> {
        let running = self.running.get(key).map(|running| Position::Running(running.since));
        running.or_else(|| self.waiting.get(key).map(|waiting| Position::Ready(waiting.since)))
    }

    pub fn running_since(&self) -> impl Iterator<Item = Instant> {
        self.running.values().map(|running| running.since)
    }
}
