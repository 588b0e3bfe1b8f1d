//! What this member names in its Lease, and what it works in.
//!
//! A bucket is named, confirmed by a list, caught up with, and then open. It is closed, drained, and then unnamed.
//! The lead goes the same way in, and stays until the process ends, since a leader's task runs only once.

use std::{future::pending, time::Duration};

use remuda_generic::{
    __private::{Buckets, Handover, Leadership, ShardControl},
    NotReady, SharedControllerFactory,
};
use tokio::{runtime::Handle, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    assignment::Assignment,
    record::{Claims, Record},
};

pub(super) struct Holdings {
    pub share: ShardControl,
    pub factory: SharedControllerFactory,
    /// The program's own, which drives the factory's connections.
    runtime: Handle,
    /// What our Lease is to say.
    pub record: Record,
    /// When the record's handover was first written.
    published: Option<Instant>,
    /// Those of the named buckets that are not on their way out.
    wanted: Buckets,
    /// Those of the named buckets that have been open.
    worked: Buckets,
    pub leads: bool,
    /// What has been handed over by anybody since the last catch-up began.
    owed: Handover,
    arriving: Option<Arrival>,
}

/// Confirmed claims that wait for the caches. The open buckets go on meanwhile.
struct Arrival {
    claims: Claims,
    handover: Handover,
    catch_up: AbortOnDropHandle<Result<(), NotReady>>,
}

impl Holdings {
    pub fn new(factory: SharedControllerFactory, share: ShardControl, runtime: Handle) -> Self {
        Self {
            share,
            factory,
            runtime,
            record: Record::default(),
            published: None,
            wanted: Buckets::default(),
            worked: Buckets::default(),
            leads: false,
            owed: Handover::default(),
            arriving: None,
        }
    }

    pub fn owe(&mut self, handover: &Handover) {
        if self.share.has_caches() {
            self.owed.merge(handover);
        }
    }

    /// All that was handed over, and that the caches may still lack.
    pub fn debts(&self) -> Handover {
        let mut debts = self.owed.clone();
        self.arriving.iter().for_each(|arrival| debts.merge(&arrival.handover));
        debts
    }

    /// Names what is assigned to us, and gives the rest up as far as it has drained. `others` is what the peers name.
    pub async fn aim_at(&mut self, assigned: &Assignment, others: &Claims) {
        // A bucket is named while its owner still drains it, which saves a step. The leader is not going to let go.
        let lead = self.leads || (assigned.leads && (self.record.claims.lead || !others.lead));
        self.wanted = assigned.buckets.clone();
        if let Some(Arrival { claims, .. }) = &mut self.arriving {
            claims.buckets = claims.buckets.intersection(&self.wanted);
            claims.lead &= lead;
        }
        let unwanted = self.record.claims.buckets.difference(&self.wanted);
        self.share.close(&unwanted);
        let drained = unwanted.difference(&self.share.busy());
        if !drained.intersection(&self.worked).is_empty() {
            self.record.handover = Some(self.factory.handover().await);
            self.published = None;
            self.worked = self.worked.difference(&drained);
        }
        let buckets = self.record.claims.buckets.difference(&drained).union(&self.wanted);
        self.record.claims = Claims { buckets, lead };
    }

    /// Notes that the record was written. A handover that has been there for `term` has been seen by every member that
    /// may still work, and is left out from then on.
    pub fn note_written(&mut self, term: Duration) {
        if self.record.handover.is_some() && self.published.get_or_insert_with(Instant::now).elapsed() >= term
        {
            self.record.handover = None;
        }
    }

    /// Starts no further key until its bucket is confirmed anew.
    pub fn doubt(&mut self) {
        self.share.close(&Buckets::all());
        self.owed = self.debts();
        self.arriving = None;
    }

    /// Begins to take what our Lease has named since before a list in which the peers named only `others`.
    pub fn confirm(&mut self, named: &Claims, others: &Claims) {
        let free = named.buckets.difference(&others.buckets);
        let buckets = free.intersection(&self.wanted).difference(&self.share.opened());
        let lead = named.lead && !others.lead && self.record.claims.lead && !self.leads;
        if self.arriving.is_some() || (buckets.is_empty() && !lead) {
            return;
        }
        let handover = std::mem::take(&mut self.owed);
        let factory = self.factory.clone();
        let owed = handover.clone();
        let catch_up =
            AbortOnDropHandle::new(self.runtime.spawn(async move { factory.take_over(&owed).await }));
        self.arriving = Some(Arrival { claims: Claims { buckets, lead }, handover, catch_up });
    }

    /// Waits until a closed bucket has drained, or until confirmed claims have been put to work. Safe to cancel.
    pub async fn changed(&mut self) -> Result<(), NotReady> {
        let Self { share, arriving, .. } = self;
        let caught_up = async {
            match arriving {
                Some(arrival) => (&mut arrival.catch_up).await,
                None => pending().await,
            }
        };
        let caught_up = tokio::select! {
            () = share.drained() => return Ok(()),
            caught_up = caught_up => caught_up,
        };
        let Some(Arrival { claims, handover, .. }) = self.arriving.take() else { return Ok(()) };
        // A task that did not end by itself went with its runtime.
        if !matches!(caught_up, Ok(Ok(()))) {
            self.owed.merge(&handover);
            return caught_up.unwrap_or(Ok(()));
        }
        self.worked = self.worked.union(&claims.buckets);
        tracing::info!(buckets = claims.buckets.len(), lead = claims.lead, "taking over");
        self.share.open(claims.buckets);
        if claims.lead {
            self.leads = true;
            self.share.lead();
        }
        Ok(())
    }
}
