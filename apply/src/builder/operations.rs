//! The operations of [`Apply`], such as `apply`, `dry_run` and `clean_up`. Each sets up a [`Pass`] and runs it.

use futures::{FutureExt, future::BoxFuture};
use kube::{Resource, api::DynamicObject, core::GroupVersionKind};
use remuda_rest::{Key, Rest};
use serde::Serialize;

use super::Apply;
use crate::{
    Error, Membership, ObjectId, ObjectSet, Plan, Report, Result,
    format::identity::Identity,
    kind::resolve_any_version,
    object_set::{Entry, dynamic},
    pass::{Operation, Pass},
    plan::{
        children::are_all_referenced,
        removal::{self, LiveMember},
    },
    server::Server,
    set::{PassMode, Set},
};

/// Returns the answer of the mock, if the `Apply` was made from one.
macro_rules! ask_mock {
    ($apply:ident, $($call:tt)+) => {
        #[cfg(feature = "mock")]
        if let Some(mock) = &$apply.shared.mock {
            return mock.$($call)+;
        }
    };
}

impl Apply {
    /// Makes the set match `desired`.
    ///
    /// A failure on one object does not stop the others, but nothing is pruned unless all of them succeed. With
    /// [stages](ObjectSet::then) it goes as far as they are ready, and the [report](Report::is_complete) says what
    /// waits.
    #[doc(alias = "ApplyObjects")]
    pub async fn apply(&self, desired: &ObjectSet) -> Result<Report> {
        ask_mock!(self, apply(&self.target()?, &*self.inject(desired)?));
        self.converge(PassMode::Apply, desired).await.map(|plan| plan.report)
    }

    /// Tells what [`Apply::apply`] would do to the children, or how it would fail, and changes nothing.
    ///
    /// Creates and patches go to the server as dry runs, so they need the same permissions. It shows every stage, as if
    /// each became ready.
    #[doc(alias = "DryRun")]
    pub async fn dry_run(&self, desired: &ObjectSet) -> Result<Plan> {
        ask_mock!(self, dry_run(&self.target()?, &*self.inject(desired)?));
        self.converge(PassMode::DryRun, desired).await
    }

    /// Adds `teardown` to the members of an owner that is being deleted, and tells how ready it is. It prunes nothing.
    ///
    /// Unlike other passes, it writes a chart's hooks for deletion.
    pub async fn tear_down(&self, teardown: &ObjectSet) -> Result<Report> {
        ask_mock!(self, tear_down(&self.target()?, &*self.inject(teardown)?));
        self.converge(PassMode::Teardown, teardown).await.map(|plan| plan.report)
    }

    /// Checks readiness as [`Apply::apply`] would, but writes nothing.
    pub async fn inspect(&self, desired: &ObjectSet) -> Result<Report> {
        ask_mock!(self, inspect(&self.target()?, &*self.inject(desired)?));
        self.converge(PassMode::Inspect, desired).await.map(|plan| plan.report)
    }

    /// Whether the owner's namespace is being deleted. It needs no more permissions than applying does.
    pub async fn is_owners_namespace_terminating(&self) -> Result<bool> {
        ask_mock!(self, is_owners_namespace_terminating(&self.target()?));
        let Pass { server, set } = self.pass(PassMode::CleanUp)?;
        self.cancellable(server.is_owners_namespace_terminating(&set).boxed()).await
    }

    /// Deletes the members, for an owner that is being deleted or is gone.
    ///
    /// Members that an orphaning delete released stay, and so do those that are protected from pruning, and a CRD that
    /// still has objects. While the owner is terminating, members with a reference to it are left to the garbage
    /// collector.
    pub async fn clean_up(&self) -> Result<Report> {
        ask_mock!(self, clean_up(&self.target()?));
        let orphaning = self.options.owner.as_ref().is_some_and(|owner| owner.orphaning);
        self.remove_members(if orphaning { Operation::Release } else { Operation::Converge(&[]) }).await
    }

    /// Takes the set's label and the owner reference off each member, so that nothing deletes it later.
    ///
    /// The annotations stay. If such an object is desired again, apply takes it back into the set.
    pub async fn release(&self) -> Result<Report> {
        ask_mock!(self, release(&self.target()?));
        self.remove_members(Operation::Release).await
    }

    /// The members that the set has now.
    pub async fn members(&self) -> Result<Vec<ObjectId>> {
        ask_mock!(self, members(&self.target()?));
        let members = self.cancellable(self.pass(PassMode::CleanUp)?.members()).await?;
        Ok(members.into_iter().map(|member| member.id).collect())
    }

