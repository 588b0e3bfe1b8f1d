//! Finds out which of our own runs caused a change in a cache, so that keys that keep waking each other can be slowed
//! down.
//!
//! A write reaches the caches before its call returns. So listeners see its change while the write is still in flight,
//! and nothing has to be kept afterwards. The watch may deliver the change before the response arrives. The change is
//! then presumed to be the write's. If the response shows otherwise, the key is woken again as by somebody else's
//! change.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use remuda_rest::{__private::WriteKind, Key, ResourceType};

use super::{Cause, RUN, Run, Trigger, Wakeup, cause::ChangeId};
use crate::support::next_number;

/// Where a series of writes began, and how many *laps*, or rounds of writes, it has gone through. In a loop the origin
/// stays the same and the laps grow. In a chain of keys that settles, each key writes only a few times for each origin.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Lineage {
    /// A number for the latest cause that was not one of our writes.
    origin: u64,
    /// How often the keys on the way have all written since then.
    pub laps: u32,
}

impl Lineage {
    /// Starts at an outside cause.
    pub fn fresh() -> Self {
        Self { origin: next_number(), laps: 0 }
    }

    pub fn next_lap(self) -> Self {
        Self { laps: self.laps.saturating_add(1), ..self }
    }

    /// The new lineage of a key that is woken by a write with the lineage `waker`.
    pub fn woken_by(self, waker: Self) -> Self {
        if waker.origin > self.origin {
            return Self { origin: waker.origin, laps: 0 };
        }
        // Runs overlap, so a write that is only one lap behind does not lower the count.
        Self { laps: self.laps.min(waker.laps.saturating_add(1)), ..self }
    }
}

/// The writes in flight that can be part of a loop: a key's own status, and all that a failing key writes.
#[derive(Default)]
pub(crate) struct WritesInFlight(Mutex<BTreeMap<u64, PendingWrite>>);

struct PendingWrite {
    resource: ResourceType,
    /// `None` if the server picks the objects or the name.
    key: Option<Key>,
    run: Arc<Run>,
    unconfirmed: Vec<Arc<UnconfirmedEcho>>,
}

impl PendingWrite {
    fn may_change(&self, resource: &ResourceType, key: &Key) -> bool {
        self.key.as_ref().is_none_or(|written| written == key)
            && self.resource.api().plural == resource.api().plural
            && self.resource.api().group == resource.api().group
    }
}

/// A change that is presumed to come from one of the writes that have no response yet. It is dropped when the last one
/// ends.
struct UnconfirmedEcho {
    runs: Vec<Arc<Run>>,
    revision: ChangeId,
    wakeup: Wakeup,
}

impl Drop for UnconfirmedEcho {
    fn drop(&mut self) {
        if !self.runs.iter().any(|run| run.made(&self.revision)) {
            self.wakeup.as_outside_cause();
        }
    }
}

/// Marks a write as finished when dropped.
pub(crate) struct InFlight {
    writes: Arc<WritesInFlight>,
    number: u64,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        // Dropping the write may wake keys, which must not happen under the lock.
        let _ended = self.writes.0.lock().remove(&self.number);
    }
}

impl WritesInFlight {
    /// Notes a write of the present run, if there is one, before it is sent.
    pub fn begin(
        self: &Arc<Self>,
        resource: &ResourceType,
        key: Option<&Key>,
        kind: WriteKind<'_>,
    ) -> Option<InFlight> {
        let run = RUN.try_with(Arc::clone).ok()?;
        let own_status =
            matches!(kind, WriteKind::Status) && key == Some(&run.key) && *resource == run.resource;
        if !own_status && run.history.failures == 0 {
            return None;
        }
        let key = key.filter(|key| !key.name().is_empty()).cloned();
        let write = PendingWrite { resource: resource.clone(), key, run, unconfirmed: Vec::new() };
        let number = next_number();
        self.0.lock().insert(number, write);
        Some(InFlight { writes: self.clone(), number })
    }

    /// The run whose write caused `trigger`, or is presumed to have. If the presumption proves wrong, `wakeup` is
    /// called.
    pub fn author_of(&self, trigger: &Trigger, wakeup: impl FnOnce() -> Wakeup) -> Option<Arc<Run>> {
        let (Cause::Created(resource, key) | Cause::Changed(resource, key) | Cause::Deleted(resource, key)) =
            &trigger.cause
        else {
            return None;
        };
        let revision = trigger.revision?;
        let mut flights = self.0.lock();
        let suspects: Vec<_> =
            flights.values_mut().filter(|flight| flight.may_change(resource, key)).collect();
        if let Some(author) = suspects.iter().find(|flight| flight.run.made(&revision)) {
            return Some(author.run.clone());
        }
        let presumed = suspects.first()?.run.clone();
        let runs = suspects.iter().map(|flight| flight.run.clone()).collect();
        // This reference is dropped before the lock is, so the last reference always belongs to a pending write.
        let echo = Arc::new(UnconfirmedEcho { runs, revision, wakeup: wakeup() });
        suspects.into_iter().for_each(|flight| flight.unconfirmed.push(echo.clone()));
        Some(presumed)
    }
}
