//! Deletes the set's live objects that are no longer desired, in the planned order, and reports those that stay.

use std::time::Duration;

use foldhash::HashSet;
use kube::api::PropagationPolicy::{Background, Foreground};

use super::{Executor, check_contents};
use crate::{
    Error, KeepReason, Kept, Reason, Result, Warning, json,
    memory::Recheck,
    observe::ObservedKind,
    plan::{
        contents::{self, Contents},
        removal::{self, LiveMember},
        removal_order::{self, DeleteTiming, Deletion, PruneProgress},
    },
    set::PassMode,
};

/// When to check again on a deleted member that no cache holds. It may vanish before a watch on it has started.
const UNCACHED_RECHECK: Duration = Duration::from_secs(5);

impl Executor<'_> {
    /// Deletes the members in `to_delete`, but only if every child has been written.
    pub async fn prune(&mut self, to_delete: Vec<LiveMember>, kinds: &[ObservedKind]) {
        if let Some(extras) = &mut self.memory.extras {
            let uids = to_delete.iter().map(|member| json::meta(&member.live, "uid"));
            extras.kept.retain(|uid, _| uids.clone().any(|other| other == uid));
        }
        if to_delete.is_empty() {
            return;
        }
        let is_held = !self.outcome.done.waits.held.is_empty();
        if self.outcome.failures.is_empty() && (!is_held || self.set.is_dry_run()) {
            let groups = removal_order::groups(self.set, to_delete, kinds);
            return Box::pin(self.prune_groups(groups, kinds)).await;
        }
        // If all failures are conflicts, a retry follows at once, so the waiting members are not worth reporting.
        if is_held || !self.outcome.failures.iter().all(Error::is_conflict) {
            let waiting = to_delete.into_iter().filter(|member| !json::is_terminating(&member.live));
            self.outcome.done.waits.unpruned.extend(waiting.map(|member| member.id));
        }
    }

    async fn prune_groups(&mut self, groups: Vec<Vec<LiveMember>>, kinds: &[ObservedKind]) {
        let in_order = self.set.deletes_in_order();
        let waits = &self.outcome.done.waits;
        let mut progress = PruneProgress::new(!waits.unready.is_empty(), !waits.held.is_empty());
        for (at, group) in groups.iter().enumerate() {
            // An unordered clean-up is called only once, so it must not wait for anything.
            let is_awaited = in_order || self.set.mode != PassMode::CleanUp && at + 1 < groups.len();
            let is_awaited = !progress.next_group() && is_awaited;
            for member in group {
                // A dry run continues past a wait, to show and check what would follow.
                let timing = progress.timing(member);
                let is_now = timing == DeleteTiming::Now;
                if is_now || timing == DeleteTiming::Later && self.set.is_dry_run() {
                    let result = self.prune_one(member, is_awaited && is_now, &groups, kinds).await;
                    progress.record(&member.id, *result.as_ref().unwrap_or(&Deletion::Failed), is_awaited);
                    self.outcome.failures.extend(result.err());
                }
            }
        }
        let waits = &mut self.outcome.done.waits;
        let list = if in_order { &mut waits.held } else { &mut waits.unpruned };
        list.extend(progress.postponed.into_iter().cloned());
    }

    async fn prune_one(
        &mut self,
        member: &LiveMember,
        is_awaited: bool,
        to_delete: &[Vec<LiveMember>],
        kinds: &[ObservedKind],
    ) -> Result<Deletion> {
        let LiveMember { id, live } = member;
        let kind = kinds.iter().find(|kind| kind.group_kind() == id.kind());
        let is_cached = kind.is_some_and(|kind| kind.is_cached(&id.key));
        let was_terminating = json::is_terminating(live);
        if !was_terminating {
            if let Some(reason) = self.reason_to_keep(member, to_delete, is_cached).await? {
                self.outcome.done.waits.kept.push(Kept { object: id.clone(), reason });
                return Ok(Deletion::Stays);
            }
            let reason =
                if self.set.mode == PassMode::CleanUp { Reason::OwnerDeleted } else { Reason::Undesired };
            let takes_pods = is_awaited && removal_order::has_pods(id, live);
            if !self.remove(member, if takes_pods { Foreground } else { Background }, reason).await? {
                return Ok(Deletion::Stays);
            }
        }
        if !is_awaited || removal::contains_owner(self.set, id) {
            return Ok(Deletion::Gone);
        }
        let now = match was_terminating || self.set.is_dry_run() {
            true => (was_terminating || removal_order::would_outlast_delete(member)).then(|| live.clone()),
            false => self.server.fetch(id).await?,
        };
        let Some(now) = now.filter(|now| json::meta(now, "uid") == json::meta(live, "uid")) else {
            return Ok(Deletion::Gone);
        };
        self.report_unready(id, removal_order::why_it_stays(&now));
        if !is_cached {
            self.outcome.done.waits.uncached.push(id.clone());
            self.recheck_after(UNCACHED_RECHECK);
        }
        Ok(Deletion::Terminating)
    }

    /// Why the member must be kept, if it is a Namespace or a CRD that contains somebody else's objects.
    ///
    /// No cache shows those objects. The last result is reused for a while, so that a converged pass makes no request.
    async fn reason_to_keep(
        &mut self,
        member: &LiveMember,
        to_delete: &[Vec<LiveMember>],
        is_cached: bool,
    ) -> Result<Option<KeepReason>> {
        if !contents::needs_check(self.set, &member.id) {
            return Ok(None);
        }
        let uid = json::meta(&member.live, "uid");
        let is_clean_up = self.set.mode == PassMode::CleanUp;
        let is_converged =
            is_cached && self.set.mode == PassMode::Apply && self.outcome.done.changes.is_empty();
        let (reason, recheck) = match self.memory.extras().kept.remove(uid) {
            Some((reason, recheck)) if is_converged && !recheck.is_due() => (reason, recheck),
            last => {
                let contents =
                    Contents::new(self.set, member, Some(self.children), to_delete.iter().flatten());
                let reason = match check_contents(self.server, &contents).await {
                    Ok(None) => return Ok(None),
                    Ok(Some(reason)) => reason,
                    Err(error) if is_clean_up && is_transient(&error) => return Err(error),
                    // Somebody else's broken API keeps the member, but does not fail this set.
                    Err(error) => KeepReason::Unchecked(error.to_string()),
                };
                (reason, Recheck::after(last.map(|(_, recheck)| recheck)))
            }
        };
        if !is_clean_up {
            self.memory.extras().kept.insert(uid.to_owned(), (reason.clone(), recheck));
            self.recheck_after(recheck.time_left());
        }
        Ok(Some(reason))
    }

    pub(super) fn recheck_after(&mut self, delay: Duration) {
        let soonest = &mut self.outcome.done.waits.recheck_after;
        *soonest = Some(soonest.map_or(delay, |known| known.min(delay)));
    }

    /// Adds the `kept` members and the skipped hooks to the report, and logs those that are new since the last pass.
    pub fn report_left_alone(&mut self, mut kept: Vec<Kept>, unused_hooks: Vec<Warning>) {
        let all_kept = &mut self.outcome.done.waits.kept;
        kept.append(all_kept);
        *all_kept = kept;
        let noteworthy = all_kept.iter().filter(|kept| kept.reason.needs_attention());
        let lines = noteworthy
            .map(|kept| (&kept.object, format!("it is no longer desired, but stays: {}", kept.reason)));
        let lines: Vec<_> =
            lines.chain(unused_hooks.iter().map(|hook| (&hook.object, hook.text.clone()))).collect();
        if !self.set.is_dry_run() && (self.memory.extras.is_some() || !lines.is_empty()) {
            let mut warned = HashSet::default();
            for line @ (object, text) in &lines {
                let fingerprint = self.set.shared.fingerprint(line);
                if warned.insert(fingerprint) && !self.memory.extras().warned.contains(&fingerprint) {
                    tracing::warn!(%object, "{text}");
                }
            }
            self.memory.extras().warned = warned;
        }
        self.outcome.done.warnings.extend(unused_hooks);
    }
}

/// Whether a retry may succeed. A broken conversion webhook may never recover, since this pass may have deleted it.
fn is_transient(error: &Error) -> bool {
    let status = error.request().and_then(|error| error.status());
    status.is_none_or(|status| !status.message.contains("conversion webhook"))
}
