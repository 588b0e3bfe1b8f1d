//! Updates a desired object that exists: computes the patch, asks the user's reconciler or patcher if there is one,
//! sends the patch, and falls back to replacing the object if a field is immutable.

use remuda_rest::{Error as RequestError, RawObject, Verb};
use serde_json::Value;

use super::{Executor, after_write::version_of};
use crate::{
    Action, Error, FieldChange, PatchRequest, Patched, Reason, Reconciled, Result, STAGE_ANNOTATION, Update,
    diff::{Difference, Path},
    format::secret,
    json,
    kind::SECRET,
    object_set::dynamic,
    plan::{
        patch::{self, CompareOptions, Comparison, MergeInput, compare, describe, is_reference},
        replace, restart, stages,
    },
    server::{Body, decode, guarded},
    set::Child,
};

/// The result of sending a patch.
enum PatchResult {
    /// The object as it is now stored, or null if a dry run cannot tell.
    Stored(Value),
    /// The child has to be replaced instead.
    Replace(Reason),
}

impl Executor<'_> {
    pub(super) async fn update(&mut self, child: &Child, live: &Value) -> Result<()> {
        let id = &child.id;
        let (action, record) = patch::check_ownership(self.set, child, live)?;
        self.memory.forget_replaced(child.memory_key, Some(json::meta(live, "uid")));
        if self.set.is_dry_run() {
            self.show(child, live)?;
        }
        let desired = self.set.desired(child, Some(live))?;
        let adopts = action == Action::Adopt;
        let input = MergeInput { child, record: record.as_ref(), desired: &desired, live, adopts };
        if stages::annotation_can_wait(self.set, child, self.children, live)
            && self.lacks_only_its_stage(input)
        {
            self.remember(child, &desired, Some(version_of(live)));
            return Ok(());
        }
        let (options, comparison) = self.examine(input).await?;
        let Comparison { patch, differences, dropped, needs_replacement, .. } = &comparison;
        let Some(patch) = patch else {
            let dropped = match self.is_recheck_due(child) {
                true => self.just_dropped(dropped),
                false => self.memory.children.get(&child.memory_key).and_then(|known| known.dropped),
            };
            self.remember(child, &desired, Some(version_of(live))).dropped = dropped;
            return Ok(());
        };
        // Restoring an owner reference that an orphaning delete removed would get the child deleted after all.
        if differences.iter().any(|difference| is_reference(difference) && difference.live.is_none()) {
            self.server.confirm_owner(self.set).await?;
        }
        if let Some(first) = differences.first() {
            self.throttle_repair(child, &desired, Some(&first.path)).await?;
        }

        let mut fields = describe(child, differences);
        let substantial = differences.iter().any(patch::is_substantial);
        if *needs_replacement && self.set.rules_for(child).reconciler.is_none() {
            return self.replace(input, fields, Reason::Immutable(vec!["spec.clusterIP".to_owned()])).await;
        }
        let rules = self.set.rules_for(child);
        if substantial && self.set.is_dry_run() && (rules.reconciler.is_some() || rules.patcher.is_some()) {
            let text = "a dry run does not call its reconciler or patcher, which may replace it or leave it as it is";
            self.warn(child, text.to_owned());
        }
        let verdict =
            if substantial { self.ask_reconciler(input, &fields).await? } else { Reconciled::Patch };
        let sent = match verdict {
            Reconciled::Handled => return self.read_latest(child).await,
            Reconciled::Wait(awaited) => return Err(Error::Pending { object: id.clone(), awaited }),
            Reconciled::Replace => PatchResult::Replace(Reason::Requested),
            Reconciled::Patch => self.send_with_fallbacks(input, &options, patch).await?,
        };
        let stored = match sent {
            PatchResult::Stored(stored) => stored,
            PatchResult::Replace(reason) => return self.replace(input, fields, reason).await,
        };
        if adopts {
            // The previous tool was credited with the defaults too. The server has put those back, so do not report
            // them.
            let is_back =
                |it: &&Difference| it.desired.is_none() && it.path.get(&stored) == it.path.get(live);
            let back: Vec<_> = differences.iter().filter(is_back).map(|it| it.path.to_string()).collect();
            fields.retain(|field| !back.contains(&field.path));
        }
        // The server stores nothing if admission undoes the whole patch.
        if self.set.is_dry_run() || version_of(&stored).1 != version_of(live).1 {
            let restarts_pods = restart::by_patch(child.kind(), live, &stored, &fields);
            self.report(action, id, fields, None).restarts_pods = restarts_pods;
        }
        if self.set.is_dry_run() { Ok(()) } else { self.after_write(child, &desired, stored).await }
    }

    fn lacks_only_its_stage(&self, input: MergeInput<'_>) -> bool {
        let mut unstaged = input.desired.clone();
        json::set_annotation(&mut unstaged, STAGE_ANNOTATION, None);
        let comparison =
            compare(self.set, MergeInput { desired: &unstaged, ..input }, &CompareOptions::default());
        comparison.patch.is_none() && comparison.dropped.is_empty()
    }

    /// Compares the child with the desired object, using dry runs to find the server's defaults and dropped fields.
    async fn examine(&mut self, input: MergeInput<'_>) -> Result<(CompareOptions, Comparison)> {
        let mut options = CompareOptions::default();
        let mut comparison = compare(self.set, input, &options);
        if !comparison.dropped.is_empty() && self.is_recheck_due(input.child) {
            options.resent = self.now_accepted(input, &comparison.dropped).await?;
        }
        if !comparison.possible_defaults.is_empty() {
            options.defaults = self.defaults_among(input, &comparison.possible_defaults).await?;
        }
        if !options.resent.is_empty() || !options.defaults.is_empty() {
            comparison = compare(self.set, input, &options);
        }
        Ok((options, comparison))
    }

    /// The fields among `dropped` that the server would now keep.
    async fn now_accepted(&mut self, input: MergeInput<'_>, dropped: &[Path]) -> Result<Vec<Path>> {
        let all = CompareOptions { resent: dropped.to_vec(), ..CompareOptions::default() };
        let Some(patch) = compare(self.set, input, &all).patch else { return Ok(Vec::new()) };
        let still_dropped = match self.try_patch(input, patch).await? {
            Some(Value::Null) => Vec::new(),
            Some(stored) => patch::alterations(self.set, input.child, input.desired, stored).1,
            None => return Ok(Vec::new()),
        };
        Ok(dropped.iter().filter(|path| !still_dropped.contains(path)).cloned().collect())
    }

    /// The `candidates` that the server puts back unchanged if they are removed, which are therefore defaults.
    async fn defaults_among(&mut self, input: MergeInput<'_>, candidates: &[Path]) -> Result<Vec<Path>> {
        let mut without = input.live.clone();
        candidates.iter().for_each(|path| path.set(&mut without, None));
        let stored =
            self.try_patch(input, json::merge_patch(input.live, &without)).await?.unwrap_or_default();
        Ok(candidates.iter().filter(|path| path.get(&stored) == path.get(input.live)).cloned().collect())
    }

    /// What the server would store for the patch. `None` if it would refuse the patch.
    async fn try_patch(&mut self, input: MergeInput<'_>, patch: Value) -> Result<Option<Value>> {
        match self.probe(input.child, Body::Patch(&guarded(patch, input.live))).await {
            Err(Error::Request(error)) if is_rejection(&error) => Ok(None),
            other => parse(input.child, other?).map(Some),
        }
    }

    /// Whether to check again that the server still drops the fields in the child's `altered` annotation.
    fn is_recheck_due(&self, child: &Child) -> bool {
        let known = self.memory.children.get(&child.memory_key).filter(|known| known.dropped.is_some());
        known.is_none_or(|known| known.is_recheck_due(|| self.has_changed_crd_of(child)))
    }

    /// Sends the patch. If the server finds the result invalid, tries again with simpler patches, down to a plain
    /// merge.
    async fn send_with_fallbacks(
        &mut self,
        input: MergeInput<'_>,
        options: &CompareOptions,
        patch: &Value,
    ) -> Result<PatchResult> {
        // A field that another writer took over may conflict with the desired ones, and a derived field may be
        // immutable.
        let firm = CompareOptions { removes_taken_over: true, ..options.clone() };
        let plain = CompareOptions { keeps_derived: true, ..firm.clone() };
        let mut patch = patch.clone();
        let mut fallbacks = [firm, plain].into_iter();
        let mut denial: Option<RequestError> = None;
        loop {
            let refusal = match self.send(input.child, guarded(patch.clone(), input.live)).await {
                Err(Error::Request(refusal)) if refusal.is_invalid() => refusal,
                other => return other,
            };
            let replaces = replace::should_replace(self.set, input.child, &refusal);
            let mut others = fallbacks.by_ref().filter(|fallback| !fallback.keeps_derived || !replaces);
            let next = others
                .find_map(|fallback| compare(self.set, input, &fallback).patch.filter(|next| *next != patch));
            let Some(next) = next else {
                return match denial {
                    // Admission denied an earlier form of the patch, and that is the cause to report.
                    Some(denial) => Err(denial.into()),
                    None if replaces => Ok(PatchResult::Replace(replace::reason(&refusal))),
                    None => Err(self.explain_refusal(input, refusal).await),
                };
            };
            patch = next;
            denial = denial.or(Some(refusal).filter(|refusal| !replace::is_from_validation(refusal)));
        }
    }

    async fn send(&mut self, child: &Child, patch: Value) -> Result<PatchResult> {
        let Some(patcher) = self.set.rules_for(child).patcher.as_ref().filter(|_| !self.set.is_dry_run())
        else {
            return parse(child, self.submit(child, Body::Patch(&patch)).await?).map(PatchResult::Stored);
        };
        let failed = |cause| Error::Hook { hook: format!("the patcher of {}", child.id), cause };
        match patcher(PatchRequest { object: child.id.clone(), patch }).await {
            Ok(Patched::Done(stored)) => {
                serde_json::to_value(stored).map(PatchResult::Stored).map_err(|error| failed(error.into()))
            }
            Ok(Patched::Replace) => Ok(PatchResult::Replace(Reason::Requested)),
            Err(cause) => {
                Err(cause.downcast::<RequestError>().map_or_else(failed, |error| Error::Request(*error)))
            }
        }
    }

    /// Adds the live object to a dry run's plan.
    fn show(&mut self, child: &Child, live: &Value) -> Result<()> {
        let mut shown = live.clone();
        if child.kind() == SECRET {
            secret::blank(&mut shown);
        }
        let shown = dynamic(&shown, &child.entry.gvk)?;
        // A retry after a conflict shows the same object again, so replace the earlier copy.
        self.outcome.objects.pop_if(|last| last.metadata.uid == shown.metadata.uid);
        self.outcome.objects.push(shown);
        Ok(())
    }

    async fn ask_reconciler(&self, input: MergeInput<'_>, fields: &[FieldChange]) -> Result<Reconciled> {
        let MergeInput { child, record, desired, live, .. } = input;
        let reconciler = self.set.rules_for(child).reconciler.as_ref().filter(|_| !self.set.is_dry_run());
        let Some(reconciler) = reconciler else { return Ok(Reconciled::Patch) };
        let gvk = &child.entry.gvk;
        let recorded = record.and_then(|record| dynamic(record, gvk).ok());
        let (live, desired) = (dynamic(live, gvk)?, dynamic(desired, gvk)?);
        let failed = |cause| Error::Hook { hook: format!("the reconciler of {}", child.id), cause };
        reconciler(Update { live, recorded, desired, fields: fields.to_vec() }).await.map_err(failed)
    }
}

fn parse(child: &Child, stored: Option<RawObject>) -> Result<Value> {
    stored.map_or(Ok(Value::Null), |stored| decode(&stored, Verb::Patch, &child.id.resource))
}

/// Whether validation, admission or RBAC refused the request, so that a retry would not help.
pub(super) fn is_rejection(error: &RequestError) -> bool {
    error.status().is_some_and(|status| matches!(status.code, 400 | 403 | 422))
}
