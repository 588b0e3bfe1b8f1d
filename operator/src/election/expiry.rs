//! Tells when a Lease that a rival may hold can be taken, by the observer's clock alone.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use remuda_generic::__private::Handover;
use tokio::time::Instant;

use super::lock::{Lock, handover_in, holder};

/// The last state seen of the Lease, and when it may be taken if it stays so.
#[derive(Default)]
pub(crate) struct Expiry {
    observed: Option<ObservedRecord>,
    inherited: Handover,
}

struct ObservedRecord {
    /// `None` if there is no Lease.
    record: Option<LeaseSpec>,
    /// How long the holder may work after a renewal.
    term: Duration,
    free_at: Instant,
}

/// How long others must wait after a renewal. `ours` stands in where the Lease does not say.
pub(crate) fn term_of(lease: &Lease, ours: Duration) -> Duration {
    let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
    seconds.map_or(ours, |seconds| Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

impl Expiry {
    pub fn free_at(&self) -> Option<Instant> {
        self.observed.as_ref().map(|observed| observed.free_at)
    }

    /// What whoever takes the Lease from the last other holder that was seen must catch up with.
    pub fn inherited(&self) -> Handover {
        self.inherited.clone()
    }

    /// Tells when the Lease may be taken.
    pub fn observe(&mut self, lock: &Lock, seen: Option<&Lease>) -> Instant {
        let record = seen.map(|lease| lease.spec.clone().unwrap_or_default());
        let earlier = self.observed.as_ref();
        if let Some(unchanged) = earlier.filter(|earlier| earlier.record == record) {
            return unchanged.free_at;
        }
        let foreign = seen.filter(|lease| !lock.is_ours(lease));
        let rival = foreign.and_then(holder);
        let term = match (seen, rival) {
            // Deleting a Lease does not stop its holder, who will create it again if it lives.
            (None, _) => earlier.map_or(Duration::ZERO, |earlier| earlier.term),
            (Some(_), None) => Duration::ZERO,
            (Some(lease), Some(_)) => term_of(lease, lock.timings.lease_duration),
        };
        match (seen, foreign) {
            _ if !term.is_zero() => self.inherited = Handover::expired(),
            (_, Some(freed)) => self.inherited = handover_in(freed),
            // Somebody may have come and gone before it was deleted.
            (None, _) if earlier.is_some() => self.inherited = Handover::unknown(),
            _ => {}
        }
        let known = earlier.and_then(|earlier| earlier.record.as_ref()?.holder_identity.as_deref());
        if let Some(leader) = rival.filter(|rival| Some(*rival) != known) {
            tracing::info!(lease = %lock.key, leader, "standing by");
        }
        self.observed.insert(ObservedRecord { record, term, free_at: Instant::now() + term }).free_at
    }
}
