//! Decides what each `caBundle` holds. No I/O.
//!
//! A replica adds the CAs that it needs, and keeps those of others until they have been spare for a long time. So
//! replicas that disagree do not fight, and none loses its trust to a replica that knows nothing of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::certificates::Certificate;

/// Replicas that never live long enough to drop a CA must not grow the bundle for ever. The newest stay.
const MOST_SPARE: usize = 32;

#[derive(Default)]
pub(super) struct Trust {
    /// Since when each needed CA has been seen in every bundle.
    published: BTreeMap<Certificate, Instant>,
    /// Since when each other CA has been seen in any.
    spare: BTreeMap<Certificate, Instant>,
}

impl Trust {
    pub fn observe(&mut self, needed: &BTreeSet<Certificate>, bundles: &[BTreeSet<Certificate>]) {
        let since = |earlier: &BTreeMap<Certificate, Instant>, ca: &Certificate| {
            (ca.clone(), earlier.get(ca).copied().unwrap_or_else(Instant::now))
        };
        let everywhere = needed.iter().filter(|ca| bundles.iter().all(|bundle| bundle.contains(ca)));
        self.published = everywhere.map(|ca| since(&self.published, ca)).collect();
        let others = bundles.iter().flatten().filter(|ca| !needed.contains(ca));
        self.spare = others.map(|ca| since(&self.spare, ca)).collect();
    }

    pub fn has_published(&self, ca: &Certificate, at_least: Duration) -> bool {
        self.published.get(ca).is_some_and(|since| since.elapsed() >= at_least)
    }

    pub fn has_spare(&self) -> bool {
        !self.spare.is_empty()
    }

    /// Starts the wait before spare CAs are dropped afresh.
    pub fn prolong(&mut self) {
        self.spare.values_mut().for_each(|since| *since = Instant::now());
    }

    /// A replica that needs no CA leaves the bundle to somebody else.
    pub fn bundle(&self, needed: &BTreeSet<Certificate>, keep_spare: Duration) -> Vec<u8> {
        // A CA that has expired by this clock stays as long, since the clock may be ahead of the API server's.
        let spare =
            self.spare.iter().rev().filter(|(_, since)| needed.is_empty() || since.elapsed() < keep_spare);
        let all: BTreeSet<_> = spare.map(|(ca, _)| ca).take(MOST_SPARE).chain(needed).collect();
        Certificate::pem(all)
    }
}
