//! Runs one call of `apply` or of another operation (a *pass*), by calling the steps of this pipeline:
//!
//! ```text
//! options + desired objects -> observe -> plan -> execute -> report
//! ```

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use kube::api::PropagationPolicy;
use remuda_rest::RateLimit;
use tracing::{Instrument, field::Empty};

use crate::{
    Error, Plan, Result,
    execute::{Executor, Outcome, check_contents},
    json,
    kind::{Kinded, NAMESPACE},
    memory::SetMemory,
    object_set::{Entry, are_staged},
    observe::{self, ObservedKind, Search},
    plan::{
        self,
        contents::Contents,
        removal::{self, LiveMember, UndesiredMembers},
    },
    server::Server,
    set::{Child, PassMode, Set},
};

const PASS_BURST: NonZeroU32 = NonZeroU32::MIN.saturating_add(9);
/// When to ask again whether the server has the kind of a child that was added by `with_if_served`.
const SERVED_RECHECK: Duration = Duration::from_secs(60);

/// What a pass does with the set's members.
#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    /// Make the members match these objects.
    Converge(&'a [Entry]),
    /// Leave the members in the cluster, and take them out of the set.
    Release,
}

impl Operation<'_> {
    /// The method of `Apply` that was called.
    fn name(self, mode: PassMode) -> &'static str {
        match (self, mode) {
            (Self::Release, _) => "release",
            (_, PassMode::Apply) => "apply",
            (_, PassMode::DryRun) => "dry_run",
            (_, PassMode::Inspect) => "inspect",
            (_, PassMode::Teardown) => "tear_down",
            (_, PassMode::CleanUp) => "clean_up",
        }
    }
}

/// One call of an operation of `Apply`, for one set.
pub(crate) struct Pass<'a> {
    pub server: Server<'a>,
    pub set: Set<'a>,
}

