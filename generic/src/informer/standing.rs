//! What an informer is to its factory, which decides what its faults mean for readiness.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio_util::task::TaskTracker;

/// Why a kind is in a factory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Claim {
    /// The program has asked for it in the ordinary way, and for good.
    Kept,
    /// It is watched for a time, and may go from the server meanwhile.
    Watched,
    /// It saves apply its lists, and apply can do without.
    Auxiliary,
}

#[derive(Default)]
pub(crate) struct Standing {
    is_kept: AtomicBool,
    is_needed: AtomicBool,
    /// Whether it came when the factory was running.
    is_late: bool,
    /// Counts the controller's workers. It closes when the informer stops.
    pub workers: TaskTracker,
    /// The workers of the kind's earlier informers, whose keys may still be running.
    pub predecessors: Vec<TaskTracker>,
}

impl Standing {
    /// Of an informer that is in no factory's list.
    pub fn kept() -> Self {
        let standing = Self::default();
        standing.claim(Claim::Kept);
        standing
    }

    /// Of an informer that starts while its factory runs, so that its first list does not fail readiness.
    pub fn late(claim: Claim) -> Self {
        let standing = Self { is_late: true, ..Self::default() };
        standing.claim(claim);
        standing
    }

    pub fn unclaimed(is_late: bool, predecessors: Vec<TaskTracker>) -> Self {
        Self { is_late, predecessors, ..Self::default() }
    }

    pub fn claim(&self, claim: Claim) {
        self.is_kept.fetch_or(claim == Claim::Kept, Ordering::AcqRel);
        self.is_needed.fetch_or(claim != Claim::Auxiliary, Ordering::AcqRel);
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept.load(Ordering::Acquire)
    }

    /// Whether readiness covers it.
    pub fn is_needed(&self) -> bool {
        self.is_needed.load(Ordering::Acquire)
    }

    /// Whether a process that was ready stays so during its first list.
    pub fn may_be_filling(&self) -> bool {
        self.is_late && !self.is_kept()
    }
}
