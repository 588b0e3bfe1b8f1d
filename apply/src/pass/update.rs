//! Updates a child that exists.

use std::time::Duration;

use remuda_rest::{Error as RequestError, Verb};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Pass,
    child::Child,
    compare::{Approach, Comparison, Forms, describe, is_mark, is_reference},
    requests::{decode, guarded},
    settled::version_of,
    submit::Body,
};
use crate::{
    Action, Adoption, Error, Membership, PatchRequest, Patched, Reconciled, Result, Update,
    identity::Standing, json, kind::SECRET, merge::Path, object_set::dynamic, record, secret,
};

/// How long a field that the server drops is left alone, before the server is asked again.
const DROPPED_RECHECK: Duration = Duration::from_secs(600);

/// How the server took a patch.
enum Sent {
    /// The object as it is now stored, or null if a dry run cannot tell.
    Stored(Value),
    NeedsReplacement,
}

impl Pass<'_> {
    pub(super) async fn update(&mut self, child: &Child, live: &Value) -> Result<()> {
        let id = &child.id;
        let (action, record) = self.claim(child, live)?;
        if json::is_terminating(live) {
            return Err(Error::Pending { object: id.clone(), awaited: "the deletion of the old object" });
        }
        if self.dry_run {
            self.show(child, live)?;
        }
        let desired = self.desired(child, Some(live))?;
        let forms = Forms { child, record: record.as_ref(), desired: &desired, live };
        let (approach, comparison) = self.examine(forms).await?;
        let Comparison { patch, differences, dropped, needs_replacement, .. } = &comparison;
        let Some(patch) = patch else {
            let recheck = self.next_recheck(child).filter(|_| !dropped.is_empty());
            self.remember(child, &desired, Some(version_of(live))).recheck = recheck;
            return Ok(());
        };
        // Putting back a reference that an orphaning delete removed would get the child deleted after all.
        if differences.iter().any(|difference| is_reference(difference) && difference.live.is_none()) {
            self.confirm_owner().await?;
        }
        if let Some(first) = differences.first() {
            self.hold_back(child, &desired, Some(&first.path)).await?;
        }

        let fields = describe(child, differences);
        let substantial =
            differences.iter().any(|difference| !is_mark(difference) && !is_reference(difference));
        let has_reconciler = self.apply.rules_for(child.kind()).reconciler.is_some();
        let verdict = match substantial {
            _ if *needs_replacement && !has_reconciler => Reconciled::Replace,
            true => self.ask_reconciler(forms).await?,
            false => Reconciled::Patch,
        };
        let sent = match verdict {
            Reconciled::Handled => return Ok(()),
            Reconciled::Replace => Sent::NeedsReplacement,
            Reconciled::Patch => self.send_or_retreat(forms, &approach, patch).await?,
        };
        let Sent::Stored(stored) = sent else { return self.replace(child, &desired, live, fields).await };
        // The server stores nothing if admission undoes the whole patch.
        if self.dry_run || json::meta(&stored, "resourceVersion") != json::meta(live, "resourceVersion") {
            self.note(action, id, fields);
        }
        self.wrote(child, &desired, stored).await
    }

    /// Whether the set may write `live`, and the record to go by.
    fn claim(&self, child: &Child, live: &Value) -> Result<(Action, Option<Value>)> {
        let id = &child.id;
        let record = record::read(live);
        match (self.set.standing(id, live, record.as_ref()), self.apply.rules.adoption) {
            (Standing::Member | Standing::Lapsed, _) => Ok((Action::Update, record)),
            (Standing::Stranger, Adoption::Never) => Err(Error::NotAdopted(id.clone())),
            (Standing::Stranger, _) => Ok((Action::Adopt, None)),
            (Standing::OtherSet, Adoption::Any) => Ok((Action::Adopt, record)),
            (Standing::OtherSet, _) => {
                Err(Error::OtherSet { object: id.clone(), set: Membership::of_tree(live).map(Box::new) })
            }
        }
    }

    /// Compares, and asks the server by dry runs what only it can know.
    async fn examine(&self, forms: Forms<'_>) -> Result<(Approach, Comparison)> {
        let mut approach = Approach::default();
        let mut comparison = self.compare(forms, &approach);
        if !comparison.dropped.is_empty() && self.is_recheck_due(forms.child) {
            approach.resent = self.now_accepted(forms, &comparison.dropped).await?;
        }
        if !comparison.possible_defaults.is_empty() {
            approach.defaults = self.defaults_among(forms, &comparison.possible_defaults).await?;
        }
        if !approach.resent.is_empty() || !approach.defaults.is_empty() {
            comparison = self.compare(forms, &approach);
        }
        Ok((approach, comparison))
    }

    /// Which of the fields that the server once dropped it would now keep.
    async fn now_accepted(&self, forms: Forms<'_>, dropped: &[Path]) -> Result<Vec<Path>> {
        let all = Approach { resent: dropped.to_vec(), ..Approach::default() };
        let Some(patch) = self.compare(forms, &all).patch else { return Ok(Vec::new()) };
        let still_dropped = match self.try_patch(forms, patch).await? {
            Some(Value::Null) => Vec::new(),
            Some(stored) => self.alterations(forms.child, forms.desired, stored).1,
            None => return Ok(Vec::new()),
        };
        Ok(dropped.iter().filter(|path| !still_dropped.contains(path)).cloned().collect())
    }

    /// Which of these fields the server puts back as they are, if they are removed.
    async fn defaults_among(&self, forms: Forms<'_>, candidates: &[Path]) -> Result<Vec<Path>> {
        let mut without = forms.live.clone();
        candidates.iter().for_each(|path| path.set(&mut without, None));
        let stored =
            self.try_patch(forms, json::merge_patch(forms.live, &without)).await?.unwrap_or_default();
        Ok(candidates.iter().filter(|path| path.get(&stored) == path.get(forms.live)).cloned().collect())
    }

    /// What the server would store. `None` if it would refuse.
    async fn try_patch(&self, forms: Forms<'_>, patch: Value) -> Result<Option<Value>> {
        match self.patch_child(forms.child, &guarded(patch, forms.live), true).await {
            Err(Error::Request(error)) if is_rejection(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    async fn patch_child(&self, child: &Child, patch: &Value, dry_run: bool) -> Result<Value> {
        let stored = self.submit(child, Body::Patch(patch), dry_run).await?;
        stored.map_or(Ok(Value::Null), |stored| decode(&stored, Verb::Patch, &child.id.resource))
    }

    fn is_recheck_due(&self, child: &Child) -> bool {
        let due = self.memory.children.get(&child.slot).and_then(|memo| memo.recheck);
        due.is_none_or(|due| due <= Instant::now()) || self.has_changed_crd_of(child)
    }

    /// When to ask again about a child's dropped fields, given that the server has been asked if that was due.
    fn next_recheck(&self, child: &Child) -> Option<Instant> {
        let due = self.memory.children.get(&child.slot).and_then(|memo| memo.recheck);
        due.filter(|due| *due > Instant::now()).or_else(|| Some(recheck_from_now()))
    }

    /// Sends the patch. If the server finds the result invalid, gives up what the patch does beyond a plain merge.
    async fn send_or_retreat(&self, forms: Forms<'_>, approach: &Approach, patch: &Value) -> Result<Sent> {
        // What another writer took over may clash with what is now desired, and what is derived anew may be immutable.
        let firm = Approach { yields: false, ..approach.clone() };
        let plain = Approach { refreshes: false, ..firm.clone() };
        let mut patch = patch.clone();
        let mut retreats = [firm, plain].into_iter();
        loop {
            let refusal = match self.send(forms.child, guarded(patch.clone(), forms.live)).await {
                Err(Error::Request(refusal)) if refusal.is_invalid() => refusal,
                other => return other,
            };
            let replaces = self.calls_for_replacement(forms.child, &refusal);
            let mut others = retreats.by_ref().filter(|retreat| retreat.refreshes || !replaces);
            match others.find_map(|retreat| self.compare(forms, &retreat).patch.filter(|next| *next != patch))
            {
                Some(next) => patch = next,
                None if replaces => return Ok(Sent::NeedsReplacement),
                None => return Err(self.explain_refusal(forms, refusal).await),
            }
        }
    }

    async fn send(&self, child: &Child, patch: Value) -> Result<Sent> {
        let Some(patcher) = self.apply.rules_for(child.kind()).patcher.as_ref().filter(|_| !self.dry_run)
        else {
            return self.patch_child(child, &patch, self.dry_run).await.map(Sent::Stored);
        };
        let failed = |cause| Error::Hook { hook: format!("the patcher of {}", child.id), cause };
        match patcher(PatchRequest { object: child.id.clone(), patch }).await {
            Ok(Patched::Done(stored)) => {
                serde_json::to_value(stored).map(Sent::Stored).map_err(|error| failed(error.into()))
            }
            Ok(Patched::Replace) => Ok(Sent::NeedsReplacement),
            Err(cause) => {
                Err(cause.downcast::<RequestError>().map_or_else(failed, |error| Error::Request(*error)))
            }
        }
    }

    fn show(&mut self, child: &Child, live: &Value) -> Result<()> {
        let mut shown = live.clone();
        if child.kind() == SECRET {
            secret::blank(&mut shown);
        }
        let shown = dynamic(&shown, &child.entry.gvk)?;
        // After a conflict, the same object comes by again.
        self.outcome.objects.retain(|known| known.metadata.uid != shown.metadata.uid);
        self.outcome.objects.push(shown);
        Ok(())
    }

    async fn ask_reconciler(&self, forms: Forms<'_>) -> Result<Reconciled> {
        let Forms { child, record, desired, live } = forms;
        let Some(reconciler) =
            self.apply.rules_for(child.kind()).reconciler.as_ref().filter(|_| !self.dry_run)
        else {
            return Ok(Reconciled::Patch);
        };
        let gvk = &child.entry.gvk;
        let recorded = record.and_then(|record| dynamic(record, gvk).ok());
        let update = Update { live: dynamic(live, gvk)?, recorded, desired: dynamic(desired, gvk)? };
        reconciler(update)
            .await
            .map_err(|cause| Error::Hook { hook: format!("the reconciler of {}", child.id), cause })
    }

    /// Follows up a write. If the server stored something else than we sent, notes that on the child.
    pub(super) async fn wrote(&mut self, child: &Child, desired: &Value, stored: Value) -> Result<()> {
        if self.dry_run {
            return Ok(());
        }
        self.remember_write(child, desired, version_of(&stored));
        let noted = crate::altered::Altered::read(&stored);
        let uid = json::meta(&stored, "uid").to_owned();
        let version = json::meta(&stored, "resourceVersion").to_owned();
        let (altered, dropped) = self.alterations(child, desired, stored);
        if let Some(memo) = self.memory.children.get_mut(&child.slot) {
            memo.recheck = (!dropped.is_empty()).then(recheck_from_now);
        }
        if noted.includes(&altered) {
            return Ok(());
        }
        tracing::info!(object = %child.id, fields = ?altered.paths(), "the server changed or dropped desired fields");
        self.remember(child, desired, None);
        let note = |guard: &str, value: &str| json!({"metadata": {guard: value, "annotations": {crate::ALTERED_ANNOTATION: altered.text()}}});
        match self.patch(&child.id, &note("resourceVersion", &version)).await {
            Ok(stored) => drop(self.remember(child, desired, Some(version_of(&stored)))),
            // The note still holds, but what the other writer changed is for the next pass to compare.
            Err(error) if error.is_conflict() => drop(self.patch(&child.id, &note("uid", &uid)).await?),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

fn recheck_from_now() -> Instant {
    Instant::now() + DROPPED_RECHECK
}

/// Whether validation, admission or RBAC turned the request down, so that it would fare no better later.
fn is_rejection(error: &RequestError) -> bool {
    error.status().is_some_and(|status| matches!(status.code, 400 | 403 | 422))
}