impl Pass<'_> {
    pub async fn run(self, operation: Operation<'_>) -> Result<Plan> {
        let span = tracing::debug_span!(
            "apply",
            otel.name = operation.name(self.set.mode),
            otel.status_code = Empty,
            set_id = self.set.options.set_id.as_deref(),
            owner = self.set.owner.as_ref().map(|owner| tracing::field::display(&owner.id)),
            changes = Empty,
        );
        let result = self.run_pipeline(operation).instrument(span.clone()).await;
        match &result {
            Ok(plan) => span.record("changes", plan.changes().len() as i64),
            Err(_) => span.record("otel.status_code", "error"),
        };
        result
    }

    async fn run_pipeline(mut self, operation: Operation<'_>) -> Result<Plan> {
        let desires_any = matches!(operation, Operation::Converge([_, ..]));
        let dry_run = self.set.is_dry_run();
        let shared = self.set.shared;
        let set_key = shared.fingerprint(&self.set.identity);
        let lock = shared.recall(set_key, desires_any && !dry_run);
        // The lock is held to the end, so that the passes of one set never overlap.
        let mut memory = lock.lock().await;
        let mut scratch = dry_run.then(|| memory.clone());
        let memory = scratch.as_mut().unwrap_or(&mut memory);

        let mut outcome = Outcome::default();
        // The work is boxed, so that the many passes with nothing to do need not carry its state.
        let result = match operation {
            _ if !desires_any && observe::is_empty_in_caches(&self.set, &memory.locations) => Ok(()),
            Operation::Converge(entries) => Box::pin(self.converge(memory, entries, &mut outcome)).await,
            Operation::Release => Box::pin(self.release(memory, &mut outcome)).await,
        };
        outcome.failures.extend(result.err());
        if !dry_run && !desires_any {
            // Keep the set's memory while members remain for a later pass to find. No pass follows a clean-up that only
            // kept members.
            let keeps_members = self.set.mode == PassMode::Apply && !outcome.done.kept().is_empty();
            if keeps_members || !outcome.done.unready().is_empty() || !outcome.done.unpruned().is_empty() {
                shared.keep(set_key, &lock);
            } else if outcome.failures.is_empty() {
                shared.forget(set_key);
            }
        }
        outcome.into_result(dry_run && !self.set.options.rules.reports_partial_plans)
    }

    async fn converge(
        &mut self,
        memory: &mut SetMemory,
        entries: &[Entry],
        outcome: &mut Outcome,
    ) -> Result<()> {
        let (server, set) = (self.server, &mut self.set);
        let interval = set.options.rules.pass_interval.filter(|_| !set.is_dry_run() && !entries.is_empty());
        if let Some(interval) = interval {
            let limit = memory.limit.get_or_insert_with(|| Arc::new(RateLimit::every(interval, PASS_BURST)));
            limit.acquire().await;
        }
        let (written, unused_hooks) = plan::hooks::select(set, entries);
        let mut kinds = observe::kinds(server, &written).await;
        for (gvk, _) in kinds.extract_if(.., |(gvk, kind)| observe::is_left_out(set, &written, gvk, kind)) {
            // A cache says when its kind appears. Without one, a later pass has to ask.
            if set.options.rules_for(gvk.group_kind()).cache.is_none() {
                outcome.done.waits.recheck_after = Some(SERVED_RECHECK);
            }
        }
        let (mut children, refusals) = plan::children::arrange(set, &written, kinds);
        outcome.failures = refusals;
        if are_staged(&written) {
            // With an object refused, the stages could come out wrong, so write nothing.
            if !outcome.failures.is_empty() {
                return Ok(());
            }
            plan::stages::order(set, &mut children)?;
        }
        observe::owner_and_its_cluster(server, set, &children).await?;
        let set = &self.set;
        let (mut kinds, failures) = self.find_members(memory, &children).await?;
        outcome.failures.extend(failures);

        let mut steps = plan::steps(set, memory, &children, &kinds)?;
        let mut executor = Executor::new(server, set, &children, memory, outcome);
        // As in Helm, post-install hooks run after pruning, because an old member may block what they wait for.
        let (main, last_hooks) = plan::hooks::split_off_last(&children);
        let last_stage = executor.write_stages(main, &mut steps, &kinds).await;

        if !executor.missed_hashes.is_empty() && executor.outcome.failures.is_empty() {
            let (locations, missed_hashes) = (&executor.memory.locations, &executor.missed_hashes);
            let search = Search { server, set, children: &children, locations, missed_hashes };
            (kinds, executor.outcome.failures) = Box::pin(search.run()).await;
        }
        let UndesiredMembers { mut to_delete, kept, with_unwanted_reference, unreadable } = match set.mode {
            PassMode::Inspect | PassMode::Teardown => UndesiredMembers::default(),
            _ => removal::undesired_members(set, entries, &children, &kinds),
        };
        executor.finish_writes(&mut to_delete).await?;
        let is_ready = match last_stage.filter(|_| set.checks_last_stage() || !last_hooks.is_empty()) {
            Some(stage) => Box::pin(executor.check_stage(stage, &kinds)).await,
            None => true,
        };
        if !with_unwanted_reference.is_empty() {
            Box::pin(executor.unreference(with_unwanted_reference)).await;
        }
        // An ordered deletion does not know the stage of a member that it cannot read.
        if !set.deletes_in_order() || unreadable.is_empty() {
            executor.prune(to_delete, &kinds).await;
        }
        if last_stage.is_some() && !last_hooks.is_empty() && executor.may_go_on(is_ready, last_hooks) {
            let last_stage = Box::pin(executor.write_stages(last_hooks, &mut steps, &kinds)).await;
            executor.finish_writes(&mut Vec::new()).await?;
            if let Some(stage) = last_stage.filter(|_| set.checks_last_stage()) {
                Box::pin(executor.check_stage(stage, &kinds)).await;
            }
        }
        executor.report_left_alone(kept, unused_hooks);
        outcome.failures.extend(unreadable);
        Ok(())
    }

    /// Finds the members. Adds any new kind or namespace to search to the owner's `kinds-<hash>` annotation.
    async fn find_members(
        &self,
        memory: &mut SetMemory,
        children: &[Child],
    ) -> Result<(Vec<ObservedKind>, Vec<Error>)> {
        let (server, set) = (self.server, &self.set);
        observe::scan_kinds(server, set, children, memory).await?;
        let annotated_locations =
            set.owner.as_ref().map(|owner| owner.locations(&set.identity)).unwrap_or_default();
        memory.locations.extend(annotated_locations.iter().cloned());
        let search = Search { server, set, children, locations: &memory.locations, missed_hashes: &[] };
        let found = search.run().await;
        let needed = plan::locations(set, children, &found.0);
        if needed.is_subset(&annotated_locations) {
            return Ok(found);
        }
        memory.locations.extend(needed.iter().cloned());
        let annotated_locations = Box::pin(server.annotate_owner(set, &needed)).await?;
        if annotated_locations.is_subset(&memory.locations) {
            return Ok(found);
        }
        // The pass's copy of the owner was old, and the current one lists more locations.
        memory.locations.extend(annotated_locations);
        let search = Search { server, set, children, locations: &memory.locations, missed_hashes: &[] };
        Ok(Box::pin(search.run()).await)
    }

    async fn release(&mut self, memory: &mut SetMemory, outcome: &mut Outcome) -> Result<()> {
        let members = self.all_members(memory).await?;
        Executor::new(self.server, &self.set, &[], memory, outcome).release(members).await
    }

    /// Finds every member, and fails if any kind could not be searched.
    fn all_members<'f>(&'f mut self, memory: &'f mut SetMemory) -> BoxFuture<'f, Result<Vec<LiveMember>>> {
        Box::pin(async move {
            observe::owner_and_its_cluster(self.server, &mut self.set, &[]).await?;
            let (kinds, mut failures) = self.find_members(memory, &[]).await?;
            failures.pop().map_or_else(|| removal::members(&self.set, &kinds), Err)
        })
    }

    /// Lists the members, at a moment when no pass of the set is running.
    pub async fn members(&mut self) -> Result<Vec<LiveMember>> {
        let lock = self.set.shared.recall(self.set.shared.fingerprint(&self.set.identity), false);
        let mut memory = lock.lock().await;
        if observe::is_empty_in_caches(&self.set, &memory.locations) {
            return Ok(Vec::new());
        }
        self.all_members(&mut memory).await
    }

    /// Whether any child would get no owner reference.
    pub async fn has_unreferenced(&self, entries: &[Entry]) -> Result<bool> {
        let (written, _) = plan::hooks::select(&self.set, entries);
        let kinds = observe::kinds(self.server, &written).await;
        let (children, refusals) = plan::children::arrange(&self.set, &written, kinds);
        // A refused child is never created. But a failed discovery request may succeed later, so it is an error.
        let failure = refusals.into_iter().find(|error| error.request().is_some() && !error.is_not_served());
        failure.map_or(Ok(children.iter().any(|child| !child.gets_owner_reference)), Err)
    }

    /// Deletes one object whose owner is gone, unless a clean-up would keep it. Returns whether it was deleted.
    pub async fn purge(mut self, member: LiveMember) -> Result<bool> {
        observe::owner_and_its_cluster(self.server, &mut self.set, &[]).await?;
        let LiveMember { id, live } = &member;
        if !removal::may_delete(&self.set, id, live) {
            return Ok(false);
        }
        if id.kind() == NAMESPACE {
            let members = self.all_members(&mut SetMemory::default()).await?;
            let is_spared = |other: &LiveMember| {
                !json::is_terminating(&other.live) && !removal::may_delete(&self.set, &other.id, &other.live)
            };
            if members.iter().any(|other| removal::contains(id, &other.id) && is_spared(other)) {
                return Ok(false);
            }
        }
        let contents = Contents::new(&self.set, &member, Some(&[]), []);
        if plan::contents::needs_check(&self.set, id)
            && check_contents(self.server, &contents).await?.is_some()
        {
            return Ok(false);
        }
        self.server.delete(id, live, PropagationPolicy::Background).await
    }
}
