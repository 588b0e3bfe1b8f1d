//! Tells a change that a run of this factory made from somebody else's, and how far it is from an outside cause.
//!
//! A write is in the caches before its call returns. So its change is told while the write is in flight, and nothing
//! has to be kept afterwards. The watch may bring the change before the answer does. It is then presumed to be the
//! write's, and if the answer shows otherwise, the key is woken again.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;
use remuda_rest::{__private::WriteKind, Key, ResourceType};

use super::{Cause, RUN, Run, Trigger, Wakeup, cause::ChangeId};

/// Where a series of writes comes from. In a loop the origin stays and the laps grow. In a chain that settles, each key
/// writes only a few times for each origin, however long the chain is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Lineage {
    /// Numbers the latest outside cause that led here.
    origin: u64,
    /// How often the keys on the way have all written since then.
    pub laps: u32,
}

impl Lineage {
    /// Starts at an outside cause.
    pub fn fresh() -> Self {
        static ORIGINS: AtomicU64 = AtomicU64::new(1);
        Self { origin: ORIGINS.fetch_add(1, Ordering::Relaxed), laps: 0 }
    }

    pub fn next_lap(self) -> Self {
        Self { laps: self.laps.saturating_add(1), ..self }
    }

    /// What becomes of a key's lineage when a write with the lineage `waker` wakes it.
    pub fn woken_by(self, waker: Self) -> Self {
        if waker.origin > self.origin {
            return Self { origin: waker.origin, laps: 0 };
        }
        // Runs overlap, so a write that is one lap behind is no news.
        Self { laps: self.laps.min(waker.laps.saturating_add(1)), ..self }
    }
}

/// The writes in flight that can be part of a loop: a key's own status, and all that a failing key writes.
#[derive(Default)]
pub(crate) struct WritesInFlight(Mutex<PendingWrites>);

#[derive(Default)]
struct PendingWrites {
    all: Vec<PendingWrite>,
    begun: u64,
}

struct PendingWrite {
    number: u64,
    resource: ResourceType,
    /// Absent where the server picks the objects or the name.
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

/// A change that was put down to writes that had no answer yet. It is dropped when the last of them ends.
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

/// Ends a write's flight when dropped.
pub(crate) struct InFlight {
    writes: Arc<WritesInFlight>,
    number: u64,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut flights = self.writes.0.lock();
        let place = flights.all.iter().position(|flight| flight.number == self.number);
        let landed = place.map(|place| flights.all.swap_remove(place));
        // Its presumptions wake keys, which must not happen under this lock.
        drop(flights);
        drop(landed);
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
        let mut flights = self.0.lock();
        flights.begun += 1;
        let number = flights.begun;
        flights.all.push(PendingWrite {
            number,
            resource: resource.clone(),
            key,
            run,
            unconfirmed: Vec::new(),
        });
        Some(InFlight { writes: self.clone(), number })
    }

    /// The run that made the change behind `trigger`, or is presumed to have. In that case `wakeup` follows if it did not.
    pub fn author_of(&self, trigger: &Trigger, wakeup: impl FnOnce() -> Wakeup) -> Option<Arc<Run>> {
        let (Cause::Created(resource, key) | Cause::Changed(resource, key) | Cause::Deleted(resource, key)) =
            &trigger.cause
        else {
            return None;
        };
        let revision = trigger.revision?;
        let mut flights = self.0.lock();
        let suspects: Vec<_> =
            flights.all.iter_mut().filter(|flight| flight.may_change(resource, key)).collect();
        if let Some(author) = suspects.iter().find(|flight| flight.run.made(&revision)) {
            return Some(author.run.clone());
        }
        let presumed = suspects.first()?.run.clone();
        let runs = suspects.iter().map(|flight| flight.run.clone()).collect();
        // This reference goes before the lock does, so the last one is always a flight's.
        let echo = Arc::new(UnconfirmedEcho { runs, revision, wakeup: wakeup() });
        suspects.into_iter().for_each(|flight| flight.unconfirmed.push(echo.clone()));
        Some(presumed)
    }
}
