//! Decides one admission request: runs the handler with a deadline, applies the failure policy, and ratchets, which
//! means that an update is not refused for faults that the old object had too.

use std::{any::TypeId, collections::HashSet, sync::Arc, time::Duration};

use remuda_generic::__private::once_filled;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{
    change::{RawChange, Warnings},
    handler::Handler,
    patch::JsonPatch,
    ratchet::UpdateDiff,
    refusal::{Cause, Reason, Refusal},
    rule::RuleSettings,
};
use crate::metrics::Outcome;

/// The wait for a cache ends this long before the deadline, so that the refusal can name the cache.
const CACHE_MARGIN: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Mutating,
    Validating,
}

impl Phase {
    /// The first part of a webhook's name.
    pub fn verb(self) -> &'static str {
        if self == Self::Mutating { "default" } else { "validate" }
    }
}

/// One admission webhook: a handler, and the rule for when the API server calls it.
pub(crate) struct AdmissionHook {
    /// The webhook's name in its configuration, which is also its URL path.
    pub name: String,
    pub phase: Phase,
    pub settings: RuleSettings,
    /// The Rust type that the handler takes, by which `Webhooks::admit` finds it.
    pub object_type: TypeId,
    pub handler: Handler,
}

pub(crate) struct Decision {
    pub result: Result<JsonPatch, Refusal>,
    pub warnings: Vec<String>,
    pub outcome: Outcome,
}

impl AdmissionHook {
    pub(super) fn is_for_secrets(&self) -> bool {
        self.settings.resource.is_core("Secret")
    }

    /// `server_timeout` is how long the API server waits for the response.
    pub async fn decide(self: &Arc<Self>, request: &RawChange, server_timeout: Duration) -> Decision {
        let deadline = Instant::now() + server_timeout.min(self.settings.timeout) * 9 / 10;
        let (result, mut warnings) = self.call(request.clone(), deadline).await;
        let has_failed = result.as_ref().is_err_and(Refusal::is_failure);
        let result = match result {
            // A new default could make a validator refuse the removal of a finalizer, and so block a deletion.
            Ok(patch) if !patch.is_empty() && only_removes_finalizers(request) => Ok(JsonPatch::default()),
            Ok(patch) => Ok(patch),
            Err(refusal) if has_failed => {
                let failure = refusal.describe(self.is_for_secrets());
                tracing::warn!(webhook = self.name, "{failure}");
                let is_admitted = self.settings.fails_open || only_removes_finalizers(request);
                warnings.extend(is_admitted.then(|| format!("{} failed, and is ignored", self.name)));
                if is_admitted { Ok(JsonPatch::default()) } else { Err(refusal) }
            }
            Err(refusal) => self.ratchet(refusal, request, deadline).await.map(|()| JsonPatch::default()),
        };
        let outcome = match result {
            _ if has_failed => Outcome::Failed,
            Ok(_) => Outcome::Allowed,
            Err(_) => Outcome::Refused,
        };
        Decision { result, warnings, outcome }
    }

    /// Runs the handler in its own task, so that the response is on time even if the handler blocks its thread.
    async fn call(
        self: &Arc<Self>,
        request: RawChange,
        deadline: Instant,
    ) -> (Result<JsonPatch, Refusal>, Vec<String>) {
        let hook = self.clone();
        let task = AbortOnDropHandle::new(tokio::spawn(once_filled(deadline - CACHE_MARGIN, move || {
            let warnings = Warnings::default();
            let result = (hook.handler)(request.clone(), warnings.clone());
            async move {
                let result = result.await;
                (result, std::mem::take(&mut *warnings.lock()))
            }
        })));
        let failure = match timeout_at(deadline, task).await {
            Ok(Ok(Ok(answer))) => return answer,
            Ok(Ok(Err(cache))) => Refusal::internal(cache),
            // A panic's message may quote a Secret, so only the panic hook prints it.
            Ok(Err(_)) => Refusal::internal("it panicked; the panic's message is on its standard error"),
            Err(_) => Refusal::internal("it timed out"),
        };
        (Err(failure), Vec::new())
    }

    /// Removes from `refusal` each cause that the handler also reports for the old object, if the update leaves that
    /// field unchanged. Returns `Ok` if no cause is left.
    async fn ratchet(
        self: &Arc<Self>,
        refusal: Refusal,
        request: &RawChange,
        deadline: Instant,
    ) -> Result<(), Refusal> {
        let (Some(update), Some(old)) = (UpdateDiff::of(request), &request.old) else { return Err(refusal) };
        let only_removes_finalizers = update.only_removes_finalizers();
        // A cause that quotes its value equals the old object's cause only if that value is unchanged.
        let is_field_unchanged = |cause: &Cause| cause.value.is_some() || update.is_unchanged(&cause.field);
        let may_be_old = match &refusal.0 {
            Reason::Fields(causes) => causes.iter().any(is_field_unchanged),
            Reason::Undecodable(_) => update.changes_only_metadata(),
            _ => false,
        };
        if !may_be_old && !only_removes_finalizers {
            return Err(refusal);
        }
        let unchanged = RawChange { object: old.clone(), dry_run: true, ..request.clone() };
        let (Err(earlier), _) = self.call(unchanged, deadline).await else { return Err(refusal) };
        match (refusal.0, earlier.0) {
            _ if only_removes_finalizers => Ok(()),
            (Reason::Undecodable(_), Reason::Undecodable(_)) => Ok(()),
            (Reason::Fields(mut causes), Reason::Fields(earlier)) => {
                let earlier: HashSet<_> = earlier.into_iter().collect();
                causes.retain(|cause| !(earlier.contains(cause) && is_field_unchanged(cause)));
                if causes.is_empty() { Ok(()) } else { Err(Refusal(Reason::Fields(causes))) }
            }
            (reason, _) => Err(Refusal(reason)),
        }
    }
}

fn only_removes_finalizers(request: &RawChange) -> bool {
    UpdateDiff::of(request).is_some_and(|update| update.only_removes_finalizers())
}