    /// Whether any member has lost the owner reference that it was given, as an orphaning delete does.
    pub async fn was_orphaned(&self) -> Result<bool> {
        ask_mock!(self, was_orphaned(&self.target()?));
        let mut pass = self.pass(PassMode::CleanUp)?;
        let members = self.cancellable(pass.members()).await?;
        Ok(members.iter().any(|member| removal::was_orphaned(&pass.set, &member.live)))
    }

    /// Whether any of `desired` would get no owner reference, so that the garbage collector would leave it behind.
    pub async fn needs_finalizer(&self, desired: &ObjectSet) -> Result<bool> {
        ask_mock!(self, needs_finalizer(&self.target()?, &*self.inject(desired)?));
        let desired = self.inject(desired)?;
        let entries = desired.entries()?;
        if entries.is_empty() || are_all_referenced(&self.options, entries) {
            return Ok(false);
        }
        self.cancellable(self.pass(PassMode::Apply)?.has_unreferenced(entries).boxed()).await
    }

    /// The owner that `child`'s annotations name, or `None` if the server says that it does not exist.
    ///
    /// Fails with [`Error::NoOwner`] if they name none.
    #[doc(alias = "FindOwner")]
    pub async fn find_owner(&self, child: &impl Resource) -> Result<Option<DynamicObject>> {
        ask_mock!(self, find_owner(child.meta()));
        let (gvk, key) = Membership::of(child.meta()).and_then(|set| set.owner).ok_or(Error::NoOwner)?;
        let mut caches = self.caches().filter(|_| self.options.rules.owner_cluster.is_none());
        let cache = caches.find(|cache| cache.is_complete() && cache.resource_type().gvk() == gvk);
        // Only a cache hit is trusted, because a cache may be unfilled or behind.
        if let Some(json) = cache.and_then(|cache| cache.get(&key).ok()??.json().ok()) {
            return json.decode().ok().map(|owner| dynamic(&owner, &gvk)).transpose();
        }
        self.cancellable(async {
            let server = self.server(false).of_owner();
            let id = locate(server.rest, &gvk, &key).await?;
            server.fetch(&id).await?.map(|owner| dynamic(&owner, &id.resource.gvk())).transpose()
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
        ask_mock!(self, purge_orphan(child.meta()));
        let Some(Membership { set_id, owner: Some((gvk, key)) }) = Membership::of(child.meta()) else {
            return Ok(false);
        };
        let entry = Entry::of(child).map_err(|(object, problem)| Error::invalid(object, problem))?;
        self.cancellable(async {
            let server = self.server(false);
            let owner = locate(server.of_owner().rest, &gvk, &key).await?;
            // Read the child first: if a new owner then adopts it, the delete's precondition fails.
            let id = locate(server.rest, &entry.gvk, &entry.key).await?;
            let Some(live) = server.fetch(&id).await? else { return Ok(false) };
            if server.of_owner().fetch(&owner).await?.is_some() {
                return Ok(false);
            }
            let ownerless = self.with_owner_key(owner.key, owner.resource);
            let mut pass = ownerless.pass(PassMode::CleanUp)?;
            pass.set.identity = Identity::new(&set_id, Some((&gvk, &key)));
            pass.purge(LiveMember { id, live }).await
        })
        .await
    }

    /// Describes the set for the mock. Like a real pass, it fails if the set has no id and no owner.
    #[cfg(feature = "mock")]
    fn target(&self) -> Result<crate::mock::Target> {
        self.pass(PassMode::CleanUp).map(|_| crate::mock::Target(self.options.clone()))
    }

    fn pass(&self, mode: PassMode) -> Result<Pass<'_>> {
        let set = Set::new(&self.options, &self.shared.memory, mode)?;
        Ok(Pass { server: self.server(set.is_dry_run()), set })
    }

    fn server(&self, dry_run: bool) -> Server<'_> {
        Server { rest: self.rest(), strict_rest: &self.shared.strict_rest, options: &self.options, dry_run }
    }

    fn converge<'a>(&'a self, mode: PassMode, desired: &'a ObjectSet) -> BoxFuture<'a, Result<Plan>> {
        Box::pin(async move {
            let pass = self.pass(mode)?;
            let desired = self.inject(desired)?;
            self.cancellable(pass.run(Operation::Converge(desired.entries()?))).await
        })
    }

    fn remove_members<'a>(&'a self, operation: Operation<'a>) -> BoxFuture<'a, Result<Report>> {
        Box::pin(async move {
            self.cancellable(self.pass(PassMode::CleanUp)?.run(operation)).await.map(|plan| plan.report)
        })
    }

    async fn cancellable<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(token) = &self.options.rules.cancellation else { return work.await };
        tokio::select! {
            biased;
            () = token.cancelled() => Err(Error::Cancelled),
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
        sendable((apply.tear_down(set), apply.inspect(set), apply.is_owners_namespace_terminating()));
        sendable((apply.find_owner(child), apply.purge_orphan(child)));
    }
}
