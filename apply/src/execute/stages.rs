//! Writes the desired objects stage by stage, and checks that each stage is ready before writing the next.
//!
//! Nothing here sleeps. A pass stops at the first stage that is not ready, and reports what it is waiting for.

use k8s_openapi::api::storage::v1::StorageClass;
use remuda_rest::{Key, ResourceType};
use serde_json::Value;

use super::Executor;
use crate::{
    Error, ObjectId, Readiness, Result, Unready,
    error::OLD_OBJECT,
    json,
    memory::Recheck,
    observe::ObservedKind,
    plan::{Step, pvcs::PvcUse, stages},
    server::unless_forbidden,
    set::{Child, PassMode},
};

/// A child's state as of this pass's own requests. Readiness uses it in preference to the cache, whose older copy would
/// show the previous rollout as ready.
pub(super) enum LatestState {
    /// `None` if the child does not exist, or a dry run cannot tell what it would be.
    Known(Option<Value>),
    /// The write failed, and the pass reports that failure.
    Unwritten,
}

impl<'a> Executor<'a> {
    /// Runs the steps of each stage of `children` whose earlier stages are ready, and leaves the rest in `steps`.
    /// Returns the last stage if it was reached. The caller checks its readiness, after retrying blocked children.
    pub async fn write_stages(
        &mut self,
        mut children: &'a [Child],
        steps: &mut Vec<(&'a Child, Step)>,
        kinds: &[ObservedKind],
    ) -> Option<&'a [Child]> {
        loop {
            let (stage, later) =
                children.split_at(children.partition_point(|child| child.stage == children[0].stage));
            let is_due =
                |(child, _): &(&Child, Step)| stage.first().is_some_and(|first| child.stage <= first.stage);
            let later_steps = steps.split_off(steps.partition_point(is_due));
            self.write_all(std::mem::replace(steps, later_steps), kinds).await;
            if self.set.options.rules.expands_claims {
                Box::pin(self.expand_claims(stage)).await;
            }
            if later.is_empty() {
                return Some(stage);
            }
            // No member is deleted before every stage is written, not even to make room.
            self.unblock(&[]).await;
            let is_ready = Box::pin(self.check_stage(stage, kinds)).await;
            if !self.may_go_on(is_ready, later) {
                return None;
            }
            children = later;
        }
    }

    /// Whether the pass continues with the children from `next` on, given whether the stage before them `is_ready`. If
    /// they have to wait, they are reported as held. A dry run then continues, to show and check what would follow.
    pub fn may_go_on(&mut self, is_ready: bool, next: &[Child]) -> bool {
        let has_failed = !self.outcome.failures.is_empty();
        let must_wait = has_failed || !is_ready && self.set.mode != PassMode::Inspect;
        if must_wait && !std::mem::replace(&mut self.is_holding, true) {
            let is_held = |child: &&Child| next.first().is_some_and(|next| child.stage >= next.stage);
            let later = self.children.iter().filter(is_held);
            self.outcome.done.waits.held.extend(later.map(|child| child.id.clone()));
        }
        !must_wait || self.set.is_dry_run() && !has_failed
    }

    /// Reports each child of `stage` that is not ready, and returns whether the later stages may be written.
    pub async fn check_stage(&mut self, stage: &[Child], kinds: &[ObservedKind]) -> bool {
        let mut is_ready = true;
        // Past the first wait, a dry run cannot know what the cluster would say.
        for child in stage.iter().take(if self.is_holding { 0 } else { stage.len() }) {
            let Some(kind) = kinds.iter().find(|kind| kind.group_kind() == child.kind()) else { continue };
            if !kind.is_cached(&child.id.key) {
                self.outcome.done.waits.uncached.push(child.id.clone());
            }
            match self.blocks_later_stages(child, kind).await {
                Ok(holds_back) => is_ready &= !holds_back,
                Err(error) => self.outcome.failures.push(error),
            }
        }
        is_ready
    }

