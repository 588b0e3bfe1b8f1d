//! Decides when a replica may take a Lease from another holder, and what its caches must then catch up with. No I/O.
//!
//! A Lease expires when the observer has seen it unchanged for its duration. The times in the Lease are never compared with
//! a clock, so the replicas' clocks need not agree.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use remuda_generic::__private::Handover;

use super::{fields, machine::Context};

#[derive(Default)]
pub(crate) struct ExpiryTracker {
    observed: Option<Observation>,
    /// What the last holder, if it was another replica, may have written. This replica's caches must show that before it works.
    pub handover: Handover,
}

struct Observation {
    /// `None` if the Lease does not exist.
    spec: Option<LeaseSpec>,
    /// How long another holder may work after a renewal. Zero if there is no other holder.
    duration: Duration,
    free_at: Instant,
}

impl ExpiryTracker {
    /// When the Lease may be taken, if it does not change.
    pub fn free_at(&self) -> Option<Instant> {
        self.observed.as_ref().map(|observed| observed.free_at)
    }

    /// Takes in the Lease as a read has just returned it.
    pub fn observe(&mut self, seen: Option<&Lease>, cx: &Context) {
        let spec = seen.map(|lease| lease.spec.clone().unwrap_or_default());
        let earlier = self.observed.as_ref();
        if earlier.is_some_and(|earlier| earlier.spec == spec) {
            return;
        }
        let not_held_here = seen.filter(|lease| fields::holder(lease) != Some(&cx.identity));
        let other_holder = not_held_here.and_then(fields::holder);
        let duration = match (seen, other_holder) {
            // Deleting a Lease does not stop its holder, which creates the Lease again if it is still running.
            (None, _) => earlier.map_or(Duration::ZERO, |earlier| earlier.duration),
            (Some(_), None) => Duration::ZERO,
            (Some(lease), Some(_)) => fields::duration(lease, cx.timings.lease_duration),
        };
        match (seen, not_held_here) {
            _ if !duration.is_zero() => self.handover = Handover::expired(),
            (_, Some(released)) => self.handover = fields::handover(released),
            // Another replica may have held the Lease between the last read and the deletion.
            (None, _) if earlier.is_some() => self.handover = Handover::unknown(),
            _ => {}
        }
        let known = earlier.and_then(|earlier| earlier.spec.as_ref()?.holder_identity.as_deref());
        if let Some(leader) = other_holder.filter(|other_holder| Some(*other_holder) != known) {
            tracing::info!(lease = %cx.lease, leader, "standing by, because another replica holds the Lease");
        }
        self.observed = Some(Observation { spec, duration, free_at: cx.now() + duration });
    }
}
