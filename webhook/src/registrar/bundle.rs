//! Decides which CAs each `caBundle` holds. No I/O.
//!
//! A replica adds the CAs that it needs. Any other CA in a bundle is *spare*: another replica may still serve a
//! certificate from it, so it is dropped only after a long time. This keeps replicas with different CAs from fighting.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::certificates::Certificate;

/// The most spare CAs that are kept, newest first. Replicas that keep restarting would otherwise grow the bundle for
/// ever.
const MOST_SPARE: usize = 32;

#[derive(Default)]
pub(crate) struct CaBundles {
    /// The CAs that every bundle must hold: those of the certificate's source, and the issuer of the served certificate.
    pub needed: BTreeSet<Certificate>,
    /// Since when each needed CA has been seen in every bundle.
    published: BTreeMap<Certificate, Instant>,
    /// Since when each CA that this replica does not need has been seen in any bundle.
    spare: BTreeMap<Certificate, Instant>,
}

impl CaBundles {
    pub fn observe(&mut self, bundles: &[BTreeSet<Certificate>]) {
        let since = |earlier: &BTreeMap<Certificate, Instant>, ca: &Certificate| {
            (ca.clone(), earlier.get(ca).copied().unwrap_or_else(Instant::now))
        };
        let everywhere = self.needed.iter().filter(|ca| bundles.iter().all(|bundle| bundle.contains(ca)));
        self.published = everywhere.map(|ca| since(&self.published, ca)).collect();
        let others = bundles.iter().flatten().filter(|ca| !self.needed.contains(ca));
        self.spare = others.map(|ca| since(&self.spare, ca)).collect();
    }

    /// Whether `ca` has been in every bundle for so long that all API servers should trust it.
    pub fn is_trusted(&self, ca: &Certificate, overlap: Duration) -> bool {
        self.published.get(ca).is_some_and(|since| since.elapsed() >= overlap)
    }

    /// Whether the bundles hold other CAs beside those that this replica needs.
    pub fn has_spare(&self) -> bool {
        !self.spare.is_empty() && !self.needed.is_empty()
    }

    /// Restarts the wait before spare CAs are dropped.
    pub fn prolong(&mut self) {
        self.spare.values_mut().for_each(|since| *since = Instant::now());
    }

    /// The bundle in PEM. If no CA is `needed`, another tool manages the bundle, so no CA is dropped for its age.
    pub fn bundle(&self, keep_spare: Duration) -> Vec<u8> {
        // An expired CA stays as long as any other, since this replica's clock may be ahead of the API server's.
        let is_kept = |since: &Instant| self.needed.is_empty() || since.elapsed() < keep_spare;
        let spare = self.spare.iter().rev().filter(|(_, since)| is_kept(since));
        let all: BTreeSet<_> = spare.map(|(ca, _)| ca).take(MOST_SPARE).chain(&self.needed).collect();
        Certificate::pem(all)
    }
}
