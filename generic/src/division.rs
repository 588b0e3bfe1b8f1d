//! Which keys this process may start when replicas share the work, and which buckets have one running.
//!
//! Both are under one lock. So once a bucket is closed and not among the busy ones, none of its keys runs or can start.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    time::Duration,
};

use parking_lot::Mutex;
use remuda_rest::Key;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::buckets::Buckets;

tokio::task_local! {
    static EVERYWHERE: ();
}

/// Marks code that each replica runs alike.
pub(crate) fn everywhere<F: Future>(future: F) -> impl Future<Output = F::Output> {
    EVERYWHERE.scope((), future)
}

pub(crate) fn runs_everywhere() -> bool {
    EVERYWHERE.try_with(|()| ()).is_ok()
}

/// An `enqueue` for another replica. In JSON it is the resource and the key, which is null for all keys.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Referral(pub(crate) String, pub(crate) Option<String>);

/// Referrals that wait to be sent: in order, and each once.
#[derive(Default)]
struct Referrals {
    order: VecDeque<Referral>,
    all: HashSet<Referral>,
}

pub(crate) struct Division {
    referrals: Mutex<Referrals>,
    /// No other lock is taken under it.
    state: Mutex<State>,
    /// Notified when the last running key of a closed bucket ends.
    pub drained: Notify,
    /// How long a key of another replica is remembered if it has no object.
    pub memory: Duration,
}

#[derive(Default)]
struct State {
    open: Buckets,
    /// How many keys run in each bucket that has any.
    running: BTreeMap<usize, usize>,
}

/// Keeps a bucket busy until it is dropped.
pub(crate) struct Admission<'a> {
    division: &'a Division,
    bucket: usize,
}

impl Division {
    pub fn new(memory: Duration) -> Self {
        Self { referrals: Mutex::default(), state: Mutex::default(), drained: Notify::new(), memory }
    }

    pub fn owns(&self, key: &Key) -> bool {
        let bucket = Buckets::of(key);
        self.state.lock().open.contains(bucket)
    }

    /// `None` if the key may not start.
    pub fn admit(&self, key: &Key) -> Option<Admission<'_>> {
        let bucket = Buckets::of(key);
        let mut state = self.state.lock();
        if !state.open.contains(bucket) {
            return None;
        }
        *state.running.entry(bucket).or_default() += 1;
        Some(Admission { division: self, bucket })
    }

    pub fn refer(&self, referral: Referral) {
        let mut referrals = self.referrals.lock();
        if referrals.all.insert(referral.clone()) {
            referrals.order.push_back(referral);
        }
    }

    pub fn next_referral(&self) -> Option<Referral> {
        let mut referrals = self.referrals.lock();
        let next = referrals.order.pop_front();
        match &next {
            Some(next) => _ = referrals.all.remove(next),
            None => *referrals = Referrals::default(),
        }
        next
    }

    pub fn opened(&self) -> Buckets {
        self.state.lock().open.clone()
    }

    pub fn open(&self, buckets: &Buckets) {
        let mut state = self.state.lock();
        state.open = state.open.union(buckets);
    }

    pub fn close(&self, buckets: &Buckets) {
        let mut state = self.state.lock();
        state.open = state.open.difference(buckets);
    }

    pub fn busy(&self) -> Buckets {
        self.state.lock().running.keys().copied().collect()
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let mut state = self.division.state.lock();
        let Some(running) = state.running.get_mut(&self.bucket) else { return };
        *running -= 1;
        if *running == 0 {
            state.running.remove(&self.bucket);
            if !state.open.contains(self.bucket) {
                self.division.drained.notify_one();
            }
        }
    }
}
