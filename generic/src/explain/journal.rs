//! Keeps the last few runs of each key for explanations, within a fixed number of bytes.
//!
//! Each key is in one of three tiers: healthy, deleted or troubled. Each tier has its own share of the memory, and when
//! that is full it drops its least recently used key. So healthy keys never push out troubled ones.

use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use remuda_rest::Key;

use super::{ChildState, Listed, Outcome, Read, Request, RunRecord, Urgency, Waking, trace::Trace};
use crate::{
    cache::{Cause, RunObserver},
    controller::{ControllerContext, KeyObserver, KeyState},
    factory::Core,
};

/// The most bytes that the history of a factory takes, with those of its clusters, whatever the size of the caches.
pub const MEMORY_BOUND: usize = 16 << 20;

const MOST_RUNS: usize = 5;
const MOST_CAUSES: usize = 8;
const MINUTE: Duration = Duration::from_secs(60);
/// A key that runs this often in a minute is hot.
const HOT_RUNS: u32 = 60;
/// What is counted for each allocation, besides its contents.
const OVERHEAD: usize = 32;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Tier {
    #[default]
    Healthy,
    Deleted,
    Troubled,
}

impl Tier {
    fn capacity(self) -> usize {
        match self {
            Self::Healthy | Self::Deleted => MEMORY_BOUND / 4,
            Self::Troubled => MEMORY_BOUND / 2,
        }
    }
}

/// A controller's number, and one of its keys.
type Id = (u64, Key);

#[derive(Default)]
pub(crate) struct Journal {
    /// No other lock is taken under any of these.
    tiers: Mutex<Tiers>,
    pub replicas: Mutex<Arc<Vec<Replica>>>,
    /// The factories of other clusters that write to this journal too, by the cluster's name.
    pub clusters: Mutex<Vec<(String, Weak<Core>)>>,
}

/// Another replica that is at work.
pub(crate) struct Replica {
    pub identity: String,
    pub has: Box<dyn Fn(&Key) -> bool + Send + Sync>,
}

#[derive(Default)]
struct Tiers {
    /// Boxed, so that the spare room of the table is small.
    histories: HashMap<Id, Box<KeyHistory>>,
    /// For each tier, its keys by when they were last touched, and its size.
    order: [BTreeMap<u64, Id>; 3],
    tier_bytes: [usize; 3],
    touches: u64,
}

#[derive(Default)]
struct KeyHistory {
    /// The latest first, each with its size in bytes.
    runs: VecDeque<(Arc<RunRecord>, usize)>,
    /// What has woken it since its last run began, besides what the controller itself remembers.
    causes: Listed<Waking>,
    rate: Rate,
    tier: Tier,
    touched: u64,
    bytes: usize,
}

/// Counts runs by the minute.
#[derive(Default)]
struct Rate {
    since: Option<Instant>,
    runs: u32,
    runs_before: u32,
}

impl Rate {
    fn count(&mut self) {
        let now = Instant::now();
        let age = now - *self.since.get_or_insert(now);
        if age >= MINUTE {
            let runs_before = if age < MINUTE * 2 { self.runs } else { 0 };
            *self = Self { since: Some(now), runs: 0, runs_before };
        }
        self.runs = self.runs.saturating_add(1);
    }

    /// The runs of this minute or the last, if they are many.
    fn if_hot(&self) -> Option<u32> {
        let most = Some(self.runs.max(self.runs_before)).filter(|most| *most >= HOT_RUNS)?;
        match self.since?.elapsed() {
            age if age < MINUTE => Some(most),
            age => (age < MINUTE * 2 && self.runs >= HOT_RUNS).then_some(self.runs),
        }
    }
}

/// What the journal has of a key.
#[derive(Default)]
pub(crate) struct PastRuns {
    /// The latest first.
    pub runs: Vec<Arc<RunRecord>>,
    /// Its runs in a minute, if it is hot.
    pub hot: Option<u32>,
}

