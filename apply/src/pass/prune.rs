//! Takes members out of the set, by deleting or releasing them.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{
    MOST_ATTEMPTS, Pass,
    child::{Child, crd_name, has_prune_label, holds_others},
    identify,
    requests::{guarded, parse},
    survey::Found,
};
use crate::{
    Action, Apply, HASH_LABEL, ObjectId, Result,
    identity::{Identity, Standing},
    json,
    kind::{CRD, Kinded, NAMESPACE},
    memory::SetMemory,
    owner::{is_orphaned, refers_to},
    record,
};

impl Pass<'_> {
    /// What forbids deleting the object, if anything does.
    pub(super) fn protection(&self, id: &ObjectId, live: &Value) -> Option<&'static str> {
        if self.apply.rules.no_delete || self.apply.rules_for(id.resource.group_kind()).no_delete {
            return Some("the no-delete option");
        }
        has_prune_label(live).then_some("its label objectset.rio.cattle.io/prune=false")
    }

    pub(super) async fn prune(&mut self, children: &[Child], kinds: &[Found], owner_is_gone: bool) {
        let desired: HashSet<_> = children.iter().map(|child| (child.kind(), &child.id.key)).collect();
        let mut surplus: Vec<_> = (kinds.iter())
            .flat_map(|kind| kind.labelled.iter().map(move |(key, object)| (kind, key, object)))
            .filter(|(kind, key, _)| !desired.contains(&(kind.group_kind(), key)))
            .collect();
        surplus.sort_by_key(|(kind, ..)| holds_others(kind.group_kind()));

        let mut spared = Vec::new();
        for (kind, key, object) in surplus {
            let id = kind.id(key);
            // Deleting a Namespace or a CRD would take along what is in it.
            if holds_others(kind.group_kind())
                && children.iter().map(|child| &child.id).chain(&spared).any(|kept| holds(&id, kept))
            {
                continue;
            }
            let result = match parse(&kind.resource, &**object) {
                Ok(live) => self.remove(&id, live, owner_is_gone).await,
                Err(error) => Err(error),
            };
            if !result.map_err(|error| self.failures.push(error)).unwrap_or(false) {
                spared.push(id);
            }
        }
    }

    fn may_delete(&self, id: &ObjectId, live: &Value, owner_is_gone: bool) -> bool {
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

    /// Every member, with whether it has been orphaned. Fails unless all could be found.
    async fn members(&mut self) -> Result<Vec<(bool, ObjectId, Value)>> {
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
                    members.push((self.is_orphaned(&live, record.as_ref()), id, live));
                }
            }
        }
        Ok(members)
    }

    pub async fn finds_orphan(apply: &Apply) -> Result<bool> {
        let set = identify(apply)?;
        let lock = apply.shared.memory.recall(apply.shared.memory.fingerprint(&set), false);
        let mut memory = lock.lock().await;
        let mut pass = Pass::new(apply, set, &mut memory);
        Ok(!pass.is_plainly_empty() && Box::pin(pass.members()).await?.iter().any(|(orphaned, ..)| *orphaned))
    }

    pub(super) async fn release(&mut self) -> Result<()> {
        let mut members = self.members().await?;
        // Those that show the orphaning go last, so that it still shows if we are cut short.
        members.sort_by_key(|(orphaned, _, live)| (*orphaned, !json::owner_references(live).is_empty()));
        for (_, id, live) in members {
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
