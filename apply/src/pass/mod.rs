//! One pass over a set: settle the children, find the members, create and update, and prune last.
//!
//! A dry run takes the same steps, with the server told to store nothing.

mod child;
mod compare;
mod converge;
mod create;
mod ownership;
mod prune;
mod replace;
mod requests;
mod settled;
mod survey;

use std::{num::NonZeroU32, sync::Arc};

use foldhash::HashSet;
use remuda_rest::RateLimit;
pub(crate) use requests::fetch;

use crate::{
    Action, Apply, Change, Error, FieldChange, ObjectId, ObjectSet, Plan, Report, Result, identity::Identity,
    kind::Kinded, memory::SetMemory, owner::Owner,
};

const PASS_BURST: NonZeroU32 = NonZeroU32::MIN.saturating_add(9);
/// How often a write is tried against a fresh read before the conflict is returned.
const MOST_ATTEMPTS: usize = 4;

#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Apply(&'a ObjectSet),
    Plan(&'a ObjectSet),
    CleanUp,
    Release,
}

pub(crate) struct Pass<'a> {
    apply: &'a Apply,
    set: Identity,
    owner: Option<Arc<Owner>>,
    dry_run: bool,
    memory: &'a mut SetMemory,
    outcome: Plan,
    failures: Vec<Error>,
    /// Children created in this pass that the garbage collector would not take with the owner.
    unreferenced: Vec<ObjectId>,
}

impl<'a> Pass<'a> {
    fn new(apply: &'a Apply, set: Identity, memory: &'a mut SetMemory) -> Self {
        Self {
            apply,
            set,
            owner: apply.owner.clone(),
            dry_run: false,
            memory,
            outcome: Plan::default(),
            failures: Vec::new(),
            unreferenced: Vec::new(),
        }
    }

    pub async fn run(apply: &Apply, goal: Goal<'_>) -> Result<Plan> {
        let set = identify(apply)?;
        let nothing = ObjectSet::new();
        let (desired, injected) = match goal {
            Goal::Apply(desired) | Goal::Plan(desired) => (desired, apply.inject(desired)?),
            Goal::CleanUp | Goal::Release => (&nothing, None),
        };
        let entries = injected.as_ref().unwrap_or(desired).entries()?;
        let dry_run = matches!(goal, Goal::Plan(_));

        let all_sets = &apply.shared.memory;
        let slot = all_sets.fingerprint(&set);
        let lock = all_sets.recall(slot, !dry_run && !entries.is_empty());
        let mut memory = lock.lock().await;
        let mut scratch = dry_run.then(|| memory.clone());
        let mut pass = Pass::new(apply, set, scratch.as_mut().unwrap_or(&mut memory));
        pass.dry_run = dry_run;

        // The steps are boxed, so that the many passes with nothing to do need not carry their state.
        let result = match goal {
            _ if entries.is_empty() && pass.is_plainly_empty() => Ok(()),
            Goal::Release => Box::pin(pass.release()).await,
            _ => Box::pin(pass.reconcile(entries, matches!(goal, Goal::CleanUp))).await,
        };
        pass.failures.extend(result.err());
        if !dry_run && entries.is_empty() && pass.failures.is_empty() {
            all_sets.forget(slot);
        }
        pass.finish()
    }

    async fn reconcile(&mut self, entries: &[crate::object_set::Entry], owner_is_gone: bool) -> Result<()> {
        if let Some(interval) =
            self.apply.rules.pass_interval.filter(|_| !self.dry_run && !entries.is_empty())
        {
            let limit =
                self.memory.limit.get_or_insert_with(|| Arc::new(RateLimit::every(interval, PASS_BURST)));
            limit.acquire().await;
        }
        let children = self.children(entries).await;
        self.complete_owner(&children).await?;
        let kinds = self.survey(&children).await?;
        self.refuse_moves_from_default(&children, &kinds)?;

        let mut rest = &children[..];
        while let Some((child, others)) = rest.split_first() {
            // A kind that could not be searched has been reported.
            let kind = kinds.iter().find(|kind| kind.group_kind() == child.kind());
            let (new, later) = rest.split_at(kind.map_or(0, |kind| self.count_new(rest, kind)));
            if !new.is_empty() {
                Box::pin(self.create_new(new)).await;
            } else if let Some(kind) = kind {
                let result = self.converge(child, kind).await;
                self.failures.extend(result.err());
            }
            if self.has_lost_owner() {
                break;
            }
            rest = if new.is_empty() { others } else { later };
        }
        let slots: HashSet<_> = children.iter().map(|child| child.slot).collect();
        self.memory.children.retain(|slot, _| slots.contains(slot));

        self.take_back_if_ownerless().await?;
        if self.failures.is_empty() {
            self.prune(&children, &kinds, owner_is_gone).await;
        }
        Ok(())
    }

    /// Whether the last child failed in a way that makes the rest pointless.
    fn has_lost_owner(&self) -> bool {
        matches!(self.failures.last(), Some(Error::OwnerGone(_)))
    }

    fn note(&mut self, action: Action, object: &ObjectId, fields: Vec<FieldChange>) {
        if !self.dry_run {
            tracing::debug!(%action, %object, "applied");
        }
        self.outcome.changes.push(Change { action, object: object.clone(), fields });
    }

    fn finish(self) -> Result<Plan> {
        let (mut failures, outcome) = (self.failures, self.outcome);
        match failures.len() {
            0 => Ok(outcome),
            1 if self.dry_run || outcome.is_empty() => Err(failures.remove(0)),
            _ => {
                let changes = if self.dry_run { Vec::new() } else { outcome.changes };
                Err(Error::Incomplete { failures, done: Report { changes } })
            }
        }
    }
}

fn identify(apply: &Apply) -> Result<Identity> {
    let owner = apply.owner.as_ref().map(|owner| (owner.id.resource.gvk(), &owner.id.key));
    if apply.set_id.is_none() && owner.is_none() {
        return Err(Error::Unnamed);
    }
    // Owners that lack a name would all share one set, and prune each other's children.
    if let Some((gvk, _)) = owner.as_ref().filter(|(_, key)| key.name().is_empty()) {
        return Err(Error::invalid(format_args!("the set of a {}", gvk.kind), "the owner has no name"));
    }
    Ok(Identity::new(
        apply.set_id.as_deref().unwrap_or_default(),
        owner.as_ref().map(|(gvk, key)| (gvk, *key)),
    ))
}
