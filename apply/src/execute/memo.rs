//! Keeps what a write teaches for later passes: the version that matches, what the server altered, and any fight.

use std::time::Duration;

use remuda_rest::Verb;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Executor, stages::Latest};
use crate::{
    ALTERED_ANNOTATION, Error, Result,
    diff::{Managers, Path},
    format::altered::Altered,
    json,
    memory::{Dropped, Fight, Memo},
    plan::{self, Version, patch},
    server::{Body, decode},
    set::Child,
};

/// How long a field that is allowed to be unknown is left alone, before the server is asked again.
const UNKNOWN_RECHECK: Duration = Duration::from_secs(600);

pub(super) fn version_of(live: &Value) -> Version<'_> {
    (json::meta(live, "uid"), json::meta(live, "resourceVersion"))
}

impl Executor<'_> {
    pub(super) fn remember(
        &mut self,
        child: &Child,
        desired: &Value,
        matching: Option<Version<'_>>,
    ) -> &mut Memo {
        self.memory.remember(child.slot, plan::memo(self.set, child, desired, matching))
    }

    /// The same for the version that we wrote.
    pub(super) fn remember_write(
        &mut self,
        child: &Child,
        desired: &Value,
        written: Version<'_>,
    ) -> &mut Memo {
        let memo = self.remember(child, desired, Some(written));
        memo.fight.iter_mut().for_each(|fight| fight.repaired());
        memo
    }

    /// What to remember if the server has just been found to drop `fields`.
    pub(super) fn just_dropped(&self, fields: &[Path]) -> Option<Dropped> {
        let recheck = self.set.options.rules.allow_unknown_fields.then(|| Instant::now() + UNKNOWN_RECHECK);
        (!fields.is_empty()).then_some(Dropped { recheck })
    }

    /// Follows up a write. If the server stored something else than we sent, notes that on the child.
    pub(super) async fn wrote(&mut self, child: &Child, desired: &Value, stored: Value) -> Result<()> {
        // A patcher's answer comes by no other place.
        self.saw(child, || Latest::Object(stored.clone()));
        let noted = Altered::read(&stored);
        let [uid, version] = <[_; 2]>::from(version_of(&stored)).map(str::to_owned);
        let (altered, dropped) = patch::alterations(self.set, child, desired, stored);
        self.remember_write(child, desired, (&uid, &version)).dropped = self.just_dropped(&dropped);
        if noted.includes(&altered) {
            return Ok(());
        }
        tracing::info!(object = %child.id, fields = ?altered.paths(), "the server changed or dropped desired fields");
        self.remember(child, desired, None);
        let note = |guard: &str, value: &str| json!({"metadata": {guard: value, "annotations": {ALTERED_ANNOTATION: altered.text()}}});
        match self.server.send(&child.id, Body::Patch(&note("resourceVersion", &version))).await {
            Ok(stored) => {
                let stored = decode(&stored, Verb::Patch, &child.id.resource)?;
                self.remember(child, desired, Some(version_of(&stored)));
                Ok(())
            }
            // The note still holds, but what the other writer changed is for the next pass to compare.
            Err(error) if error.is_conflict() => {
                self.server.send(&child.id, Body::Patch(&note("uid", &uid))).await.map(drop)
            }
            Err(error) => Err(error),
        }
    }

    /// Fails if this write would undo another writer's once too often. No `path` means that the child is gone.
    pub(super) async fn hold_back(
        &mut self,
        child: &Child,
        desired: &Value,
        path: Option<&Path>,
    ) -> Result<()> {
        let memo = self.memory.children.get_mut(&child.slot);
        let repair = memo.filter(|memo| memo.desired == self.set.shared.digest(desired));
        let Some(wait) =
            repair.and_then(|memo| memo.fight.get_or_insert_with(|| Box::new(Fight::new())).wait())
        else {
            return Ok(());
        };
        let object = child.id.clone();
        let Some(path) = path else {
            return Err(Error::Fight { object, field: "the existence".to_owned(), manager: None, wait });
        };
        // A cache may not keep managedFields.
        let live = self.server.fetch(&child.id).await.ok().flatten();
        let us = self.set.options.field_manager();
        let manager = live.and_then(|live| Managers::of(&live, us).rival(path, us));
        Err(Error::Fight { object, field: path.to_string(), manager, wait })
    }
}
