//! Sends the writes and deletes that the planner chose, and collects the changes and failures for the report.
//!
//! A failure on one object does not stop the others, with one exception: a new webhook is then not created, since it
//! could block the retry. A dry run takes the same steps, with the server's dry-run flag.

mod after_write;
mod claims;
mod contents;
mod create;
mod dry_run_create;
mod inputs;
mod prune;
mod remove;
mod replace;
mod stages;
mod submit;
mod update;

pub(crate) use contents::check_contents;
use foldhash::HashMap;
use kube::api::DynamicObject;
use remuda_rest::{Error as RequestError, Verb};
use serde_json::Value;
use tokio::time::Instant;

use self::{create::Prepared, stages::LatestState};
use crate::{
    Action, Change, Error, FieldChange, HASH_LABEL, ObjectId, Plan, Reason, Report, Result, json,
    kind::{intercepts_requests, is_built_in},
    memory::SetMemory,
    observe::ObservedKind,
    plan::{Step, capacity},
    server::{RETRIES, Server, decode},
    set::{Availability, Child, Set},
};

/// What a pass did, or in a dry run would do.
#[derive(Default)]
pub(crate) struct Outcome {
    pub done: Report,
    /// In a dry run, the desired objects that exist.
    objects: Vec<DynamicObject>,
    pub failures: Vec<Error>,
}

impl Outcome {
    /// An error lists the changes that were made, so that of a dry run usually `hides_changes`.
    pub fn into_result(self, hides_changes: bool) -> Result<Plan> {
        let Self { mut done, objects, mut failures } = self;
        if failures.is_empty() {
            return Ok(Plan { report: done, objects });
        }
        done.waits.uncached.clear();
        done.waits.recheck_after = None;
        let mut done = if hides_changes { Report { waits: done.waits, ..Report::default() } } else { done };
        // A single failure is returned as it is if the report is empty. Members that the user asked to keep do not
        // count.
        done.waits.kept.retain(|kept| kept.reason.needs_attention());
        match failures.len() {
            1 if done == Report::default() => Err(failures.remove(0)),
            _ => Err(Error::Incomplete { failures, done }),
        }
    }
}

/// The state of one pass while it writes. Each file of this module adds the methods for one task.
pub(crate) struct Executor<'a> {
    server: Server<'a>,
    set: &'a Set<'a>,
    children: &'a [Child],
    pub memory: &'a mut SetMemory,
    pub outcome: &'a mut Outcome,
    /// The hash labels of members that a write ran into, although the search had not found them.
    pub missed_hashes: Vec<String>,
    /// The children that this pass created without an owner reference.
    created_without_reference: Vec<&'a Child>,
    /// The children that were refused for lack of a port, an address or quota, each with the server's refusal.
    blocked: Vec<(&'a Child, Error)>,
    /// The webhooks and the like whose creation is put off until the earlier failures are resolved.
    interceptors: Vec<&'a Child>,
    /// When the server was first found to be using an old schema of one of the set's CRDs.
    lagging_since: Option<Instant>,
    /// The latest state of each child, by its `memory_key`. `None` if the pass checks no readiness.
    latest: Option<HashMap<u64, LatestState>>,
    /// A stage has been held back.
    is_holding: bool,
}

impl<'a> Executor<'a> {
    pub fn new(
        server: Server<'a>,
        set: &'a Set<'a>,
        children: &'a [Child],
        memory: &'a mut SetMemory,
        outcome: &'a mut Outcome,
    ) -> Self {
        let has_stages = children.iter().any(|child| child.stage != children[0].stage);
        Self {
            server,
            set,
            children,
            memory,
            outcome,
            missed_hashes: Vec::new(),
            created_without_reference: Vec::new(),
            blocked: Vec::new(),
            interceptors: Vec::new(),
            lagging_since: None,
            latest: (has_stages || set.checks_last_stage()).then(HashMap::default),
            is_holding: false,
        }
    }