    /// Checks one child's readiness, and returns whether the later stages must wait for it.
    async fn blocks_later_stages(&mut self, child: &Child, kind: &ObservedKind) -> Result<bool> {
        let latest = self.latest.as_mut().and_then(|latest| latest.remove(&child.memory_key));
        let live = match latest {
            Some(LatestState::Known(live)) => live,
            Some(LatestState::Unwritten) => {
                self.await_old_object(child, kind);
                return Ok(true);
            }
            None => kind.get(&child.id.key)?.map(|known| kind.parse(&*known)).transpose()?,
        };
        let Some(live) = live else {
            self.report_unready(&child.id, Readiness::InProgress("it does not exist yet".to_owned()));
            return Ok(true);
        };
        let has_status_subresource = stages::needs_discovery(self.set, child, &live) && {
            if self.has_changed_crd_of(child) {
                self.server.rest.forget(&child.entry.gvk);
            }
            self.server.rest.has_status_subresource(&child.id.resource).await?
        };
        let readiness = stages::readiness(self.set, child, &live, has_status_subresource);
        if readiness.is_ready() {
            return Ok(false);
        }
        let pvc_use =
            stages::may_await_consumer(self.set, child, &live).then(|| PvcUse::of(child, self.children));
        if let Some(pvc_use) = pvc_use.filter(|pvc_use| pvc_use.depends_on_class())
            && pvc_use.counts_as_ready(self.binds_late(json::text(&live["spec"]["storageClassName"])).await?)
        {
            return Ok(false);
        }
        let holds_back = pvc_use != Some(PvcUse::ByALaterStage);
        if holds_back || self.set.checks_last_stage() {
            self.report_unready(&child.id, readiness);
        }
        Ok(holds_back)
    }

    /// Whether a StorageClass is `WaitForFirstConsumer`. `None` if it is absent or may not be read.
    async fn binds_late(&mut self, class: &str) -> Result<Option<bool>> {
        let last = self.memory.extras().late_binding.get(class).copied();
        // A StorageClass's mode is immutable, so a known answer stays valid.
        if let Some((known, _)) = last.filter(|(known, recheck)| known.is_some() || !recheck.is_due()) {
            return Ok(known);
        }
        let id = ObjectId { resource: ResourceType::of::<StorageClass>(), key: Key::cluster(class) };
        let found = unless_forbidden(self.server.fetch(&id).await)?.flatten();
        let binds_late = found.map(|class| class["volumeBindingMode"] == "WaitForFirstConsumer");
        let recheck = Recheck::after(last.map(|(_, recheck)| recheck));
        self.memory.extras().late_binding.insert(class.to_owned(), (binds_late, recheck));
        Ok(binds_late)
    }

    /// Turns the failure "the old object is still terminating" into a wait, if a cache will report when it is gone.
    fn await_old_object(&mut self, child: &Child, kind: &ObservedKind) {
        let is_this = |failure: &Error| matches!(failure, Error::Pending { object, awaited: OLD_OBJECT } if *object == child.id);
        let is_watched = kind.is_cached(&child.id.key) && kind.labelled.contains_key(&child.id.key);
        if let Some(at) = self.outcome.failures.iter().position(is_this).filter(|_| is_watched) {
            self.outcome.failures.remove(at);
            self.outcome.done.waits.held.push(child.id.clone());
            self.report_unready(&child.id, Readiness::InProgress("the old object is being deleted".into()));
        }
    }

    pub(super) fn report_unready(&mut self, object: &ObjectId, readiness: Readiness) {
        self.outcome.done.waits.unready.push(Unready { object: object.clone(), readiness });
    }

    /// Stores a child's latest state. `latest` is called only if the pass checks readiness.
    pub(super) fn set_latest(&mut self, child: &Child, latest: impl FnOnce() -> LatestState) {
        if let Some(known) = &mut self.latest {
            known.insert(child.memory_key, latest());
        }
    }

    /// Reads the child's latest state, after a user's reconciler may have written it.
    pub(super) async fn read_latest(&mut self, child: &Child) -> Result<()> {
        if self.latest.is_some() {
            let live = self.server.fetch(&child.id).await?;
            self.set_latest(child, || LatestState::Known(live));
        }
        Ok(())
    }
}
