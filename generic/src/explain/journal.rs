//! The last runs of a factory's keys, within a fixed number of bytes.
//!
//! A key is on one of three shelves, by how its runs went. Each shelf has room of its own, and when that is used up drops
//! the key that was touched longest ago. So healthy keys push out only healthy ones.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use remuda_rest::Key;

use super::{
    listed::Listed,
    model::Urgency,
    record::{ChildState, Outcome, Read, Request, RunRecord, Waking},
};
use crate::run::Cause;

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
enum Shelf {
    #[default]
    Healthy,
    Deleted,
    Troubled,
}

impl Shelf {
    fn room(self) -> usize {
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
    /// No other lock is taken under either.
    shelves: Mutex<Shelves>,
    replicas: Mutex<Arc<Vec<Replica>>>,
}

/// Another replica that is at work.
pub(crate) struct Replica {
    pub identity: String,
    pub has: Box<dyn Fn(&Key) -> bool + Send + Sync>,
}

#[derive(Default)]
struct Shelves {
    /// Boxed, so that the spare room of the table is small.
    pages: HashMap<Id, Box<Page>>,
    /// For each shelf, its keys by when they were last touched, and their weight.
    order: [BTreeMap<u64, Id>; 3],
    weights: [usize; 3],
    touches: u64,
}

#[derive(Default)]
struct Page {
    /// The latest first, each with its weight.
    runs: VecDeque<(Arc<RunRecord>, usize)>,
    /// What has woken it since its last run began, besides what the controller itself remembers.
    causes: Listed<Waking>,
    rate: Rate,
    shelf: Shelf,
    touched: u64,
    weight: usize,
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
pub(crate) struct Past {
    /// The latest first.
    pub runs: Vec<Arc<RunRecord>>,
    /// Its runs in a minute, if it is hot.
    pub hot: Option<u32>,
}

impl Journal {
    /// Notes more causes of the key's next run.
    pub fn woken<'a>(
        &self,
        controller: u64,
        key: &Key,
        causes: impl IntoIterator<Item = &'a Cause>,
        is_own_write: bool,
    ) {
        self.shelves.lock().touch((controller, key.clone()), |page| {
            causes.into_iter().for_each(|cause| add_cause(&mut page.causes, cause, is_own_write));
        });
    }

