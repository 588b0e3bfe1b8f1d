//! Sends a create or a patch with strict field validation, so that the server drops no field unnoticed. If apply has
//! just changed the object's CRD, the request is retried until the server uses the new schema.

use std::time::Duration;

use remuda_rest::RawObject;
use tokio::time::{Instant, sleep};

use super::{Executor, stages::LatestState};
use crate::{
    Error, Result, Warning,
    kind::{CRD, GroupKind, NAMESPACE},
    plan::{removal, schema},
    server::{Body, Server},
    set::Child,
};

/// How long a pass waits for the server to catch up with a CRD of the set, or with a delete.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(10);
/// For how long a validation error is retried after a CRD has changed, because the old schema may have caused it.
const OLD_SCHEMA_GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(100);

/// Sleeps briefly before a request is tried again. From `deadline` on, fails with [`Error::Pending`] instead.
pub(super) async fn pause(child: &Child, deadline: Instant, awaited: &'static str) -> Result<()> {
    if Instant::now() >= deadline {
        return Err(Error::Pending { object: child.id.clone(), awaited });
    }
    sleep(POLL).await;
    Ok(())
}

impl Executor<'_> {
    /// Returns the stored object. `None` if a dry run cannot tell, since the object's namespace or schema is only
    /// planned.
    pub(super) async fn submit(&mut self, child: &Child, body: Body<'_>) -> Result<Option<RawObject>> {
        let stored = self.send_strictly(self.server, child, body).await?;
        self.set_latest(child, || {
            LatestState::Known(stored.as_ref().and_then(|stored| stored.decode().ok()))
        });
        let texts = stored.iter().flat_map(RawObject::warnings).cloned();
        self.outcome.done.warnings.extend(texts.map(|text| Warning { object: child.id.clone(), text }));
        child.ttl_warning().into_iter().for_each(|text| self.warn(child, text));
        Ok(stored)
    }

    pub(super) fn warn(&mut self, child: &Child, text: String) {
        if !self.set.is_dry_run() {
            tracing::warn!(object = %child.id, "{text}");
        }
        self.outcome.done.warnings.push(Warning { object: child.id.clone(), text });
    }

    /// Sends the write as a dry run, even in a real pass, to learn what the server would do with it.
    pub(super) async fn probe(&mut self, child: &Child, body: Body<'_>) -> Result<Option<RawObject>> {
        self.send_strictly(self.server.dry(), child, body).await
    }

    async fn send_strictly(
        &mut self,
        server: Server<'_>,
        child: &Child,
        body: Body<'_>,
    ) -> Result<Option<RawObject>> {
        // The write is repeated without strict validation only if each unknown field is null, or the user allows such fields.
        let mut is_strict = true;
        loop {
            let target = if is_strict { Server { rest: server.strict_rest, ..server } } else { server };
            let refusal = match target.send(&child.id, body).await {
                Err(Error::Request(refusal)) => refusal,
                other => return other.map(Some),
            };
            // An unknown field is `pending` if the set's own CRD defines it, and otherwise `missing`.
            let unknown = refusal.unknown_fields();
            let crd = self.children.iter().find(|crd| !unknown.is_empty() && crd.is_crd_of(child));
            let crd = crd.and_then(|crd| crd.entry.parse().ok());
            let version = &child.entry.gvk.version;
            let (pending, missing): (Vec<_>, Vec<_>) = unknown
                .into_iter()
                .partition(|field| crd.as_ref().is_some_and(|crd| schema::defines(crd, version, field)));

            if !missing.is_empty() && !self.set.options.rules.allow_unknown_fields {
                let desired = child.entry.parse()?;
                let lost: Vec<_> =
                    missing.iter().filter(|field| !schema::is_null(&desired, field)).cloned().collect();
                if !lost.is_empty() {
                    return Err(Error::UnknownFields { object: child.id.clone(), fields: lost });
                }
            }
            let may_be_old_schema = refusal.is_invalid() && self.has_changed_crd_of(child);
            // A dry run has not really created the child's Namespace or changed its CRD.
            let needs_planned_change = may_be_old_schema
                || refusal.is_not_found() && self.has_changed_container_of(child, NAMESPACE);
            if self.set.is_dry_run() && (!pending.is_empty() || missing.is_empty() && needs_planned_change) {
                return Ok(None);
            }
            let mut lagging_since = || *self.lagging_since.get_or_insert_with(Instant::now);
            if !pending.is_empty() {
                pause(child, lagging_since() + MAX_WAIT, "its CRD's new schema").await?;
            } else if !missing.is_empty() && is_strict {
                is_strict = false;
            } else if missing.is_empty() && may_be_old_schema && lagging_since().elapsed() < OLD_SCHEMA_GRACE
            {
                sleep(POLL).await;
            } else {
                return Err(refusal.into());
            }
        }
    }

    /// Whether this pass has changed the child's Namespace or its CRD, whichever `kind` names.
    fn has_changed_container_of(&self, child: &Child, kind: GroupKind<'_>) -> bool {
        let mut changed = self.outcome.done.changes.iter().map(|change| &change.object);
        changed.any(|object| object.kind() == kind && removal::contains(object, &child.id))
    }

    pub(super) fn has_changed_crd_of(&self, child: &Child) -> bool {
        self.has_changed_container_of(child, CRD)
    }

    /// Waits for the server to serve a kind whose CRD is in the set.
    pub(super) async fn await_crd(&self, child: &Child) -> Result<()> {
        let waited_in_vain = self.outcome.failures.iter().any(Error::is_pending);
        let may_wait = self.has_changed_crd_of(child) && !waited_in_vain;
        let deadline = Instant::now() + if may_wait { MAX_WAIT } else { Duration::ZERO };
        loop {
            match self.server.rest.resolve(&child.entry.gvk).await {
                Err(error) if error.is_not_served() => {
                    pause(child, deadline, "its CRD to be established").await?
                }
                other => return Ok(other.map(drop)?),
            }
        }
    }
}
