//! Replaces an object whose change the server refuses as an update: checks by a dry run that the new object is valid,
//! deletes the old object, and creates the new one.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, PropagationPolicy};
use remuda_rest::{Error as RequestError, RawObject, ResourceType};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Executor, check_contents,
    stages::LatestState,
    submit::{MAX_WAIT, pause},
    update::is_rejection,
};
use crate::{
    Action, Error, FieldChange, Reason, Result,
    error::OLD_OBJECT,
    kind::{STATEFUL_SET, contains_objects},
    plan::{
        capacity::{self, EarlyDeletes, PlannedWrite},
        contents::Contents,
        patch::{MergeInput, with_record_of},
        removal::{self, LiveMember},
        replace, restart,
    },
    server::Body,
    set::{Child, PassMode},
};

/// What a write awaits if it needs what a delete has just freed. The cluster releases quota a moment after the delete.
pub(super) const FREED_CAPACITY: &str = "the cluster to free what a deleted object holds";

impl Executor<'_> {
    pub(super) async fn replace(
        &mut self,
        input: MergeInput<'_>,
        fields: Vec<FieldChange>,
        reason: Reason,
    ) -> Result<()> {
        let MergeInput { child, desired, live, .. } = input;
        let id = &child.id;
        let replacement = self.check_replacement(input).await?;
        let restarts_pods = restart::by_replacement(child.kind(), live, &replacement, &fields);
        if self.set.is_dry_run() {
            self.report(Action::Replace, id, fields, Some(reason)).restarts_pods = restarts_pods;
            self.set_latest(child, || LatestState::Known(None));
            child.ttl_warning().into_iter().for_each(|text| self.warn(child, text));
            return Ok(());
        }
        self.server.confirm_owner(self.set).await?;
        // Remember the old object, in case a later pass has to create the replacement.
        self.memory.extras().replaced.insert(child.memory_key, live.clone());
        // A StatefulSet's Pods and PVCs hold its data, so they are orphaned for the new StatefulSet to adopt.
        let orphans = child.kind() == STATEFUL_SET;
        let policy = if orphans { PropagationPolicy::Orphan } else { PropagationPolicy::Background };
        if let Err(error) = self.server.delete(id, live, policy).await {
            // Only a refusal shows that the delete did not happen. Without an answer, it may have.
            if error.request().is_some_and(|error| error.status().is_some()) {
                self.memory.forget_replaced(child.memory_key, None);
            }
            return Err(error);
        }

        let object = with_record_of(child, desired, replacement);
        let created = self.recreate(child, Body::Create(&object), orphans).await;
        let (action, fields) =
            if created.is_ok() { (Action::Replace, fields) } else { (Action::Delete, Vec::new()) };
        self.report(action, id, fields, Some(reason)).restarts_pods = restarts_pods;
        let Some(stored) = created? else { return Ok(()) };
        self.after_create(child, desired, &stored).await
    }

    /// Creates the new object once the old one has made way. If that one `orphans` its dependents, this takes a moment.
    async fn recreate(&mut self, child: &Child, body: Body<'_>, orphans: bool) -> Result<Option<RawObject>> {
        let deadline = Instant::now() + MAX_WAIT;
        loop {
            let result = self.submit(child, body).await;
            let Err(error) = &result else { return result };
            match error.request().is_some_and(RequestError::is_already_exists) {
                // The old object exists until the garbage collector has orphaned its dependents.
                true if orphans => pause(child, deadline, OLD_OBJECT).await?,
                true => return Err(Error::Pending { object: child.id.clone(), awaited: OLD_OBJECT }),
                false if capacity::lacks_capacity(error) => pause(child, deadline, FREED_CAPACITY).await?,
                false => return result,
            }
        }
    }

    /// Fails if deleting the old object would lose anything, or the new one could not be created. Returns the new
    /// object.
    async fn check_replacement(&mut self, input: MergeInput<'_>) -> Result<Value> {
        let MergeInput { child, desired, live, .. } = input;
        let id = &child.id;
        if let Some(protection) = removal::protection(self.set, id, live) {
            return Err(Error::Protected { object: id.clone(), protection });
        }
        if contains_objects(child.kind()) {
            // After a failure or in a teardown, `children` may lack some desired objects.
            let are_known = self.outcome.failures.is_empty() && self.set.mode != PassMode::Teardown;
            let old = LiveMember { id: id.clone(), live: live.clone() };
            let contents = Contents::new(self.set, &old, are_known.then_some(self.children), []);
            if let Some(reason) = check_contents(self.server, &contents).await? {
                return Err(Error::NotEmpty { object: id.clone(), reason: Box::new(reason) });
            }
        }
        let replacement = self.replacement(input).await?;
        if replace::BINDINGS.contains(&child.kind()) && self.server.caller_depends_on(id, live).await? {
            return Err(Error::OwnRights(id.clone()));
        }
        if replace::takes_replicas_from_pods(self.set, child, desired)
            && replace::deletes_claims_when_scaled(desired)
        {
            // After a crash, only listing the Pods would keep the new object from scaling down. Check that it is
            // allowed.
            self.replicas_of_orphans(child, desired).await?;
        }
        if child.kind() == STATEFUL_SET && !replace::adopts_old_pods(input) {
            let text = "its old Pods do not fit the new selector, and keep the names that the new Pods need; \
                        delete them one at a time, which leaves their claims";
            self.warn(child, text.to_owned());
        }
        Ok(replacement)
    }

    /// The first candidate for the replacement that the server would accept.
    pub(super) async fn replacement(&mut self, input: MergeInput<'_>) -> Result<Value> {
        let mut refused = None;
        for candidate in replace::candidates(self.set, input) {
            match self.dry_run_replacement(input, &candidate).await {
                Err(Error::Request(refusal)) if is_rejection(&refusal) => refused = Some(refusal),
                Err(error) => return Err(error),
                Ok(()) if refused.is_none() => return Ok(candidate),
                Ok(()) => {
                    let text = "what other writers set in its spec does not fit the new spec, and is dropped";
                    self.warn(input.child, text.to_owned());
                    return Ok(candidate);
                }
            }
        }
        refused.map_or_else(|| Ok(input.desired.clone()), |refusal| Err(refusal.into()))
    }

    /// The `replicas` with which a new StatefulSet keeps all the Pods orphaned by the old one. `None` if there are
    /// none.
    pub(super) async fn replicas_of_orphans(&self, child: &Child, desired: &Value) -> Result<Option<i64>> {
        let Some(selector) = replace::pod_selector(desired) else { return Ok(None) };
        let mut replicas = None;
        let count = |pod: &Value| {
            replicas = replicas.max(replace::replicas_to_keep(desired, pod));
            None::<()>
        };
        let selection = ListParams::default().labels_from(&selector);
        self.server.find(&ResourceType::of::<Pod>(), child.id.key.namespace(), selection, count).await?;
        Ok(replicas)
    }

    /// The error for a refused patch that leads to no replacement. It includes advice if the field is immutable.
    pub(super) async fn explain_refusal(&mut self, input: MergeInput<'_>, refusal: RequestError) -> Error {
        let child = input.child;
        let could_replace = replace::could_replace(self.set, child, &refusal);
        match could_replace && self.dry_run_replacement(input, input.desired).await.is_ok() {
            true => Error::Immutable { object: child.id.clone(), refusal },
            false => refusal.into(),
        }
    }

    async fn dry_run_replacement(&mut self, input: MergeInput<'_>, object: &Value) -> Result<()> {
        let MergeInput { child, desired, live, .. } = input;
        let planned = PlannedWrite { id: child.id.clone(), desired: object.clone(), own: Some(live.clone()) };
        self.dry_run_create(child, planned, desired, &mut EarlyDeletes::new(&[])).await
    }
}
