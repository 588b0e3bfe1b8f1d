//! The Lease that all shards hold together, under one identity. No I/O.
//!
//! Plain leader election would use the same Lease, so replicas without sharding stand by while any shard may work.
//!
//! Each member counts the Lease's duration from a time that it knows to be before some renewal: when it sent a renewal
//! itself, or when it sent the last list that did not show the renewal yet. A member renews only if it has seen no other
//! member do so, and so the group writes about as often as one leader would.
//!
//! A member *enrols* by writing this Lease after its own. The last member to leave releases the Lease at the resourceVersion
//! from a list that shows no other member, so the release fails if another member has enrolled since.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::ResourceExt;
use remuda_generic::{
    __private::{Buckets, Handover},
    apply::name::safe_concat_name,
};

use crate::{
    Loss,
    lease::{expiry::ExpiryTracker, fields, machine::Context},
};

/// Labels the group's Lease and the members' Leases, so that one list shows them all.
pub(super) const LABEL: &str = "remuda/sharding";

/// The group's Lease lasts this many times as long as a member's. Learning of another member's renewal can take two rounds
/// of several requests and a further list, whereas a leader needs one request.
const DURATION_FACTOR: u32 = 4;

/// Replicas that divide keys in another way have another identity, and so stand by as under any other holder.
pub(crate) fn group_identity() -> String {
    format!("remuda-shards-{}", Buckets::COUNT)
}

/// The name of the group's Lease, cut to fit a label.
pub(super) fn label_value(name: &str) -> String {
    safe_concat_name([name])
}

#[derive(Default)]
pub(super) struct GroupLease {
    expiry: ExpiryTracker,
    /// The Lease as the last round read it.
    seen: Option<Lease>,
    /// When that round began.
    seen_after: Option<Instant>,
    /// Some member renewed the Lease after this time. `None` until this member has enrolled.
    pub renewed_after: Option<Instant>,
    /// How long a standby waits after that renewal.
    duration: Duration,
    /// `Some` if the last read showed that the group must wait for another holder's Lease to expire.
    pub blocked_until: Option<Instant>,
}

impl GroupLease {
    fn spec_if_held(&self, cx: &Context) -> Option<&LeaseSpec> {
        self.seen.as_ref().filter(|lease| fields::holder(lease) == Some(&cx.identity))?.spec.as_ref()
    }

    /// Takes in the Lease from a read that was sent after `asked`. If the group has acquired the Lease since the last read,
    /// returns the previous holder's handover.
    pub fn observe(&mut self, seen: Option<Lease>, asked: Instant, cx: &Context) -> Handover {
        self.expiry.observe(seen.as_ref(), cx);
        self.blocked_until = self.expiry.free_at().filter(|free_at| *free_at > cx.now());
        let before = self.spec_if_held(cx).cloned();
        let asked_before = self.seen_after.replace(asked);
        self.duration =
            seen.as_ref().map_or(Duration::ZERO, |seen| fields::duration(seen, cx.timings.lease_duration));
        self.seen = seen;
        match (before, self.spec_if_held(cx).cloned()) {
            (Some(before), Some(now)) if before.acquire_time == now.acquire_time => {
                if before.renew_time != now.renew_time && self.renewed_after.is_some() {
                    self.renewed_after = self.renewed_after.max(asked_before);
                }
                Handover::default()
            }
            (_, now) => {
                self.renewed_after = None;
                now.and(self.seen.as_ref()).map(fields::handover).unwrap_or_default()
            }
        }
    }

    /// `Some` if the Lease exists and the group does not hold it.
    pub fn loss(&self, cx: &Context) -> Option<Loss> {
        fields::loss(self.seen.as_ref()?, &cx.identity)
    }

    /// Until when the Lease lets a member work. The margin before a standby takes over is the same as for a leader.
    pub fn deadline(&self, cx: &Context) -> Option<Instant> {
        let margin = cx.timings.lease_duration - cx.timings.renew_deadline;
        Some(self.renewed_after? + self.duration.saturating_sub(margin))
    }

    /// The Lease to write, if this member must acquire it, enrol or renew. `longest` is the longest lease duration of any member.
    pub fn renewal(&self, longest: Duration, cx: &Context) -> Option<Lease> {
        // The next round may be a whole retry period away, and must still be in time.
        let slack = cx.timings.renew_deadline.saturating_sub(cx.timings.retry_period) / 2;
        let longest_age = cx.timings.retry_period.mul_f64(1.5).min(slack);
        if self.blocked_until.is_some()
            || self.renewed_after.is_some_and(|after| cx.now() < after + longest_age)
        {
            return None;
        }
        let mut lease = fields::claimed(self.seen.as_ref(), longest * DURATION_FACTOR, cx);
        lease.labels_mut().insert(LABEL.to_owned(), label_value(cx.lease.name()));
        if self.spec_if_held(cx).is_none() {
            // The other members may never have seen the previous holder.
            fields::set_handover(&mut lease, &self.expiry.handover);
        }
        Some(lease)
    }

    /// Notes that the [`renewal`](Self::renewal) that was sent at `sent` has succeeded.
    pub fn note_renewed(&mut self, written: &Lease, sent: Instant, cx: &Context) {
        self.duration = fields::duration(written, cx.timings.lease_duration);
        // A member that has just acquired the Lease enrols like any other, once a list has shown it the recorded handover.
        self.renewed_after = self.spec_if_held(cx).map(|_| sent);
    }
}
