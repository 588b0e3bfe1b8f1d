//! Deletes single live objects of a set, or takes them out of the set. An undesired object is deleted early if a
//! desired one needs its port or quota.

use std::time::Duration;

use foldhash::HashSet;
use kube::api::PropagationPolicy::{self, Background};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Executor,
    replace::FREED_CAPACITY,
    submit::{MAX_WAIT, pause},
};
use crate::{
    Action, Error, FieldChange, Reason, Result,
    format::owner::Owner,
    json,
    plan::{
        Step,
        capacity::{self, EarlyDeletes, PlannedWrite},
        removal::{self, LiveMember},
    },
    server::{Edit, EditResult},
};

impl Executor<'_> {
    /// Runs after the last write: retries the blocked children, and forgets the children that are no longer desired. A
    /// member that is deleted early is removed from `to_delete`.
    pub async fn finish_writes(&mut self, to_delete: &mut Vec<LiveMember>) -> Result<()> {
        let lacks_room = !self.blocked.is_empty();
        self.unblock(to_delete).await;
        if lacks_room {
            let deletes = self.outcome.done.changes.iter().filter(|change| change.action == Action::Delete);
            let deleted: HashSet<_> = deletes.map(|change| &change.object).collect();
            to_delete.retain(|member| !deleted.contains(&member.id));
        }
        if !self.set.deletes_in_order() {
            let keys: HashSet<_> = self.children.iter().map(|child| child.memory_key).collect();
            self.memory.children.retain(|key, _| keys.contains(key));
            if let Some(extras) = &mut self.memory.extras {
                extras.replaced.retain(|key, _| keys.contains(key));
            }
        }
        if !self.created_without_reference.is_empty() {
            Box::pin(self.undo_creates_if_owner_gone()).await?;
            self.created_without_reference.clear();
        }
        Ok(())
    }

    /// Deletes a member unless it is protected. Returns whether it is gone or terminating.
    pub(super) async fn remove(
        &mut self,
        member: &LiveMember,
        policy: PropagationPolicy,
        reason: Reason,
    ) -> Result<bool> {
        let LiveMember { id, live } = member;
        let set = self.set;
        let mut is_terminating = false;
        let mut choose = |live: &Value| {
            is_terminating = json::is_terminating(live);
            removal::may_delete(set, id, live).then(|| Edit::Delete(policy.clone()))
        };
        let edited = self.server.edit(id, live, &mut choose).await?;
        if edited == EditResult::Done {
            self.report(Action::Delete, id, Vec::new(), Some(reason));
        }
        Ok(is_terminating || edited != EditResult::Skipped)
    }

    /// Removes the owner reference from `members`, which stay in the set.
    pub async fn unreference(&mut self, members: Vec<LiveMember>) {
        let set = self.set;
        for LiveMember { id, live } in members {
            let mut choose = |live: &Value| {
                set.has_member(&id, live).then(|| Edit::Patch(removal::unreference(set, &id, live)))
            };
            match self.server.edit(&id, &live, &mut choose).await {
                Ok(EditResult::Done) => {
                    let old = Some(json::canonical(&live["metadata"]["ownerReferences"]));
                    let path = "metadata.ownerReferences".to_owned();
                    self.report(Action::Update, &id, vec![FieldChange { path, old, new: None }], None);
                }
                other => self.outcome.failures.extend(other.err()),
            }
        }
    }

    /// Takes `members` out of the set, and leaves them in the cluster.
    pub async fn release(&mut self, members: Vec<LiveMember>) -> Result<()> {
        let set = self.set;
        for LiveMember { id, live } in members {
            let mut choose =
                |live: &Value| set.has_member(&id, live).then(|| Edit::Patch(removal::release(set, live)));
            if self.server.edit(&id, &live, &mut choose).await? == EditResult::Done {
                self.report(Action::Release, &id, Vec::new(), None);
            }
        }
        Ok(())
    }

    /// If the owner is gone, deletes the children that this pass created without a reference. Nothing else would.
    async fn undo_creates_if_owner_gone(&mut self) -> Result<()> {
        // An owner that was created again under the same name inherits the children.
        let is_alive = |ours: &Owner, now: &Owner| !now.terminating || ours.terminating || now.orphaning;
        let checked = self.server.check_owner(self.set, is_alive).await;
        if matches!(checked, Err(Error::OwnerGone(_))) {
            for child in std::mem::take(&mut self.created_without_reference) {
                let Some(live) = self.server.fetch(&child.id).await? else { continue };
                let member = LiveMember { id: child.id.clone(), live };
                // A Namespace or a CRD that is this new has no contents to check.
                self.remove(&member, Background, Reason::OwnerDeleted).await?;
            }
        }
        checked
    }

    /// Retries the blocked children, deleting from `to_delete` as needed, and then creates the webhooks that were put
    /// off.
    pub(super) async fn unblock(&mut self, to_delete: &[LiveMember]) {
        if !self.blocked.is_empty() {
            let result = Box::pin(self.make_room(to_delete)).await;
            self.outcome.failures.extend(result.err());
        }
        let interceptors = std::mem::take(&mut self.interceptors);
        if !self.outcome.failures.is_empty() {
            self.outcome.done.waits.held.extend(interceptors.iter().map(|child| child.id.clone()));
        } else if !interceptors.is_empty() {
            let creates = interceptors.into_iter().map(|child| (child, Step::Create));
            Box::pin(self.write_all(creates.collect(), &[])).await;
        }
    }

    /// Deletes members early and writes the blocked children. Nothing is deleted unless every child can then be
    /// written.
    async fn make_room(&mut self, to_delete: &[LiveMember]) -> Result<()> {
        let mut early = EarlyDeletes::new(to_delete);
        let mut steps = Vec::new();
        for (child, refusal) in std::mem::take(&mut self.blocked) {
            if !self.outcome.failures.is_empty() {
                self.outcome.failures.push(refusal);
                continue;
            }
            let own = self.server.fetch(&child.id).await?;
            let action = if own.is_some() { Action::Update } else { Action::Create };
            let desired = self.set.desired(child, own.as_ref())?;
            let planned = PlannedWrite { id: child.id.clone(), desired: desired.clone(), own };
            let earlier = early.selected.len();
            match self.dry_run_create(child, planned, &desired, &mut early).await {
                Ok(()) => steps.push((child, refusal, action, earlier..early.selected.len())),
                Err(error) => self.outcome.failures.push(error),
            }
        }
        if !self.outcome.failures.is_empty() {
            self.outcome.failures.extend(steps.into_iter().map(|(_, refusal, ..)| refusal));
            return Ok(());
        }

        let mut has_deleted = false;
        for (child, refusal, action, range) in steps {
            // If no member is deleted, another child of this pass has given up what was lacking.
            let room_made = range.end > 0;
            let changes = self.outcome.done.changes.len();
            for at in &early.selected[range] {
                self.remove(&to_delete[*at], Background, Reason::MakesRoomFor(child.id.clone())).await?;
            }
            has_deleted |= self.outcome.done.changes.len() > changes;
            match (self.set.is_dry_run(), room_made) {
                (true, true) => _ = self.report(action, &child.id, Vec::new(), None),
                (true, false) => return Err(refusal),
                (false, _) => {
                    let deadline = Instant::now() + if has_deleted { MAX_WAIT } else { Duration::ZERO };
                    loop {
                        let live = self.server.fetch(&child.id).await?;
                        match self.write(child, live, None).await {
                            Err(error) if room_made && capacity::lacks_capacity(&error) => {}
                            result => break result?,
                        }
                        pause(child, deadline, FREED_CAPACITY).await?;
                    }
                }
            }
        }
        Ok(())
    }
}
