//! Sends a child's create or patch, so that the server drops no field unnoticed.

use std::time::Duration;

use kube::api::{Patch, PatchParams, PostParams};
use remuda_rest::{Error as RequestError, RawObject, Rest};
use serde_json::{Value, value::RawValue};
use tokio::time::{Instant, sleep};

use super::{
    Pass,
    child::{Child, crd_name},
    requests::failed,
};
use crate::{
    Error, Result, Warning,
    kind::{CRD, Kinded, NAMESPACE},
    schema,
};

/// How long a pass waits for the server to catch up with a CRD of the set, or with a delete.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// How long after that an invalid object may still have been judged by the old schema.
const DOUBT: Duration = Duration::from_secs(2);
pub(super) const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) enum Body<'a> {
    Create(&'a RawValue),
    Patch(&'a Value),
}

impl Pass<'_> {
    /// Returns the stored object. `None` if a dry run cannot tell, since the object's namespace or schema is only planned.
    pub(super) async fn submit(
        &self,
        child: &Child,
        body: Body<'_>,
        dry_run: bool,
    ) -> Result<Option<RawObject>> {
        loop {
            let refusal = match self.request(&self.apply.shared.strict, child, body, dry_run).await {
                Err(Error::Request(refusal)) => refusal,
                other => return other.map(Some),
            };
            let unknown = refusal.unknown_fields();
            let crd = self.desired_crd(child).filter(|_| !unknown.is_empty());
            let version = &child.entry.gvk.version;
            let (coming, missing): (Vec<_>, Vec<_>) = unknown
                .into_iter()
                .partition(|field| crd.as_ref().is_some_and(|crd| schema::defines(crd, version, field)));

            let desired = child.entry.parse()?;
            let lost: Vec<_> =
                missing.iter().filter(|field| !schema::is_null(&desired, field)).cloned().collect();
            if !lost.is_empty() && !self.apply.rules.allow_unknown_fields {
                return Err(Error::UnknownFields { object: child.id.clone(), fields: lost });
            }
            if self.dry_run
                && (!coming.is_empty() || missing.is_empty() && self.lacks_planned_home(child, &refusal))
            {
                return Ok(None);
            }
            let lagging_for = || self.lagging_since.get_or_init(Instant::now).elapsed();
            if !coming.is_empty() {
                if lagging_for() >= PATIENCE {
                    return Err(Error::Pending { object: child.id.clone(), awaited: "its CRD's new schema" });
                }
            } else if !missing.is_empty() {
                return self.request(self.apply.rest(), child, body, dry_run).await.map(Some);
            } else if !(refusal.is_invalid() && self.has_changed_crd_of(child) && lagging_for() < DOUBT) {
                return Err(refusal.into());
            }
            sleep(POLL).await;
        }
    }

    async fn request(&self, rest: &Rest, child: &Child, body: Body<'_>, dry_run: bool) -> Result<RawObject> {
        let id = &child.id;
        let field_manager = self.apply.field_manager();
        let answer = match body {
            Body::Create(object) => {
                rest.create(&id.resource, &id.key, &object, &PostParams { dry_run, field_manager }).await
            }
            Body::Patch(patch) => {
                let params = PatchParams { dry_run, field_manager, ..PatchParams::default() };
                rest.patch(&id.resource, &id.key, None, &Patch::Merge(patch), &params).await
            }
        };
        let answer = answer.map_err(|error| failed(rest, &id.resource, error))?;
        // What the server says of a trial is not about the object that is wanted.
        for text in answer.warnings().iter().filter(|_| dry_run == self.dry_run) {
            let warning = Warning { object: id.clone(), text: text.clone() };
            let mut warnings = self.warnings.lock();
            if !warnings.iter().rev().take_while(|known| known.object == *id).any(|known| *known == warning) {
                warnings.push(warning);
            }
        }
        Ok(answer)
    }

    fn desired_crd(&self, child: &Child) -> Option<Value> {
        let name = crd_name(&child.id.resource);
        self.crds.iter().find(|crd| crd.key.name() == name)?.parse().ok()
    }

    pub(super) fn has_changed_crd_of(&self, child: &Child) -> bool {
        let changed = self.outcome.changes.iter().map(|change| &change.object);
        !self.crds.is_empty()
            && changed
                .filter(|object| object.resource.group_kind() == CRD)
                .any(|crd| crd.key.name() == crd_name(&child.id.resource))
    }

    /// Whether a dry run failed only for want of a namespace or a change of CRD that is in the plan.
    fn lacks_planned_home(&self, child: &Child, refusal: &RequestError) -> bool {
        let is_its_namespace = |change: &crate::Change| {
            change.object.resource.group_kind() == NAMESPACE
                && Some(change.object.key.name()) == child.id.key.namespace()
        };
        refusal.is_not_found() && self.outcome.changes.iter().any(is_its_namespace)
            || refusal.is_invalid() && self.has_changed_crd_of(child)
    }

    /// Waits for the server to serve a kind whose CRD is in the set.
    pub(super) async fn await_crd(&self, child: &Child) -> Result<()> {
        let waited_in_vain = self.failures.iter().any(Error::is_pending);
        let patience =
            if self.has_changed_crd_of(child) && !waited_in_vain { PATIENCE } else { Duration::ZERO };
        let deadline = Instant::now() + patience;
        loop {
            match self.apply.rest().resolve(&child.entry.gvk).await {
                Err(error) if error.is_not_served() && Instant::now() < deadline => {}
                Err(error) if error.is_not_served() => {
                    let awaited = "its CRD to be established";
                    return Err(Error::Pending { object: child.id.clone(), awaited });
                }
                other => return Ok(other.map(drop)?),
            }
            sleep(POLL).await;
        }
    }
}
