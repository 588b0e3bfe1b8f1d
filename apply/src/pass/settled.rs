//! Knows which children need no merge, because they are as desired. No I/O.

use remuda_rest::RawObject;
use serde_json::Value;
use tokio::time::Instant;

use super::{Pass, child::Child};
use crate::{json, memory::Memo, merge::glance, record};

/// A UID and a resourceVersion.
type Version<'a> = (&'a str, &'a str);

pub(super) fn version_of(live: &Value) -> Version<'_> {
    (json::meta(live, "uid"), json::meta(live, "resourceVersion"))
}

impl Pass<'_> {
    /// Whether this version was found to match, and nothing that is desired of the child has changed since.
    pub(super) fn is_settled(&self, child: &Child, version: Version<'_>) -> bool {
        let Some(memo) = self.memory.children.get(&child.slot) else { return false };
        memo.settled.is_some_and(|settled| settled == self.fingerprint(child, version))
            && memo.recheck.is_none_or(|due| Instant::now() < due && !self.has_changed_crd_of(child))
    }

    /// Whether `live` is plainly a member with the desired values and record, as most are at a restart.
    pub(super) fn settles_at_a_glance(&mut self, child: &Child, live: &RawObject) -> bool {
        if self.dry_run || self.diff_patches(child).next().is_some() {
            return false;
        }
        let Ok(desired) = self.desired(child, None) else { return false };
        let found = glance(child.kind(), &desired, live.as_bytes())
            .filter(|found| record::is_of(child.kind(), &desired, found.record));
        found.map(|found| self.remember(child, &desired, Some((found.uid, found.version)))).is_some()
    }

    /// Covers all that goes into comparing a child.
    fn fingerprint(&self, child: &Child, version: Version<'_>) -> u64 {
        let owner = self.owner.as_ref().map(|owner| &owner.uid);
        let reference = child.referenced.then_some((owner, self.apply.reference));
        let masks: Vec<_> = self.diff_patches(child).map(ToString::to_string).collect();
        let rules = &self.apply.rules;
        let options = (reference, masks, rules.ignore_record, rules.allow_unknown_fields);
        self.apply.shared.memory.fingerprint((&child.entry.json, &child.entry.gvk.version, options, version))
    }

    /// Notes what is desired of the child, and the version of it that is known to match.
    pub(super) fn remember(
        &mut self,
        child: &Child,
        desired: &Value,
        matching: Option<Version<'_>>,
    ) -> &mut Memo {
        let settled = matching
            .filter(|(_, version)| !version.is_empty())
            .map(|version| self.fingerprint(child, version));
        let desired = self.apply.shared.memory.digest(desired);
        let new = Memo { settled, desired, fight: None, recheck: None };
        let memo = self.memory.children.entry(child.slot).or_insert_with(|| new.clone());
        match memo.desired == desired {
            true => memo.settled = settled,
            false => *memo = new,
        }
        memo
    }

    /// The same for the version that we wrote.
    pub(super) fn remember_write(&mut self, child: &Child, desired: &Value, written: Version<'_>) {
        if let Some(fight) = &mut self.remember(child, desired, Some(written)).fight {
            fight.repaired();
        }
    }
}
