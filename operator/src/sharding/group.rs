//! The group's hold on the Lease that plain leader election would use, which keeps such replicas standing by.
//!
//! All members hold it under one identity. Each counts the Lease's duration from a moment that it knows to be before
//! some renewal: when it sent one itself, or when it asked for a list that did not show it yet. A member renews only if it
//! has seen nobody else do so, and so the group writes about as often as one leader would.
//!
//! A member *enrols* by writing this Lease after its own. The last to leave releases it at the version of a list that
//! shows no other member, so a release fails if anybody has enrolled unseen.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::ResourceExt;
use remuda_generic::{
    __private::{Buckets, Handover},
    ClientError,
    apply::name::safe_concat_name,
};
use tokio::time::Instant;

use crate::{
    Loss,
    election::{Expiry, Lock, handover_in, holder, term_of},
};

/// On the group's Lease and those of its members, so that one list shows them all.
pub(super) const LABEL: &str = "remuda/sharding";

/// The Lease's duration, in lease durations of the members. Learning of another member's renewal can take two rounds of
/// several requests and a further list, where a leader needs one request.
const DURATION_FACTOR: u32 = 4;

/// Replicas that divide keys in another way have another identity, and so stand by as under any other holder.
pub(super) fn identity() -> String {
    format!("remuda-shards-{}", Buckets::COUNT)
}

/// The Lease's name, cut to fit a label.
pub(super) fn label_value(lock: &Lock) -> String {
    safe_concat_name([lock.key.name()])
}

pub(super) struct Group<'a> {
    lock: &'a Lock,
    expiry: Expiry,
    seen: Option<Lease>,
    /// When the list that showed `seen` was asked for.
    asked: Instant,
    /// The Lease was renewed after this. `None` until we have enrolled.
    renewed_after: Option<Instant>,
    /// How long a standby waits after that renewal.
    duration: Duration,
}

impl<'a> Group<'a> {
    pub fn new(lock: &'a Lock) -> Self {
        Self {
            lock,
            expiry: Expiry::default(),
            seen: None,
            asked: Instant::now(),
            renewed_after: None,
            duration: Duration::ZERO,
        }
    }

    fn held(&self) -> Option<&LeaseSpec> {
        self.seen.as_ref().filter(|lease| self.lock.is_ours(lease))?.spec.as_ref()
    }

    /// Takes the Lease as a request at `asked` found it. If the group has taken it since the last, tells what the
    /// holder before left.
    pub fn observe(&mut self, seen: Option<Lease>, asked: Instant) -> Handover {
        self.expiry.observe(self.lock, seen.as_ref());
        let before = self.held().cloned();
        let asked_before = std::mem::replace(&mut self.asked, asked);
        self.duration =
            seen.as_ref().map_or(Duration::ZERO, |seen| term_of(seen, self.lock.timings.lease_duration));
        self.seen = seen;
        match (before, self.held().cloned()) {
            (Some(before), Some(now)) if before.acquire_time == now.acquire_time => {
                if before.renew_time != now.renew_time {
                    self.renewed_after = self.renewed_after.map(|known| known.max(asked_before));
                }
                Handover::default()
            }
            (_, now) => {
                self.renewed_after = None;
                now.and(self.seen.as_ref()).map(handover_in).unwrap_or_default()
            }
        }
    }

    /// What it means to a member at work, if the Lease is there and not the group's.
    pub fn loss(&self) -> Option<Loss> {
        let foreign = self.seen.as_ref().filter(|lease| !self.lock.is_ours(lease))?;
        Some(holder(foreign).map_or(Loss::Cleared, |other| Loss::TakenBy(other.to_owned())))
    }

    /// When the group may take the Lease, if it may not now.
    pub fn closed_until(&self) -> Option<Instant> {
        self.expiry.free_at().filter(|free_at| *free_at > Instant::now())
    }

    pub fn renewed_after(&self) -> Option<Instant> {
        self.renewed_after
    }

    /// Until when the Lease lets a member work. The margin before a standby's takeover is the same as a leader's.
    pub fn deadline(&self) -> Option<Instant> {
        let timings = self.lock.timings;
        Some(
            self.renewed_after?
                + self.duration.saturating_sub(timings.lease_duration - timings.renew_deadline),
        )
    }

    /// Our own Lease was gone, so a member may have left without seeing it.
    pub fn enrol_again(&mut self) {
        self.renewed_after = None;
    }

    /// Enrols or renews, if need be. `term` is the longest lease duration of any member.
    pub async fn keep(&mut self, term: Duration) -> Result<(), ClientError> {
        let timings = self.lock.timings;
        // The next look may be a whole retry period away, and must still be in time.
        let slack = timings.renew_deadline.saturating_sub(timings.retry_period) / 2;
        let longest_age = timings.retry_period.mul_f64(1.5).min(slack);
        if self.renewed_after.is_some_and(|after| after.elapsed() < longest_age) {
            return Ok(());
        }
        let mut lease = self.lock.claimed(self.seen.as_ref());
        let seconds = i32::try_from((term * DURATION_FACTOR).as_secs()).unwrap_or(i32::MAX);
        lease.spec.get_or_insert_default().lease_duration_seconds = Some(seconds);
        lease.labels_mut().insert(LABEL.to_owned(), label_value(self.lock));
        let is_taking = self.held().is_none();
        if is_taking {
            // The other members may never have seen the holder before.
            Lock::record(&mut lease, &self.expiry.inherited());
        }
        let sent = Instant::now();
        self.lock.write(&lease).await?;
        self.duration = term_of(&lease, term);
        // After taking it we enrol like any member, once a list has shown us what we recorded.
        self.renewed_after = (!is_taking).then_some(sent);
        Ok(())
    }
}
