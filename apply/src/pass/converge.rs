//! Brings one child to its desired state.

use std::time::Duration;

use remuda_rest::{Error as RequestError, Verb};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    MOST_ATTEMPTS, Pass,
    child::{Child, crd_name},
    compare::{Comparison, describe, is_mark, is_reference},
    create::Prepared,
    requests::{decode, guarded, json_of},
    settled::version_of,
    survey::Found,
};
use crate::{
    ALTERED_ANNOTATION, Action, Adoption, Error, Membership, PatchRequest, Patched, Reconciled, Result,
    Update,
    altered::Altered,
    fight::{self, Fight},
    identity::Standing,
    json,
    kind::{CRD, Kinded, NAMESPACE, SECRET},
    merge::Path,
    object_set::dynamic,
    record, secret,
};

/// How long a pass waits for a CRD that it created to be served.
const CRD_PATIENCE: Duration = Duration::from_secs(10);

impl Pass<'_> {
    pub(super) async fn converge(&mut self, child: &Child, kind: &Found) -> Result<()> {
        let known = kind.get(&child.id.key)?;
        if let Some(known) = known.as_ref().filter(|_| !self.dry_run)
            && self.is_settled(child, (known.uid(), known.resource_version()))
        {
            return Ok(());
        }
        Box::pin(async {
            if child.awaits_crd && self.dry_run {
                let action = if known.is_some() { Action::Update } else { Action::Create };
                self.note(action, &child.id, Vec::new());
                return Ok(());
            }
            if child.awaits_crd {
                self.await_crd(child).await?;
            }
            let lister = self.apply.lister_namespace.as_deref();
            let unsearched =
                lister.zip(child.id.key.namespace()).is_some_and(|(lister, ours)| lister != ours);
            let live = match known {
                Some(known) if kind.resource.api().version == child.id.resource.api().version => {
                    let json = json_of(&kind.resource, &*known)?;
                    if self.settles_at_a_glance(child, &json) {
                        return Ok(());
                    }
                    Some(decode(&json, Verb::Get, &kind.resource)?)
                }
                None if !unsearched || kind.is_cached(&child.id.key) => None,
                _ => self.fetch(&child.id).await?,
            };
            self.write(child, live, None).await
        })
        .await
    }

    /// Creates or updates. If the server shows that `live` was out of date, reads it and starts again.
    pub(super) async fn write(
        &mut self,
        child: &Child,
        mut live: Option<Value>,
        mut prepared: Option<Prepared>,
    ) -> Result<()> {
        let mut attempts = 1..MOST_ATTEMPTS;
        loop {
            let result = match &live {
                Some(live) => self.update(child, live).await,
                None => self.create(child, prepared.take()).await,
            };
            let stale = |error: &RequestError| {
                error.is_conflict() || error.is_already_exists() || live.is_some() && error.is_not_found()
            };
            match result {
                Err(Error::Request(error)) if stale(&error) && attempts.next().is_some() => {}
                other => return other,
            }
            live = self.fetch(&child.id).await?;
        }
    }

    /// Whether a dry run failed only for want of a namespace or a change of CRD that is in the plan.
    pub(super) fn lacks_planned_home(&self, child: &Child, error: &RequestError) -> bool {
        self.dry_run
            && self.outcome.changes.iter().any(|change| match change.object.resource.group_kind() {
                NAMESPACE => {
                    error.is_not_found() && Some(change.object.key.name()) == child.id.key.namespace()
                }
                CRD => error.is_invalid() && change.object.key.name() == crd_name(&child.id.resource),
                _ => false,
            })
    }

    async fn update(&mut self, child: &Child, live: &Value) -> Result<()> {
        let id = &child.id;
        let record = record::read(live);
        let (action, record) = match (self.set.standing(id, live, record.as_ref()), self.apply.rules.adoption)
        {
            (Standing::Member | Standing::Lapsed, _) => (Action::Update, record),
            (Standing::Stranger, Adoption::Never) => return Err(Error::NotAdopted(id.clone())),
            (Standing::Stranger, _) => (Action::Adopt, None),
            (Standing::OtherSet, Adoption::Any) => (Action::Adopt, record),
            (Standing::OtherSet, _) => {
                return Err(Error::OtherSet {
                    object: id.clone(),
                    set: Membership::of_tree(live).map(Box::new),
                });
            }
        };
        if json::is_terminating(live) {
            return Err(Error::Pending { object: id.clone(), awaited: "the deletion of the old object" });
        }
        if self.dry_run {
            self.show(child, live)?;
        }
        let desired = self.desired(child, Some(live))?;
        let Comparison { patch, differences } = self.compare(child, &desired, live, record.as_ref());
        let Some(patch) = patch.map(|patch| guarded(patch, live)) else {
            self.remember(child, &desired, Some(version_of(live)));
            return Ok(());
        };
        // Putting back a reference that an orphaning delete removed would get the child deleted after all.
        if differences.iter().any(|difference| is_reference(difference) && difference.live.is_none()) {
            self.confirm_owner().await?;
        }
        if let Some(first) = differences.first() {
            self.hold_back(child, &desired, Some(&first.path)).await?;
        }

        let fields = describe(child, &differences);
        let substantial =
            differences.iter().any(|difference| !is_mark(difference) && !is_reference(difference));
        let verdict = match substantial {
            true => self.ask_reconciler(child, &desired, live, record.as_ref()).await?,
            false => Reconciled::Patch,
        };
        let stored = match verdict {
            Reconciled::Handled => return Ok(()),
            Reconciled::Replace => None,
            Reconciled::Patch => match self.send(child, patch).await {
                Err(Error::Request(error)) if self.lacks_planned_home(child, &error) => Some(Value::Null),
                Err(Error::Request(error)) if self.calls_for_replacement(child, &error) => None,
                other => other?,
            },
        };
        let Some(stored) = stored else { return self.replace(child, &desired, live, fields).await };
        // The server stores nothing if admission undoes the whole patch.
        if self.dry_run || json::meta(&stored, "resourceVersion") != json::meta(live, "resourceVersion") {
            self.note(action, id, fields);
        }
        self.wrote(child, &desired, stored).await
    }

    fn show(&mut self, child: &Child, live: &Value) -> Result<()> {
        let mut shown = live.clone();
        if child.kind() == SECRET {
            secret::blank(&mut shown);
        }
        let shown = dynamic(&shown, &child.entry.gvk)?;
        // After a conflict, the same object comes by again.
        self.outcome.objects.pop_if(|last| last.metadata.uid == shown.metadata.uid);
        self.outcome.objects.push(shown);
        Ok(())
    }

    async fn ask_reconciler(
        &self,
        child: &Child,
        desired: &Value,
        live: &Value,
        record: Option<&Value>,
    ) -> Result<Reconciled> {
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

    /// Patches, and returns the stored object. `None` if a patcher asks for a replacement.
    async fn send(&self, child: &Child, patch: Value) -> Result<Option<Value>> {
        let Some(patcher) = self.apply.rules_for(child.kind()).patcher.as_ref().filter(|_| !self.dry_run)
        else {
            return self.patch(&child.id, &patch).await.map(Some);
        };
        let failed = |cause| Error::Hook { hook: format!("the patcher of {}", child.id), cause };
        match patcher(PatchRequest { object: child.id.clone(), patch }).await {
            Ok(Patched::Done(stored)) => {
                serde_json::to_value(stored).map(Some).map_err(|error| failed(error.into()))
            }
            Ok(Patched::Replace) => Ok(None),
            Err(cause) => {
                Err(cause.downcast::<RequestError>().map_or_else(failed, |error| Error::Request(*error)))
            }
        }
    }

    /// Follows up a write. If the server stored something else than we sent, notes that on the child.
    pub(super) async fn wrote(&mut self, child: &Child, desired: &Value, stored: Value) -> Result<()> {
        if self.dry_run {
            return Ok(());
        }
        self.remember_write(child, desired, version_of(&stored));
        let (noted, uid) = (Altered::read(&stored), json::meta(&stored, "uid").to_owned());
        let version = json::meta(&stored, "resourceVersion").to_owned();
        let altered = self.alterations(child, desired, stored);
        if noted.includes(&altered) {
            return Ok(());
        }
        tracing::info!(object = %child.id, fields = ?altered.paths(), "the server changed or dropped desired fields");
        self.remember(child, desired, None);
        let note = |guard: &str, value: &str| json!({"metadata": {guard: value, "annotations": {ALTERED_ANNOTATION: altered.text()}}});
        match self.patch(&child.id, &note("resourceVersion", &version)).await {
            Ok(stored) => drop(self.remember(child, desired, Some(version_of(&stored)))),
            // The note still holds, but what the other writer changed is for the next pass to compare.
            Err(error) if error.is_conflict() => drop(self.patch(&child.id, &note("uid", &uid)).await?),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Fails if this write would undo another writer's once too often. No `path` means that the child is gone.
    pub(super) async fn hold_back(
        &mut self,
        child: &Child,
        desired: &Value,
        path: Option<&Path>,
    ) -> Result<()> {
        let all_sets = &self.apply.shared.memory;
        let repair =
            self.memory.children.get_mut(&child.slot).filter(|memo| memo.desired == all_sets.digest(desired));
        let Some(wait) =
            repair.and_then(|memo| memo.fight.get_or_insert_with(|| Box::new(Fight::new())).wait())
        else {
            return Ok(());
        };
        let Some(path) = path else {
            let field = "the existence".to_owned();
            return Err(Error::Fight { object: child.id.clone(), field, manager: None, wait });
        };
        // A cache may not keep managedFields.
        let live = self.fetch(&child.id).await.ok().flatten();
        let manager = live.and_then(|live| fight::rival(&live, path, self.apply.field_manager().as_deref()));
        Err(Error::Fight { object: child.id.clone(), field: path.to_string(), manager, wait })
    }

    async fn await_crd(&self, child: &Child) -> Result<()> {
        let name = crd_name(&child.id.resource);
        let just_written = self.outcome.changes.iter().any(|change| change.object.key.name() == name);
        let waited_in_vain = self.failures.iter().any(Error::is_pending);
        let deadline =
            Instant::now() + if just_written && !waited_in_vain { CRD_PATIENCE } else { Duration::ZERO };
        loop {
            match self.apply.rest().resolve(&child.entry.gvk).await {
                Err(error) if error.is_not_served() && Instant::now() < deadline => {}
                Err(error) if error.is_not_served() => {
                    return Err(Error::Pending {
                        object: child.id.clone(),
                        awaited: "its CRD to be established",
                    });
                }
                other => return Ok(other.map(drop)?),
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
}
