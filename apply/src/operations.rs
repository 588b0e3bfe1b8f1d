//! What can be done with an [`Apply`].

use kube::{Resource, api::DynamicObject, core::GroupVersionKind};
use remuda_rest::{Key, Rest};
use serde::Serialize;

use crate::{
    Apply, Error, Membership, ObjectId, ObjectSet, Plan, Report, Result,
    kind::resolve_any_version,
    object_set::{Entry, dynamic},
    pass::{Goal, Pass, fetch},
};

impl Apply {
    /// Makes the set match `desired`.
    ///
    /// A failure on one object does not stop the others, but nothing is pruned unless all of them succeed.
    #[doc(alias = "ApplyObjects")]
    pub async fn apply(&self, desired: &ObjectSet) -> Result<Report> {
        self.run(Goal::Apply(desired)).await
    }

    /// Tells what [`Apply::apply`] would do to the children, or how it would fail, and changes nothing.
    ///
    /// Creates and patches go to the server as dry runs, so they need the same permissions.
    #[doc(alias = "DryRun")]
    pub async fn dry_run(&self, desired: &ObjectSet) -> Result<Plan> {
        self.cancellable(Pass::run(self, Goal::Plan(desired))).await
    }

    /// Deletes the members, for an owner that is being deleted or is gone.
    ///
    /// Those that an orphaning delete released stay, and so do those that are protected from pruning. While the owner is
    /// still being deleted, those that refer to it are left to the garbage collector.
    pub async fn clean_up(&self) -> Result<Report> {
        let orphaning = self.owner.as_ref().is_some_and(|owner| owner.orphaning);
        self.run(if orphaning { Goal::Release } else { Goal::CleanUp }).await
    }

    /// Takes the set's label and the owner reference off each member, so that nothing deletes it later.
    ///
    /// The annotations stay. If the set desires such an object again, it takes it back.
    pub async fn release(&self) -> Result<Report> {
        self.run(Goal::Release).await
    }

    /// The members that the set has now.
    pub async fn members(&self) -> Result<Vec<ObjectId>> {
        let members = self.cancellable(Pass::inspect(self)).await?;
        Ok(members.into_iter().map(|member| member.id).collect())
    }

    /// Whether any member has lost the owner reference that it was given, as an orphaning delete does.
    pub async fn was_orphaned(&self) -> Result<bool> {
        Ok(self.cancellable(Pass::inspect(self)).await?.iter().any(|member| member.orphaned))
    }

    /// Whether the garbage collector would leave any of `desired` behind, for want of an owner reference.
    pub async fn needs_finalizer(&self, desired: &ObjectSet) -> Result<bool> {
        self.cancellable(Pass::finds_unreferenced(self, desired)).await
    }

    /// The owner that `child`'s annotations name, or `None` if the server says that it does not exist.
    ///
    /// Fails with [`Error::NoOwner`] if they name none.
    #[doc(alias = "FindOwner")]
    pub async fn find_owner(&self, child: &impl Resource) -> Result<Option<DynamicObject>> {
        let (gvk, key) = Membership::of(child.meta()).and_then(|set| set.owner).ok_or(Error::NoOwner)?;
        let mut caches = self.caches().filter(|_| self.rules.owner_cluster.is_none());
        let cache = caches.find(|cache| cache.is_complete() && cache.resource_type().gvk() == gvk);
        // Only a hit counts: a cache may be unfilled, or behind.
        if let Some(json) = cache.and_then(|cache| cache.get(&key).ok()??.json().ok()) {
            return json.decode().ok().map(|owner| dynamic(&owner, &gvk)).transpose();
        }
        self.cancellable(async {
            let id = locate(self.owner_rest(), &gvk, &key).await?;
            fetch(self.owner_rest(), &id).await?.map(|owner| dynamic(&owner, &id.resource.gvk())).transpose()
        })
        .await
    }

    /// Deletes `child` if the server says that its owner does not exist, and tells whether it did.
    ///
    /// It spares what [`Apply::clean_up`] spares, and an object with no owner.
    #[doc(alias = "PurgeOrphan")]
    pub async fn purge_orphan<K: Resource<DynamicType: 'static> + Serialize>(
        &self,
        child: &K,
    ) -> Result<bool> {
        let Some(Membership { set_id, owner: Some((gvk, key)) }) = Membership::of(child.meta()) else {
            return Ok(false);
        };
        let entry = Entry::of(child).map_err(|(object, problem)| Error::invalid(object, problem))?;
        self.cancellable(async {
            let owner = locate(self.owner_rest(), &gvk, &key).await?;
            // Read first: if a new owner takes the child after we found none, the delete's precondition fails.
            let id = locate(self.rest(), &entry.gvk, &entry.key).await?;
            let Some(live) = fetch(self.rest(), &id).await? else { return Ok(false) };
            if fetch(self.owner_rest(), &owner).await?.is_some() {
                return Ok(false);
            }
            let set = crate::identity::Identity::new(&set_id, Some((&gvk, &key)));
            Pass::purge(&self.with_owner_key(owner.key, owner.resource), set, &id, &live).await
        })
        .await
    }

    async fn run(&self, goal: Goal<'_>) -> Result<Report> {
        let Plan { changes, warnings, .. } = self.cancellable(Pass::run(self, goal)).await?;
        Ok(Report { changes, warnings, unpruned: Vec::new() })
    }

    async fn cancellable<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let cancelled = async {
            match &self.rules.cancellation {
                Some(token) => token.cancelled().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = cancelled => Err(Error::Cancelled),
            result = work => result,
        }
    }
}

async fn locate(rest: &Rest, gvk: &GroupVersionKind, key: &Key) -> Result<ObjectId> {
    let resource = resolve_any_version(rest, gvk).await?;
    let key = Key::new(key.namespace().filter(|_| resource.is_namespaced()), key.name());
    Ok(ObjectId { resource, key })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Handlers run on any thread, so this has to compile.
    #[expect(dead_code)]
    fn operations_can_be_sent(apply: &Apply, set: &ObjectSet, child: &DynamicObject) {
        fn sendable(_: impl Send) {}
        sendable((apply.apply(set), apply.dry_run(set), apply.needs_finalizer(set)));
        sendable((apply.clean_up(), apply.release(), apply.was_orphaned(), apply.members()));
        sendable((apply.find_owner(child), apply.purge_orphan(child)));
    }
}
