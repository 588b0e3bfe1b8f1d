//! The options and operations for sets whose members wait for each other.

use kube::core::GroupVersionKind;

use super::Apply;
use crate::{ObjectSet, Plan, ReadyRule, Report, Result, set::Goal};

impl Apply {
    /// Judges the last stage too, or all of a set that has no stages, so that [`Report::is_ready`] covers every object.
    #[must_use]
    pub fn with_readiness(&self) -> Self {
        self.with(|options| options.judges_last_stage = true)
    }

    /// Has `rule` say when an object of this kind is ready, unless the object [has its own](ObjectSet::with_ready_rule).
    #[must_use]
    pub fn with_ready_rule(&self, gvk: GroupVersionKind, rule: ReadyRule) -> Self {
        self.with_kind_rules(gvk, |rules| rules.ready = Some(rule))
    }

    /// Notes each member's stage on it, and has [`Apply::clean_up`] delete the stages in reverse, leaving none to the
    /// garbage collector. A stage goes once the one after it is gone, so clean up until [`Report::is_ready`].
    #[must_use]
    pub fn with_ordered_deletion(&self) -> Self {
        self.with(|options| options.ordered_deletion = true)
    }

    /// Adds `teardown` to the members of an owner that is being deleted, and tells how ready it is. It prunes nothing.
    ///
    /// A Job loses its `ttlSecondsAfterFinished`, since one that went unseen would be run again.
    pub async fn tear_down(&self, teardown: &ObjectSet) -> Result<Report> {
        self.converge(Goal::Teardown, teardown).await.map(Plan::into_report)
    }

    /// Judges the objects that [`Apply::apply`] would judge, as they are, and writes none.
    pub async fn inspect(&self, desired: &ObjectSet) -> Result<Report> {
        self.converge(Goal::Inspect, desired).await.map(Plan::into_report)
    }

    /// Whether the owner's namespace is being deleted. It takes no more rights than applying does.
    pub async fn is_owners_namespace_terminating(&self) -> Result<bool> {
        self.cancellable(self.server(true).is_owners_namespace_terminating(&self.set(Goal::CleanUp)?)).await
    }
}