    async fn write_all(&mut self, steps: Vec<(&'a Child, Step)>, kinds: &[ObservedKind]) {
        let mut steps = steps.into_iter();
        let mut prepared = Vec::new();
        // A built-in object that failed may be part of a webhook's backend.
        let mut lacks_built_in = false;
        loop {
            if prepared.is_empty() {
                prepared = create::prepare_batch(self.set, steps.as_slice());
            }
            let Some((child, step)) = steps.next() else { return };
            let step = match step {
                Step::AfterInputs => Box::pin(self.step_after_inputs(child, kinds)).await,
                step => Some(step),
            };
            let Some(step) = step else { continue };
            let result = match step {
                Step::Remember(remembered) => {
                    self.memory.remember(child.memory_key, remembered);
                    continue;
                }
                Step::Create if lacks_built_in && intercepts_requests(child.kind()) => {
                    prepared.pop();
                    self.set_latest(child, || LatestState::Unwritten);
                    self.interceptors.push(child);
                    continue;
                }
                // Boxed, so that the many passes with nothing to write need not carry the state of a write.
                step => Box::pin(self.run_step(child, step, prepared.pop().flatten())).await,
            };
            let Err(error) = result else { continue };
            self.set_latest(child, || LatestState::Unwritten);
            lacks_built_in |= is_built_in(child.kind().0) && !intercepts_requests(child.kind());
            match error {
                _ if capacity::lacks_capacity(&error) => self.blocked.push((child, error)),
                // The CRD has just been deleted. The next pass leaves the child out.
                _ if child.entry.options.is_optional && error.request().is_some_and(is_crd_deleted) => {
                    let awaited = "the deletion of its CRD";
                    self.outcome.failures.push(Error::Pending { object: child.id.clone(), awaited });
                }
                // With the owner gone, the remaining writes are pointless.
                Error::OwnerGone(_) => return self.outcome.failures.push(error),
                _ => self.outcome.failures.push(error),
            }
        }
    }

    async fn run_step(&mut self, child: &'a Child, step: Step, prepared: Option<Prepared>) -> Result<()> {
        if child.availability != Availability::Served && self.set.is_dry_run() {
            let exists = matches!(step, Step::Update(_) | Step::Read { exists: true });
            self.report(if exists { Action::Update } else { Action::Create }, &child.id, Vec::new(), None);
            return Ok(());
        } else if child.availability == Availability::AfterCrd {
            self.await_crd(child).await?;
        }
        let live = match step {
            Step::Remember(_) | Step::AfterInputs => return Ok(()),
            Step::Fail(error) => return Err(error),
            Step::Create => None,
            Step::Update(live) => Some(decode(&live, Verb::Get, &child.id.resource)?),
            Step::Read { .. } => self.server.fetch(&child.id).await?,
        };
        self.write(child, live, prepared).await
    }

    /// Creates or updates a child. If the server shows that `live` was out of date, reads the child and tries again.
    async fn write(
        &mut self,
        child: &'a Child,
        mut live: Option<Value>,
        mut prepared: Option<Prepared>,
    ) -> Result<()> {
        let mut retries = RETRIES;
        loop {
            let result = match &live {
                Some(live) => {
                    self.set_latest(child, || LatestState::Known(Some(live.clone())));
                    Box::pin(self.update(child, live)).await
                }
                None => self.create(child, prepared.take()).await,
            };
            let was_known = live.is_some();
            let is_stale = |error: &RequestError| {
                error.is_conflict() || error.is_already_exists() || was_known && error.is_not_found()
            };
            match result {
                Err(Error::Request(error)) if is_stale(&error) && retries.next().is_some() => {}
                other => return other,
            }
            live = self.server.fetch(&child.id).await?;
            let missed = live.as_ref().filter(|live| !was_known && self.set.has_member(&child.id, live));
            self.missed_hashes
                .extend(missed.and_then(|live| json::label(live, HASH_LABEL)).map(str::to_owned));
        }
    }

    fn report(
        &mut self,
        action: Action,
        id: &ObjectId,
        fields: Vec<FieldChange>,
        reason: Option<Reason>,
    ) -> &mut Change {
        if !self.set.is_dry_run() {
            tracing::debug!(%action, object = %id, "applied");
        }
        self.outcome.done.changes.push_mut(Change {
            action,
            object: id.clone(),
            fields,
            reason,
            restarts_pods: false,
        })
    }
}

fn is_crd_deleted(error: &RequestError) -> bool {
    error.is_not_served() || error.is_crd_terminating()
}