    /// The causes of the run that begins: those that the controller remembers, and those noted since the last.
    pub fn take_causes<'a>(
        &self,
        controller: u64,
        key: &Key,
        remembered: impl IntoIterator<Item = &'a Cause>,
    ) -> Listed<Waking> {
        let id = (controller, key.clone());
        let noted = self.shelves.lock().pages.get_mut(&id).map(|page| std::mem::take(&mut page.causes));
        let mut causes = noted.unwrap_or_default();
        for cause in remembered {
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
        let weight = weigh(&run);
        let run = Arc::new(run);
        self.shelves.lock().touch((controller, key.clone()), |page| {
            let is_unfinished = is_troubled || run.is_unfinished();
            page.runs.truncate(MOST_RUNS - 1);
            page.runs.push_front((run, weight));
            page.rate.count();
            // In a fight, runs that repair alternate with runs that fail.
            let has_failed = || page.runs.iter().any(|(run, _)| has_failed(run));
            page.shelf = match is_present {
                _ if is_unfinished => Shelf::Troubled,
                false => Shelf::Deleted,
                true if has_failed() || page.rate.if_hot().is_some() => Shelf::Troubled,
                true => Shelf::Healthy,
            };
        });
    }

    pub fn past(&self, controller: u64, key: &Key) -> Past {
        let shelves = self.shelves.lock();
        let Some(page) = shelves.pages.get(&(controller, key.clone())) else { return Past::default() };
        Past { runs: page.runs.iter().map(|(run, _)| run.clone()).collect(), hot: page.rate.if_hot() }
    }

    /// The keys of a controller whose runs show a need for attention, and how urgent that is.
    pub fn troubled(&self, controller: u64) -> Vec<(Key, Urgency)> {
        let shelves = self.shelves.lock();
        let ids = shelves.order[Shelf::Troubled as usize].values().filter(|id| id.0 == controller);
        let urgency = |page: &Page| {
            let (last, _) = page.runs.front()?;
            let has = |outcome| last.handlers.iter().any(|handler| handler.outcome == outcome);
            let is_fighting = page.runs.iter().any(|(run, _)| run.recent_fights().next().is_some());
            let others = [
                (has(Outcome::Failed) || is_fighting).then_some(Urgency::Failing),
                page.rate.if_hot().map(|_| Urgency::Hot),
                has(Outcome::NotYet).then_some(Urgency::Waiting),
            ];
            last.unready().map(|child| child.state.urgency()).chain(others.into_iter().flatten()).min()
        };
        ids.filter_map(|id| Some((id.1.clone(), urgency(shelves.pages.get(id)?)?))).collect()
    }

    /// The bytes that are counted against the bound.
    pub fn weight(&self) -> usize {
        self.shelves.lock().weights.iter().sum()
    }

    pub fn set_replicas(&self, replicas: Vec<Replica>) {
        *self.replicas.lock() = Arc::new(replicas);
    }

    pub fn replicas(&self) -> Arc<Vec<Replica>> {
        self.replicas.lock().clone()
    }
}

impl Shelves {
    /// Changes a page, makes it the latest of its shelf, and makes room there.
    fn touch(&mut self, id: Id, change: impl FnOnce(&mut Page)) {
        let page = self.pages.entry(id.clone()).or_default();
        self.order[page.shelf as usize].remove(&page.touched);
        self.weights[page.shelf as usize] -= page.weight;
        change(page);
        self.touches += 1;
        page.touched = self.touches;
        // Its places in the table and in the order are counted fourfold, since both have room to spare.
        page.weight = size_of::<Page>()
            + 8 * size_of::<(Id, u64)>()
            + text(id.1.as_str())
            + page.runs.capacity() * size_of::<(Arc<RunRecord>, usize)>()
            + page.runs.iter().map(|(_, weight)| weight).sum::<usize>()
            + weigh_causes(&page.causes);
        let shelf = page.shelf as usize;
        let room = page.shelf.room();
        self.weights[shelf] += page.weight;
        self.order[shelf].insert(self.touches, id);
        while self.weights[shelf] > room
            && let Some((_, oldest)) = self.order[shelf].pop_first()
        {
            self.weights[shelf] -= self.pages.remove(&oldest).map_or(0, |page| page.weight);
        }
    }
}

fn has_failed(run: &RunRecord) -> bool {
    run.handlers.iter().any(|handler| handler.outcome == Outcome::Failed)
}

fn add_cause(causes: &mut Listed<Waking>, cause: &Cause, is_own_write: bool) {
    if !causes.iter().any(|known| known.cause == *cause && known.is_own_write == is_own_write) {
        causes.add(MOST_CAUSES, || Waking { cause: cause.clone(), is_own_write });
    }
}

/// A key is counted in full, although a cache may share it.
fn text(text: &str) -> usize {
    text.len() + OVERHEAD
}

fn list<T>(items: &Vec<T>, extra: impl Fn(&T) -> usize) -> usize {
    match items.capacity() {
        0 => 0,
        room => OVERHEAD + room * size_of::<T>() + items.iter().map(extra).sum::<usize>(),
    }
}

fn weigh_causes(causes: &Listed<Waking>) -> usize {
    list(&causes.items, |waking| match &waking.cause {
        Cause::Created(_, key) | Cause::Changed(_, key) | Cause::Deleted(_, key) => text(key.as_str()),
        _ => 0,
    })
}

fn weigh(run: &RunRecord) -> usize {
    // A call may have made the description of its kind for itself.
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
        + weigh_causes(&run.causes)
        + handlers
        + reads
        + list(&run.writes.items, request)
        + list(&run.status_fields.items, |field| text(field))
        + children
}

#[cfg(test)]
mod tests {
    use super::{super::trace::Trace, *};

    #[test]
    fn healthy_keys_push_out_neither_troubled_nor_deleted_ones() {
        let journal = Journal::default();
        let run = |name: &str, is_present, is_troubled| {
            let record = Trace::begin(Listed::default(), 1).end();
            journal.ran(0, &Key::cluster(name), record, is_present, is_troubled);
        };
        run("troubled", true, true);
        run("deleted", false, false);
        (0..HOT_RUNS).for_each(|_| run("hot", true, false));
        (0..100_000).for_each(|number| run(&number.to_string(), true, false));
        let kept = ["troubled", "deleted", "hot", "0", "99999"]
            .map(|name| journal.past(0, &Key::cluster(name)).runs.len());
        assert_eq!(kept, [1, 1, MOST_RUNS, 0, 1]);
        assert!(journal.weight() <= MEMORY_BOUND);
    }
}
