//! The other members, as the lists of their Leases have shown them. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use remuda_generic::{
    __private::{Buckets, ForwardedEnqueue, Handover},
    Key,
};
use tokio::time::Instant;

use super::{
    outbox,
    record::{Claims, Record, has_ended},
};
use crate::election::{holder, term_of};

/// By the names of their Leases.
#[derive(Default)]
pub(super) struct Peers(BTreeMap<String, Peer>);

struct Peer {
    lease: Lease,
    record: Record,
    /// When the Lease was first seen as it is now.
    since: Instant,
    term: Duration,
    /// Deleting a Lease does not stop its member, so it counts for one more term.
    has_vanished: bool,
    /// The number of its first referral that has not been taken.
    next_forwarded: u64,
}

impl Peer {
    fn is_live(&self) -> bool {
        !has_ended(&self.lease)
    }

    fn expiry(&self) -> Instant {
        self.since + self.term
    }
}

impl Peers {
    /// Takes a list, and tells what has been handed over since the last. `term` is our own.
    pub fn observe(&mut self, leases: Vec<Lease>, term: Duration) -> Handover {
        let now = Instant::now();
        let mut handed_over = Handover::default();
        let mut earlier = std::mem::take(&mut self.0);
        for lease in leases {
            let name = lease.name_any();
            let known = earlier.remove(&name);
            let record = Record::read(&lease);
            let is_new = known.as_ref().is_none_or(|known| known.record.handover != record.handover);
            record.handover.iter().filter(|_| is_new).for_each(|handover| handed_over.merge(handover));
            let next_forwarded = known.as_ref().map_or(0, |known| known.next_forwarded);
            let unchanged = known.filter(|known| !known.has_vanished && known.lease.spec == lease.spec);
            let since = unchanged.map_or(now, |known| known.since);
            let term = term_of(&lease, term);
            self.0.insert(name, Peer { lease, record, since, term, has_vanished: false, next_forwarded });
        }
        for (name, mut peer) in earlier.into_iter().filter(|(_, peer)| peer.is_live()) {
            if !std::mem::replace(&mut peer.has_vanished, true) {
                peer.since = now;
            }
            if peer.expiry() <= now {
                handed_over.merge(&Handover::expired());
            } else {
                self.0.insert(name, peer);
            }
        }
        handed_over
    }

    /// What they have enqueued for others since the last call.
    pub fn take_referrals(&mut self) -> Vec<ForwardedEnqueue> {
        self.0.values_mut().flat_map(|peer| outbox::read(&peer.lease, &mut peer.next_forwarded)).collect()
    }

    fn live(&self) -> impl Iterator<Item = &Peer> {
        self.0.values().filter(|peer| peer.is_live())
    }

    pub fn count(&self) -> usize {
        self.live().count()
    }

    /// Those that want a share.
    pub fn candidates(&self) -> BTreeSet<String> {
        self.0.iter().filter(|(_, peer)| !peer.record.is_leaving).map(|(name, _)| name.clone()).collect()
    }

    /// All that any of them names.
    pub fn claims(&self) -> Claims {
        self.live().map(|peer| &peer.record.claims).fold(Claims::default(), |all, one| Claims {
            buckets: all.buckets.union(&one.buckets),
            lead: all.lead || one.lead,
        })
    }

    /// The identity of each, and whether it names a key's bucket.
    pub fn owners(&self) -> Vec<(String, impl Fn(&Key) -> bool + Send + Sync + use<>)> {
        let owners = self.live().filter_map(|peer| {
            let buckets = peer.record.claims.buckets.clone();
            Some((holder(&peer.lease)?.to_owned(), move |key: &Key| buckets.contains(Buckets::of(key))))
        });
        owners.collect()
    }

    /// The longest that any of them may work without having listed the Leases.
    pub fn longest_term(&self) -> Duration {
        self.live().map(|peer| peer.term).max().unwrap_or_default()
    }

    /// The first expiry that comes after `moment`.
    pub fn next_expiry(&self, moment: Instant) -> Option<Instant> {
        self.live().map(Peer::expiry).filter(|expiry| *expiry > moment).min()
    }

    /// A Lease that has run out, and has yet to be ended.
    pub fn expired(&self) -> Option<&Lease> {
        let now = Instant::now();
        self.live().find(|peer| !peer.has_vanished && peer.expiry() <= now).map(|peer| &peer.lease)
    }

    /// A Lease that ended at least `age` ago.
    pub fn ended(&self, age: Duration) -> Option<&Lease> {
        self.0.values().find(|peer| !peer.is_live() && peer.since.elapsed() >= age).map(|peer| &peer.lease)
    }
}