impl Journal {
    /// The factory's journal, if it keeps one.
    pub fn of(context: &ControllerContext) -> Option<Arc<Self>> {
        (context.observer.get()?.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// The causes of the run that begins: those that the controller remembers, and those noted since the last.
    fn take_causes(&self, controller: u64, key: &Key, state: &KeyState) -> Listed<Waking> {
        let id = (controller, key.clone());
        let noted =
            self.tiers.lock().histories.get_mut(&id).map(|history| std::mem::take(&mut history.causes));
        let mut causes = noted.unwrap_or_default();
        for cause in state.causes() {
            if causes.iter().all(|known| known.cause != *cause) {
                causes.items.reserve_exact(1);
                causes.items.insert(0, Waking { cause: cause.clone(), is_own_write: false });
            }
        }
        if causes.is_empty() {
            causes.items = vec![Waking { cause: Cause::Backlog, is_own_write: false }];
        }
        causes
    }

    /// `is_troubled` is what the controller knows beyond the record: that the key fails, is slowed, or is being deleted.
    pub fn ran(&self, controller: u64, key: &Key, run: RunRecord, is_present: bool, is_troubled: bool) {
        let bytes = size_of_run(&run);
        let run = Arc::new(run);
        self.tiers.lock().touch((controller, key.clone()), |history| {
            let is_unfinished = is_troubled
                || run.has(Outcome::Failed)
                || run.has(Outcome::NotYet)
                || run.unready().next().is_some();
            history.runs.truncate(MOST_RUNS - 1);
            history.runs.push_front((run, bytes));
            history.rate.count();
            // In a fight with another writer, successful repairs alternate with failures, so all the kept runs count.
            let has_failed = || history.runs.iter().any(|(run, _)| run.has(Outcome::Failed));
            history.tier = match is_present {
                _ if is_unfinished => Tier::Troubled,
                false => Tier::Deleted,
                true if has_failed() || history.rate.if_hot().is_some() => Tier::Troubled,
                true => Tier::Healthy,
            };
        });
    }

    pub fn past(&self, controller: u64, key: &Key) -> PastRuns {
        let tiers = self.tiers.lock();
        let Some(history) = tiers.histories.get(&(controller, key.clone())) else {
            return PastRuns::default();
        };
        PastRuns {
            runs: history.runs.iter().map(|(run, _)| run.clone()).collect(),
            hot: history.rate.if_hot(),
        }
    }

    /// The keys of a controller whose runs show a need for attention, and how urgent that is.
    pub fn troubled(&self, controller: u64) -> Vec<(Key, Urgency)> {
        let tiers = self.tiers.lock();
        let ids = tiers.order[Tier::Troubled as usize].values().filter(|id| id.0 == controller);
        let urgency = |history: &KeyHistory| {
            let (last, _) = history.runs.front()?;
            let is_fighting = history.runs.iter().any(|(run, _)| run.recent_fights().next().is_some());
            let others = [
                (last.has(Outcome::Failed) || is_fighting).then_some(Urgency::Failing),
                history.rate.if_hot().map(|_| Urgency::Hot),
                last.has(Outcome::NotYet).then_some(Urgency::Waiting),
            ];
            last.unready().map(|child| child.state.urgency()).chain(others.into_iter().flatten()).min()
        };
        ids.filter_map(|id| Some((id.1.clone(), urgency(tiers.histories.get(id)?)?))).collect()
    }

    /// The bytes that are counted against the bound.
    pub fn bytes(&self) -> usize {
        self.tiers.lock().tier_bytes.iter().sum()
    }
}

impl KeyObserver for Journal {
    fn note_cause(&self, controller: u64, key: &Key, cause: &Cause, is_own_write: bool) {
        self.tiers.lock().touch((controller, key.clone()), |KeyHistory { causes, .. }| {
            if !causes.iter().any(|known| known.cause == *cause && known.is_own_write == is_own_write) {
                causes.add(MOST_CAUSES, || Waking { cause: cause.clone(), is_own_write });
            }
        });
    }

    fn run_started(
        self: Arc<Self>,
        controller: u64,
        key: &Key,
        state: &KeyState,
        attempt: u32,
    ) -> Arc<dyn RunObserver> {
        let causes = self.take_causes(controller, key, state);
        let record =
            Mutex::new(RunRecord { started: Timestamp::now(), attempt, causes, ..RunRecord::default() });
        Arc::new(Trace { journal: self, controller, key: key.clone(), began: Instant::now(), record })
    }
}

impl Tiers {
    /// Changes a key's history, marks it as the most recently used in its tier, and drops old keys if the tier is full.
    fn touch(&mut self, id: Id, change: impl FnOnce(&mut KeyHistory)) {
        let history = self.histories.entry(id.clone()).or_default();
        self.order[history.tier as usize].remove(&history.touched);
        self.tier_bytes[history.tier as usize] -= history.bytes;
        change(history);
        self.touches += 1;
        history.touched = self.touches;
        // The key's slots in the table and in the order count fourfold, because both collections have spare capacity.
        history.bytes = size_of::<KeyHistory>()
            + 8 * size_of::<(Id, u64)>()
            + text(id.1.as_str())
            + history.runs.capacity() * size_of::<(Arc<RunRecord>, usize)>()
            + history.runs.iter().map(|(_, bytes)| bytes).sum::<usize>()
            + size_of_causes(&history.causes);
        let tier = history.tier as usize;
        let capacity = history.tier.capacity();
        self.tier_bytes[tier] += history.bytes;
        self.order[tier].insert(self.touches, id);
        while self.tier_bytes[tier] > capacity
            && let Some((_, oldest)) = self.order[tier].pop_first()
        {
            self.tier_bytes[tier] -= self.histories.remove(&oldest).map_or(0, |history| history.bytes);
        }
    }
}

/// A key is counted in full, although a cache may share it.
fn text(text: &str) -> usize {
    text.len() + OVERHEAD
}

fn list<T>(items: &Vec<T>, extra: impl Fn(&T) -> usize) -> usize {
    match items.capacity() {
        0 => 0,
        capacity => OVERHEAD + capacity * size_of::<T>() + items.iter().map(extra).sum::<usize>(),
    }
}

fn size_of_causes(causes: &Listed<Waking>) -> usize {
    list(&causes.items, |waking| match &waking.cause {
        Cause::Created(_, key) | Cause::Changed(_, key) | Cause::Deleted(_, key) => text(key.as_str()),
        _ => 0,
    })
}

fn size_of_run(run: &RunRecord) -> usize {
    // A request may own its `ResourceType`, which takes about this many bytes.
    const KIND: usize = 384;
    // The lists and boxes of a failure, besides its text.
    const FAILURE: usize = 768;
    let optional = |part: Option<&str>| part.map_or(0, text);
    let request = |request: &Request| {
        KIND + optional(request.key.as_ref().map(Key::as_str)) + optional(request.subresource.as_deref())
    };
    let reads = list(&run.reads.items, |read| match read {
        Read::Object { key, .. } => text(key.as_str()),
        Read::List { namespace, .. } => optional(namespace.as_deref()),
        Read::Index { index, .. } => text(index),
        Read::Request(sent) => request(sent),
    });
    let handlers = list(&run.handlers, |handler| {
        text(&handler.name) + list(&handler.failures.items, |failure| FAILURE + 2 * failure.to_string().len())
    });
    let children = run.children.as_ref().map_or(0, |children| {
        list(&children.items, |child| {
            let why = match &child.state {
                ChildState::Failed { why } | ChildState::InProgress { why } => optional(why.as_deref()),
                _ => 0,
            };
            text(&child.group) + text(&child.kind) + text(child.key.as_str()) + why
        })
    });
    size_of::<RunRecord>()
        + OVERHEAD
        + size_of_causes(&run.causes)
        + handlers
        + reads
        + list(&run.writes.items, request)
        + list(&run.status_fields.items, |field| text(field))
        + children
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn healthy_keys_push_out_neither_troubled_nor_deleted_ones() {
        let journal = Arc::<Journal>::default();
        let run = |name: &str, is_present, is_troubled| {
            let trace = journal.clone().run_started(0, &Key::cluster(name), &KeyState::default(), 1);
            trace.ended(is_present, is_troubled);
        };
        run("troubled", true, true);
        run("deleted", false, false);
        (0..HOT_RUNS).for_each(|_| run("hot", true, false));
        (0..100_000).for_each(|number| run(&number.to_string(), true, false));
        let kept = ["troubled", "deleted", "hot", "0", "99999"]
            .map(|name| journal.past(0, &Key::cluster(name)).runs.len());
        assert_eq!(kept, [1, 1, MOST_RUNS, 0, 1]);
        assert!(journal.bytes() <= MEMORY_BOUND);
    }
}
