//! What one shard knows of the other shards, from the lists of their Leases. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use remuda_generic::__private::{Buckets, ForwardedEnqueue, Handover};

use super::{
    outbox,
    record::{Claims, Record, has_ended},
};
use crate::lease::fields::{self, holder};

/// The other members, by the names of their Leases.
#[derive(Default)]
pub(super) struct Peers(BTreeMap<String, Peer>);

struct Peer {
    lease: Lease,
    record: Record,
    /// When a list first showed the Lease's present spec, or its deletion.
    since: Instant,
    duration: Duration,
    /// Deleting a Lease does not stop its member, so the member's claims count for one more lease duration.
    is_deleted: bool,
    /// The sequence number of the peer's first enqueue that this member has not taken.
    next_enqueue: u64,
}

impl Peer {
    fn is_live(&self) -> bool {
        !has_ended(&self.lease)
    }

    fn expiry(&self) -> Instant {
        self.since + self.duration
    }
}

impl Peers {
    /// Takes in a list, and returns the handovers that are new since the last list.
    pub fn observe(&mut self, leases: Vec<Lease>, default_duration: Duration, now: Instant) -> Handover {
        let mut handovers = Handover::default();
        let mut earlier = std::mem::take(&mut self.0);
        for lease in leases {
            let name = lease.name_any();
            let known = earlier.remove(&name);
            let known = known.as_ref();
            // Most writes only renew, and then the bitmap need not be inflated again.
            let same = known.filter(|known| known.lease.annotations() == lease.annotations());
            let same = same.filter(|known| holder(&known.lease) == holder(&lease));
            let record = same.map_or_else(|| Record::read(&lease), |known| known.record.clone());
            let is_new = known.is_none_or(|known| known.record.handover != record.handover);
            record.handover.iter().filter(|_| is_new).for_each(|handover| handovers.merge(handover));
            let next_enqueue = known.map_or(0, |known| known.next_enqueue);
            let unchanged = known.filter(|known| !known.is_deleted && known.lease.spec == lease.spec);
            let since = unchanged.map_or(now, |known| known.since);
            let duration = fields::duration(&lease, default_duration);
            self.0.insert(name, Peer { lease, record, since, duration, is_deleted: false, next_enqueue });
        }
        for (name, mut peer) in earlier.into_iter().filter(|(_, peer)| peer.is_live()) {
            if !std::mem::replace(&mut peer.is_deleted, true) {
                peer.since = now;
            }
            if peer.expiry() <= now {
                handovers.merge(&Handover::expired());
            } else {
                self.0.insert(name, peer);
            }
        }
        handovers
    }

    /// What the peers have enqueued for other members since the last call.
    pub fn take_enqueues(&mut self) -> Vec<ForwardedEnqueue> {
        self.0.values_mut().flat_map(|peer| outbox::read(&peer.lease, &mut peer.next_enqueue)).collect()
    }

    fn live(&self) -> impl Iterator<Item = &Peer> {
        self.0.values().filter(|peer| peer.is_live())
    }

    pub fn count(&self) -> usize {
        self.live().count()
    }

    /// The peers that want buckets.
    pub fn candidates(&self) -> BTreeSet<String> {
        self.0.iter().filter(|(_, peer)| !peer.record.is_leaving).map(|(name, _)| name.clone()).collect()
    }

    /// All that any peer claims.
    pub fn claims(&self) -> Claims {
        self.live().map(|peer| &peer.record.claims).fold(Claims::default(), |all, one| Claims {
            buckets: all.buckets.union(&one.buckets),
            leadership: all.leadership || one.leadership,
        })
    }

    /// Each peer's identity, with the buckets that it claims.
    pub fn owners(&self) -> Vec<(String, Buckets)> {
        let owner = |peer: &Peer| Some((holder(&peer.lease)?.to_owned(), peer.record.claims.buckets.clone()));
        self.live().filter_map(owner).collect()
    }

    /// The longest lease duration of any peer.
    pub fn longest_duration(&self) -> Duration {
        self.live().map(|peer| peer.duration).max().unwrap_or_default()
    }

    pub fn next_expiry(&self, after: Instant) -> Option<Instant> {
        self.live().map(Peer::expiry).filter(|expiry| *expiry > after).min()
    }

    /// A Lease that had expired by `time`, and that no member has ended yet.
    pub fn expired(&self, time: Instant) -> Option<&Lease> {
        self.live().find(|peer| !peer.is_deleted && peer.expiry() <= time).map(|peer| &peer.lease)
    }

    /// A Lease that was ended at least `age` ago.
    pub fn ended(&self, age: Duration, now: Instant) -> Option<&Lease> {
        self.0.values().find(|peer| !peer.is_live() && peer.since + age <= now).map(|peer| &peer.lease)
    }
}
