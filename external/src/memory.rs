//! What a process remembers about an object between its runs. Losing it makes a recovery slower, and never wrong.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    Details,
    calls::{Call, CallError},
    record::Record,
};

#[derive(Default)]
pub(crate) struct Memory {
    /// The create, update or delete that runs in the background.
    pub call: Option<(Call, oneshot::Receiver<CallResult>)>,
    /// How the last such call ended, until the resource is as it should be.
    pub last_call: Option<LastCall>,
    pub correction: Option<Correction>,
    /// What a create returned for the Secret, until that is saved.
    pub unsaved_details: Details,
    /// Since when the resource of this record has not been found.
    pub absent: Option<(Record, Instant)>,
    /// Since when the object has been waiting for the provider. The longer it has, the less often it is polled.
    pub waiting_since: Option<Instant>,
    /// The password that the last update gave the provider, until the Secret says so.
    pub sent_password: Option<String>,
    pub is_delete_accepted: bool,
    /// The finalizer may come off.
    pub is_released: bool,
}

/// What a call in the background leaves for the next run.
#[derive(Default)]
pub(crate) struct CallResult {
    pub problem: Option<CallError>,
    pub correction: Option<Correction>,
    pub details: Details,
    pub sent_password: Option<String>,
}

/// The result of a create that may not be saved yet. If the object still has the record `mark`, which says that the create
/// is open, the next run saves `replacement`.
pub(crate) struct Correction {
    pub mark: Record,
    pub replacement: Record,
}

pub(crate) struct LastCall {
    pub call: Call,
    pub problem: Option<CallError>,
    /// The calls that have failed in a row.
    pub failures: u32,
    /// A hash of the object as it was when the call began. If the object changes, the next call need not wait.
    pub object_hash: u64,
    pub ended: Instant,
}

/// The memories of all objects, by UID, each with the time of its last run.
#[derive(Default)]
pub(crate) struct Memories(Mutex<HashMap<String, (SharedMemory, Instant)>>);

/// A run holds the lock. If the run is cancelled, the memory stays.
type SharedMemory = Arc<tokio::sync::Mutex<Memory>>;

impl Memories {
    /// Before the table grows, it forgets the objects that have not run for `lifetime`, which are gone or on another shard.
    pub fn of(&self, uid: &str, lifetime: Duration) -> SharedMemory {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|_, (_, last_run)| last_run.elapsed() < lifetime);
        }
        let (memory, last_run) =
            all.entry(uid.to_owned()).or_insert_with(|| (Arc::default(), Instant::now()));
        *last_run = Instant::now();
        memory.clone()
    }

    pub fn forget(&self, uid: &str) {
        self.0.lock().remove(uid);
    }
}
