//! Which keys this process may start when replicas share the work, and which buckets have one running.
//!
//! Both are under one lock. So once a bucket is closed and not among the busy ones, none of its keys runs or can start.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use remuda_rest::Key;
use tokio::sync::Notify;

use crate::buckets::Buckets;

pub(crate) struct Division {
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
        Self { state: Mutex::default(), drained: Notify::new(), memory }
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
