//! One pass over a set: settle the children, find the members, create and update, and prune last.
//!
//! A dry run takes the same steps, with the server told to store nothing.

mod child;
mod compare;
mod converge;
mod coverage;
mod create;
mod make_room;
mod own_rights;
mod ownership;
mod prune;
mod replace;
mod requests;
mod settled;
mod submit;
mod survey;
mod sweep;
mod update;

use std::{
    num::NonZeroU32,
    sync::{Arc, OnceLock},
};

use foldhash::HashSet;
use parking_lot::Mutex;
use remuda_rest::RateLimit;
pub(crate) use requests::fetch;
use tokio::time::Instant;

use crate::{
    Action, Apply, Change, Error, FieldChange, ObjectId, ObjectSet, Plan, Report, Result, Warning,
    identity::Identity,
    kind::{CRD, Kinded},
    memory::SetMemory,
    object_set::Entry,
    owner::Owner,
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
    /// The slots of the children that lack only room, each with the server's refusal.
    blocked: Vec<(u64, remuda_rest::Error)>,
    /// The members that would have been pruned, had nothing failed.
    unpruned: Vec<ObjectId>,
    warnings: Mutex<Vec<Warning>>,
    /// The desired CRDs.
    crds: Vec<Entry>,
    /// When the server was first found to be behind one of them.
    lagging_since: OnceLock<Instant>,
    /// A member turned up that the survey had not found.
    missed_a_member: bool,
    /// The hashes of those.
    missed_hashes: Vec<String>,
    /// The pass is about an owner that is being deleted or is gone.
    cleans_up: bool,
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
            blocked: Vec::new(),
            unpruned: Vec::new(),
            warnings: Mutex::default(),
            crds: Vec::new(),
            lagging_since: OnceLock::new(),
            missed_a_member: false,
            missed_hashes: Vec::new(),
            cleans_up: false,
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
        pass.cleans_up = matches!(goal, Goal::CleanUp | Goal::Release);

        // The steps are boxed, so that the many passes with nothing to do need not carry their state.
        let result = match goal {
            _ if entries.is_empty() && pass.is_plainly_empty() => Ok(()),
            Goal::Release => Box::pin(pass.release()).await,
            _ => Box::pin(pass.reconcile(entries)).await,
        };
        pass.failures.extend(result.err());
        if !dry_run && entries.is_empty() && pass.failures.is_empty() {
            all_sets.forget(slot);
        }
        pass.finish()
    }

    async fn reconcile(&mut self, entries: &[Entry]) -> Result<()> {
        if let Some(interval) =
            self.apply.rules.pass_interval.filter(|_| !self.dry_run && !entries.is_empty())
        {
            let limit =
                self.memory.limit.get_or_insert_with(|| Arc::new(RateLimit::every(interval, PASS_BURST)));
            limit.acquire().await;
        }
        let children = self.children(entries).await;
        self.complete_owner(&children).await?;
        self.crds =
            children.iter().filter(|child| child.kind() == CRD).map(|child| child.entry.clone()).collect();
        let mut kinds = self.survey(&children).await?;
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
                self.file(child, result);
            }
            if self.has_lost_owner() {
                break;
            }
            rest = if new.is_empty() { others } else { later };
        }
        if self.missed_a_member && self.failures.is_empty() {
            kinds = Box::pin(self.survey(&children)).await?;
        }
        if !self.blocked.is_empty() {
            let result = Box::pin(self.make_room(&children, &kinds)).await;
            self.failures.extend(result.err());
        }
        let slots: HashSet<_> = children.iter().map(|child| child.slot).collect();
        self.memory.children.retain(|slot, _| slots.contains(slot));

        self.take_back_if_ownerless().await?;
        match self.failures.iter().all(Error::is_conflict) {
            true if self.failures.is_empty() => self.prune(&children, &kinds).await,
            // The retry is at hand.
            true => {}
            false => self.unpruned = self.due_to_go(entries, &children, &kinds),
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
        let Self { mut failures, mut outcome, unpruned, dry_run, .. } = self;
        outcome.warnings = self.warnings.into_inner();
        if failures.is_empty() {
            return Ok(outcome);
        }
        let Plan { changes, warnings, .. } = if dry_run { Plan::default() } else { outcome };
        let done = Report { changes, warnings, unpruned };
        match failures.len() {
            1 if done == Report::default() => Err(failures.remove(0)),
            _ => Err(Error::Incomplete { failures, done }),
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
    let id = apply.set_id.as_deref().unwrap_or_default();
    let set = Identity::new(id, owner.as_ref().map(|(gvk, key)| (gvk, *key)));
    Ok(set.formerly(apply.rules.former_ids.clone()))
}
