//! What apply does after it writes an object: it remembers the resourceVersion that matches, annotates the fields that
//! the server altered, and counts repairs so that it can back off from a conflict with another writer.

use std::time::Duration;

use remuda_rest::Verb;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Executor, stages::LatestState};
use crate::{
    ALTERED_ANNOTATION, Error, Result,
    diff::{Managers, Path},
    format::altered::AlteredFields,
    json,
    memory::{ChildMemory, DroppedFields},
    plan::{self, Version, patch},
    server::{Body, decode},
    set::Child,
};

/// With `with_unknown_fields_allowed`, how long to wait before checking whether the server still drops a field.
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
    ) -> &mut ChildMemory {
        self.memory.remember(child.memory_key, plan::child_memory(self.set, child, desired, matching))
    }

    /// What to remember if the server has just been found to drop `fields`.
    pub(super) fn just_dropped(&self, fields: &[Path]) -> Option<DroppedFields> {
        let recheck = self.set.options.rules.allow_unknown_fields.then(|| Instant::now() + UNKNOWN_RECHECK);
        (!fields.is_empty()).then_some(DroppedFields { recheck })
    }

    /// Remembers a write. If the server stored something else than was sent, writes the `altered` annotation.
    pub(super) async fn after_write(&mut self, child: &Child, desired: &Value, stored: Value) -> Result<()> {
        // A user's patcher bypasses `submit`, so its result reaches the readiness check only through this call.
        self.set_latest(child, || LatestState::Known(Some(stored.clone())));
        let annotated = AlteredFields::read(&stored);
        let [uid, version] = <[_; 2]>::from(version_of(&stored)).map(str::to_owned);
        let (altered, dropped) = patch::alterations(self.set, child, desired, stored);
        self.remember(child, desired, Some((&uid, &version))).count_write().dropped =
            self.just_dropped(&dropped);
        if annotated.includes(&altered) {
            return Ok(());
        }
        tracing::info!(object = %child.id, fields = ?altered.paths(), "the server changed or dropped desired fields");
        self.remember(child, desired, None);
        let annotations = json!({ALTERED_ANNOTATION: altered.text()});
        let annotate =
            |guard: &str, value: &str| json!({"metadata": {guard: value, "annotations": annotations}});
        let answer = self.server.send(&child.id, Body::Patch(&annotate("resourceVersion", &version))).await;
        if answer.as_ref().is_err_and(Error::is_conflict) {
            // Another writer got in between. The annotation is still true, and the next pass compares the other change.
            return self.server.send(&child.id, Body::Patch(&annotate("uid", &uid))).await.map(drop);
        }
        let stored = decode(&answer?, Verb::Patch, &child.id.resource)?;
        self.remember(child, desired, Some(version_of(&stored)));
        Ok(())
    }

    /// Fails with [`Error::Fight`] if the child has been repaired too often. `path` is `None` if the child was deleted.
    pub(super) async fn throttle_repair(
        &mut self,
        child: &Child,
        desired: &Value,
        path: Option<&Path>,
    ) -> Result<()> {
        let known = self.memory.children.get_mut(&child.memory_key);
        let repaired = known.filter(|known| known.desired == self.set.shared.digest(desired));
        let Some(wait) = repaired.and_then(|known| known.backoff.get_or_insert_default().wait()) else {
            return Ok(());
        };
        let object = child.id.clone();
        let Some(path) = path else {
            return Err(Error::Fight { object, field: "the existence".to_owned(), manager: None, wait });
        };
        // Read from the server, because a cache may not keep managedFields.
        let live = self.server.fetch(&child.id).await.ok().flatten();
        let us = self.set.options.field_manager();
        let manager = live.and_then(|live| Managers::of(&live, us).last_changer(path, us));
        Err(Error::Fight { object, field: path.to_string(), manager, wait })
    }
}
