//! Takes members out of the set, by deleting or releasing them.

use std::{collections::HashSet, sync::Arc};

use serde_json::{Value, json};

use super::{
    MOST_ATTEMPTS, Pass,
    child::{Child, crd_name, has_prune_label, holds_others},
    identify,
    requests::{guarded, parse},
    survey::Found,
};
use crate::{
    Action, Apply, CachedObject, HASH_LABEL, ObjectId, Result,
    identity::{Identity, Standing},
    json,
    kind::{CRD, Kinded, NAMESPACE},
    memory::SetMemory,
    object_set::Entry,
    owner::{is_orphaned, refers_to},
    record,
};

pub(crate) struct Member {
    pub id: ObjectId,
    /// It has lost the owner reference that it was given.
    pub orphaned: bool,
    live: Value,
}

impl Pass<'_> {
    /// What forbids deleting the object, if anything does.
    pub(super) fn protection(&self, id: &ObjectId, live: &Value) -> Option<&'static str> {
        if self.apply.rules.no_delete || self.apply.rules_for(id.resource.group_kind()).no_delete {
            return Some("the no-delete option");
        }
        has_prune_label(live).then_some("its label objectset.rio.cattle.io/prune=false")
    }

    /// What has the set's label, is not desired, and has not been deleted in this pass. Namespaces and CRDs come last.
    pub(super) fn surplus<'k>(
        &self,
        children: &[Child],
        kinds: &'k [Found],
    ) -> Vec<(&'k Found, ObjectId, &'k Arc<dyn CachedObject>)> {
        let desired: HashSet<_> = children.iter().map(|child| (child.kind(), &child.id.key)).collect();
        let labelled = || {
            kinds.iter().flat_map(|kind| kind.labelled.iter().map(move |(key, object)| (kind, key, object)))
        };
        let is_desired = |kind: &Found, key| desired.contains(&(kind.group_kind(), key));
        let mut surplus: Vec<_> = labelled()
            .filter(|(kind, key, _)| !is_desired(kind, key))
            .map(|(kind, key, object)| (kind, kind.id(key), object))
            .collect();
        if surplus.is_empty() {
            return surplus;
        }
        // Some servers show one object in two API groups.
        let kept: HashSet<_> = labelled()
            .filter(|(kind, key, _)| is_desired(kind, key))
            .map(|(.., object)| object.uid())
            .collect();
        let deletes = self.outcome.changes.iter().filter(|change| change.action == Action::Delete);
        let deleted: HashSet<_> = deletes.map(|change| &change.object).collect();
        surplus.retain(|(_, id, object)| {
            !deleted.contains(id) && (object.uid().is_empty() || !kept.contains(object.uid()))
        });
        surplus.sort_by_key(|(kind, ..)| holds_others(kind.group_kind()));
        surplus
    }

    /// The members that pruning would delete.
    pub(super) fn due_to_go(&self, entries: &[Entry], children: &[Child], kinds: &[Found]) -> Vec<ObjectId> {
        let mut due = Vec::new();
        for (kind, id, object) in self.surplus(children, kinds) {
            // An object that was refused outright is no child, but is desired all the same.
            let names_it = |entry: &Entry| entry.gvk.group_kind() == kind.group_kind() && entry.key == id.key;
            let would_go = |live: Value| !json::is_terminating(&live) && self.may_delete(&id, &live, false);
            if (entries.len() == children.len() || !entries.iter().any(names_it))
                && parse(&kind.resource, &**object).is_ok_and(would_go)
            {
                due.push(id);
            }
        }
        due
    }

    pub(super) async fn prune(&mut self, children: &[Child], kinds: &[Found]) {
        let mut spared = Vec::new();
        for (kind, id, object) in self.surplus(children, kinds) {
            // Deleting a Namespace or a CRD would take along what is in it.
            if holds_others(kind.group_kind())
                && children.iter().map(|child| &child.id).chain(&spared).any(|kept| holds(&id, kept))
            {
                continue;
            }
            let result = match parse(&kind.resource, &**object) {
                Ok(live) if self.is_left_to_the_collector(&live) => Ok(true),
                Ok(live) => self.remove(&id, live, self.cleans_up).await,
                Err(error) => Err(error),
            };
            if !result.map_err(|error| self.failures.push(error)).unwrap_or(false) {
                spared.push(id);
            }
        }
    }

    /// Until the owner is gone, its finalizers may still need such a member.
    fn is_left_to_the_collector(&self, live: &Value) -> bool {
        let references = json::owner_references(live);
        let owner = self.owner.as_ref().filter(|owner| self.cleans_up && owner.terminating);
        !references.is_empty()
            && owner.is_some_and(|owner| references.iter().all(|found| refers_to(found, &owner.id)))
    }

    pub(super) fn may_delete(&self, id: &ObjectId, live: &Value, owner_is_gone: bool) -> bool {
        let record = record::read(live);
        self.set.standing(id, live, record.as_ref()) == Standing::Member
            && self.protection(id, live).is_none()
            && !(owner_is_gone && self.is_orphaned(live, record.as_ref()))
    }

    fn is_orphaned(&self, live: &Value, record: Option<&Value>) -> bool {
        self.owner.as_ref().is_some_and(|owner| is_orphaned(&owner.id, live, record))
    }

    /// Deletes an object unless it is to be spared, and tells whether it is gone or going.
    ///
    /// The delete holds only for the version that was judged, so an old copy can do no harm.
    pub(super) async fn remove(
        &mut self,
        id: &ObjectId,
        mut live: Value,
        owner_is_gone: bool,
    ) -> Result<bool> {
        let mut attempts = 1..MOST_ATTEMPTS;
        loop {
            if json::is_terminating(&live) || !self.may_delete(id, &live, owner_is_gone) {
                return Ok(json::is_terminating(&live));
            }
            match self.delete(id, &live).await {
                Err(error) if error.is_conflict() && attempts.next().is_some() => {}
                other => {
                    if other? {
                        self.note(Action::Delete, id, Vec::new());
                    }
                    return Ok(true);
                }
            }
            match self.fetch(id).await? {
                Some(now) if json::meta(&now, "uid") == json::meta(&live, "uid") => live = now,
                other => return Ok(other.is_none()),
            }
        }
    }

    /// Deletes one member of a set whose owner was found missing after `live` was read.
    pub async fn purge(apply: &Apply, set: Identity, id: &ObjectId, live: &Value) -> Result<bool> {
        let mut memory = SetMemory::default();
        let pass = Pass::new(apply, set, &mut memory);
        Ok(!json::is_terminating(live) && pass.may_delete(id, live, true) && pass.delete(id, live).await?)
    }

    /// Every member. Fails unless all could be found.
    async fn members(&mut self) -> Result<Vec<Member>> {
        self.complete_owner(&[]).await?;
        let kinds = self.survey(&[]).await?;
        if let Some(failure) = self.failures.pop() {
            return Err(failure);
        }
        let mut members = Vec::new();
        for kind in &kinds {
            for (key, object) in &kind.labelled {
                let (id, live) = (kind.id(key), parse(&kind.resource, &**object)?);
                let record = record::read(&live);
                if self.set.standing(&id, &live, record.as_ref()) == Standing::Member {
                    members.push(Member { orphaned: self.is_orphaned(&live, record.as_ref()), id, live });
                }
            }
        }
        Ok(members)
    }

    /// Every member, outside any pass.
    pub async fn inspect(apply: &Apply) -> Result<Vec<Member>> {
        let set = identify(apply)?;
        let lock = apply.shared.memory.recall(apply.shared.memory.fingerprint(&set), false);
        let mut memory = lock.lock().await;
        let mut pass = Pass::new(apply, set, &mut memory);
        pass.cleans_up = true;
        if pass.is_plainly_empty() { Ok(Vec::new()) } else { Box::pin(pass.members()).await }
    }

    pub(super) async fn release(&mut self) -> Result<()> {
        let mut members = self.members().await?;
        // Those that show the orphaning go last, so that it still shows if we are cut short.
        members.sort_by_key(|member| (member.orphaned, !json::owner_references(&member.live).is_empty()));
        for Member { id, live, .. } in members {
            self.release_one(&id, live).await?;
        }
        Ok(())
    }

    async fn release_one(&mut self, id: &ObjectId, mut live: Value) -> Result<()> {
        let mut attempts = 1..MOST_ATTEMPTS;
        loop {
            let is_ours =
                |found: &Value| self.owner.as_ref().is_some_and(|owner| refers_to(found, &owner.id));
            let others: Vec<_> =
                json::owner_references(&live).iter().filter(|found| !is_ours(found)).collect();
            let patch = json!({"metadata": {"labels": {HASH_LABEL: null}, "ownerReferences": others}});
            match self.patch(id, &guarded(patch, &live)).await {
                Ok(_) => break,
                Err(error) if error.request().is_some_and(remuda_rest::Error::is_not_found) => return Ok(()),
                Err(error) if error.is_conflict() && attempts.next().is_some() => {}
                Err(error) => return Err(error),
            }
            match self.fetch(id).await? {
                Some(now) if self.set.standing(id, &now, record::read(&now).as_ref()) == Standing::Member => {
                    live = now
                }
                _ => return Ok(()),
            }
        }
        self.note(Action::Release, id, Vec::new());
        Ok(())
    }
}

fn holds(container: &ObjectId, object: &ObjectId) -> bool {
    match container.resource.group_kind() {
        NAMESPACE => object.key.namespace() == Some(container.key.name()),
        CRD => crd_name(&object.resource) == container.key.name(),
        _ => false,
    }
}
