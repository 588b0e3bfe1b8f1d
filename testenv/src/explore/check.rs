//! The checks that a user can turn off for a kind, and the advice with which a finding says so. No I/O.

use std::collections::BTreeSet;

/// A check that [`Exploration::skip`](super::Exploration::skip) can turn off for a kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// A converged operator that restarts rewrites no child.
    Restart,
    /// A child that is deleted or edited comes back.
    Drift,
    /// An update gives the same objects as a fresh create.
    Update,
    /// A delete leaves nothing behind but what is marked to stay.
    Delete,
    /// A read that fails once does not change the result.
    FailedRead,
    /// A value that varies between runs, but never changes within a clean one, does not change after a fault.
    StableValue,
    /// A crash that lasts through later steps does not change the result.
    LastingCrash,
    /// No step ends while a handler says that it waits for something. The kind is the handler's own.
    Waiting,
    /// If a handler keeps failing after a spec change, the object's status or a Warning Event says so.
    SilentFailure,
}

/// Stands for every kind.
pub(super) const ALL_KINDS: &str = "*";

#[derive(Default)]
pub(super) struct Skipped(pub Vec<(Check, String)>);

impl Skipped {
    pub fn has(&self, check: Check, kind: &str) -> bool {
        let covers = |skipped: &str| skipped == ALL_KINDS || skipped.eq_ignore_ascii_case(kind);
        self.0.iter().any(|(skipped_check, skipped)| *skipped_check == check && covers(skipped))
    }
}

impl Check {
    /// How to turn this check off for these kinds.
    pub(super) fn advice<'k>(self, kinds: impl IntoIterator<Item = &'k str>) -> String {
        let kinds: BTreeSet<_> = kinds.into_iter().collect();
        let calls: String = kinds.iter().map(|kind| format!(".skip(Check::{self:?}, {kind:?})")).collect();
        format!("if that is intended: {calls}")
    }
}
