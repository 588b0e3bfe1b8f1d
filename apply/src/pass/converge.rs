//! Brings one child to its desired state.

use remuda_rest::{Error as RequestError, Verb};
use serde_json::Value;

use super::{
    MOST_ATTEMPTS, Pass,
    child::Child,
    create::Prepared,
    requests::{decode, json_of},
    survey::Found,
};
use crate::{
    Action, Error, HASH_LABEL, Result, fight::Fight, identity::Standing, json, managers::Managers,
    merge::Path, record,
};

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
            let was_unknown = live.is_none();
            live = self.fetch(&child.id).await?;
            if let Some(live) = live.as_ref().filter(|_| was_unknown) {
                self.notice_missed(child, live);
            }
        }
    }

    /// Notes a member that the survey did not find. Others may be hidden in the same way.
    fn notice_missed(&mut self, child: &Child, live: &Value) {
        if self.set.standing(&child.id, live, record::read(live).as_ref()) == Standing::Member {
            self.missed_a_member = true;
            self.missed_hashes.extend(json::label(live, HASH_LABEL).map(str::to_owned));
        }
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
        let us = self.apply.field_manager();
        let manager = live.and_then(|live| Managers::of(&live, us.as_deref()).rival(path, us.as_deref()));
        Err(Error::Fight { object: child.id.clone(), field: path.to_string(), manager, wait })
    }
}
