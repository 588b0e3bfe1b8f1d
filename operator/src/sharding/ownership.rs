//! Tracks which buckets a shard claims in its Lease, and which of them it may work in. No I/O.
//!
//! A bucket is claimed, then confirmed by a list, and opened once the caches have caught up. To give the bucket up, the
//! shard closes it, waits for its running keys, and then drops the claim. Leadership is gained in the same way. It is kept
//! until the process ends, because a leader's task runs only once.

use std::time::{Duration, Instant};

use remuda_generic::__private::{Buckets, Handover};

use super::record::{Claims, Record};
use crate::lease::machine::{Command, Context};

#[derive(Default)]
pub(super) struct Ownership {
    /// What the next write puts into this member's Lease.
    pub record: Record,
    /// When the record's handover was first written.
    handover_written: Option<Instant>,
    /// The claimed buckets that this member is not giving up.
    wanted: Buckets,
    /// The buckets whose keys may start.
    pub open: Buckets,
    /// The claimed buckets that have been open, and so need a handover.
    worked: Buckets,
    pub is_leader: bool,
    /// All handovers that were seen since the last catch-up began.
    pending: Handover,
    /// Confirmed claims that wait for the caches to catch up with a handover. The open buckets keep working meanwhile.
    catching_up: Option<(Claims, Handover)>,
}

impl Ownership {
    /// Makes the next catch-up cover `handover`. Caches that have yet to start will show those writes anyway.
    pub fn note_handover(&mut self, handover: &Handover, cx: &Context) {
        if cx.readings.factory.have_caches_started {
            self.pending.merge(handover);
        }
    }

    /// All that other members have handed over, and that the caches may still lack.
    pub fn unseen_handovers(&self) -> Handover {
        let mut all = self.pending.clone();
        self.catching_up.iter().for_each(|(_, handover)| all.merge(handover));
        all
    }

    /// Claims what is assigned to this member, and returns the claimed buckets that must close. `others` are the peers' claims.
    pub fn claim(&mut self, assigned: &Claims, others: &Claims) -> Buckets {
        // A bucket is claimed while its owner still drains it, which saves a round. A leader is not going to step down.
        let leadership =
            self.is_leader || (assigned.leadership && (self.record.claims.leadership || !others.leadership));
        self.wanted = assigned.buckets.clone();
        if let Some((confirmed, _)) = &mut self.catching_up {
            confirmed.buckets = confirmed.buckets.intersection(&self.wanted);
            confirmed.leadership &= leadership;
        }
        self.open = self.open.intersection(&self.wanted);
        self.record.claims = Claims { buckets: self.record.claims.buckets.union(&self.wanted), leadership };
        self.record.claims.buckets.difference(&self.wanted)
    }

    /// Drops the claims to the closed buckets that are not `busy`. Returns whether their next owners need a new handover.
    pub fn drop_drained(&mut self, busy: &Buckets) -> bool {
        let kept = self.record.claims.buckets.intersection(busy).union(&self.wanted);
        let needs_handover = !self.worked.difference(&kept).is_empty();
        self.worked = self.worked.intersection(&kept);
        self.record.claims.buckets = kept;
        needs_handover
    }

    pub fn set_handover(&mut self, handover: Handover) {
        (self.record.handover, self.handover_written) = (Some(handover), None);
    }

    /// Notes that the record was written. Once a handover has been in the Lease for the `longest` lease duration, every
    /// member that may still work has seen it, and later writes leave it out.
    pub fn note_written(&mut self, longest: Duration, now: Instant) {
        self.record.handover.take_if(|_| now >= *self.handover_written.get_or_insert(now) + longest);
    }

    /// Starts no further key until a list has confirmed its bucket again.
    pub fn close_all(&mut self, cx: &mut Context) {
        if !self.open.is_empty() {
            cx.command(Command::Close(std::mem::take(&mut self.open)));
        }
        self.catching_up.iter_mut().for_each(|(confirmed, _)| *confirmed = Claims::default());
    }

    /// Starts to catch up for the claims that were `written` before a list in which the peers claimed only `others`.
    pub fn confirm(&mut self, written: &Claims, others: &Claims, cx: &mut Context) {
        let buckets =
            written.buckets.difference(&others.buckets).intersection(&self.wanted).difference(&self.open);
        let leadership =
            written.leadership && !others.leadership && self.record.claims.leadership && !self.is_leader;
        if self.catching_up.is_none() && (leadership || !buckets.is_empty()) {
            let handover = std::mem::take(&mut self.pending);
            cx.command(Command::CatchUp(handover.clone()));
            self.catching_up = Some((Claims { buckets, leadership }, handover));
        }
    }

    /// Puts the confirmed claims to work if the caches have caught up.
    pub fn end_catch_up(&mut self, has_caught_up: bool, cx: &mut Context) {
        let Some((Claims { buckets, leadership }, handover)) = self.catching_up.take() else { return };
        if !has_caught_up {
            return self.pending.merge(&handover);
        }
        tracing::info!(buckets = buckets.len(), lead = leadership, "taking over buckets");
        self.worked = self.worked.union(&buckets);
        self.open = self.open.union(&buckets);
        cx.command(Command::Open(buckets));
        if leadership {
            self.is_leader = true;
            cx.command(Command::Lead);
        }
    }
}
