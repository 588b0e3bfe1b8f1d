//! Runs one handler for one request, within its time, and forgives what was wrong before the request.

use std::{any::TypeId, collections::HashSet, sync::Arc, time::Duration};

use remuda_generic::__private::once_filled;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{
    change::{Request, Warnings},
    handler::Handler,
    patch::Patch,
    ratchet::Update,
    refusal::{Cause, Reason, Refusal},
    rule::Settings,
};
use crate::metrics::Outcome;

/// The wait for a cache ends this long before the deadline, so that the refusal can name the cache.
const CACHE_MARGIN: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Default,
    Validate,
}

impl Phase {
    /// The start of a webhook's name.
    pub fn verb(self) -> &'static str {
        if self == Self::Default { "default" } else { "validate" }
    }
}

pub(crate) struct Hook {
    /// Its name in the cluster, and its path.
    pub name: String,
    pub phase: Phase,
    pub settings: Settings,
    pub object: TypeId,
    pub handler: Handler,
}

pub(crate) struct Decision {
    pub result: Result<Patch, Refusal>,
    pub warnings: Vec<String>,
    pub outcome: Outcome,
}

impl Hook {
    pub(super) fn is_for_secrets(&self) -> bool {
        self.settings.resource.is_core("Secret")
    }

    /// `patience` is how long the API server waits.
    pub async fn decide(self: &Arc<Self>, request: &Request, patience: Duration) -> Decision {
        let deadline = Instant::now() + patience.min(self.settings.timeout) * 9 / 10;
        let (result, mut warnings) = self.call(request.clone(), deadline).await;
        let has_failed = result.as_ref().is_err_and(Refusal::is_failure);
        let result = match result {
            // A default that is new to the object could make a validator refuse the release.
            Ok(patch) if !patch.is_empty() && only_releases(request) => Ok(Patch::default()),
            Ok(patch) => Ok(patch),
            Err(refusal) if has_failed => {
                let failure = refusal.describe(self.is_for_secrets());
                tracing::warn!(webhook = self.name, "{failure}");
                let is_admitted = self.settings.fails_open || only_releases(request);
                warnings.extend(is_admitted.then(|| format!("{} failed, and is ignored", self.name)));
                if is_admitted { Ok(Patch::default()) } else { Err(refusal) }
            }
            Err(refusal) => self.ratchet(refusal, request, deadline).await.map(|()| Patch::default()),
        };
        let outcome = match result {
            _ if has_failed => Outcome::Failed,
            Ok(_) => Outcome::Allowed,
            Err(_) => Outcome::Refused,
        };
        Decision { result, warnings, outcome }
    }

    /// The handler has a task of its own, so that the answer is on time even if it blocks its thread.
    async fn call(
        self: &Arc<Self>,
        request: Request,
        deadline: Instant,
    ) -> (Result<Patch, Refusal>, Vec<String>) {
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
            Ok(Ok(Err(cache))) => Refusal::broken(cache),
            // The message may quote anything, so it is left to the panic hook.
            Ok(Err(_)) => Refusal::broken("it panicked; the panic's message is on its standard error"),
            Err(_) => Refusal::broken("it timed out"),
        };
        (Err(failure), Vec::new())
    }

    /// Takes out of `refusal` what the handler also says of the old object, about fields that are left as they were.
    async fn ratchet(
        self: &Arc<Self>,
        refusal: Refusal,
        request: &Request,
        deadline: Instant,
    ) -> Result<(), Refusal> {
        let (Some(update), Some(old)) = (Update::of(request), &request.old) else { return Err(refusal) };
        let only_releases = update.only_releases();
        // A cause that quotes its value tells by itself whether that has changed.
        let is_as_before = |cause: &Cause| cause.value.is_some() || update.leaves(&cause.field);
        let may_be_old = match &refusal.0 {
            Reason::Fields(causes) => causes.iter().any(is_as_before),
            Reason::Undecodable(_) => update.is_of_metadata(),
            _ => false,
        };
        if !may_be_old && !only_releases {
            return Err(refusal);
        }
        let unchanged = Request { object: old.clone(), dry_run: true, ..request.clone() };
        let (Err(earlier), _) = self.call(unchanged, deadline).await else { return Err(refusal) };
        match (refusal.0, earlier.0) {
            _ if only_releases => Ok(()),
            (Reason::Undecodable(_), Reason::Undecodable(_)) => Ok(()),
            (Reason::Fields(mut causes), Reason::Fields(earlier)) => {
                let earlier: HashSet<_> = earlier.into_iter().collect();
                causes.retain(|cause| !(earlier.contains(cause) && is_as_before(cause)));
                if causes.is_empty() { Ok(()) } else { Err(Refusal(Reason::Fields(causes))) }
            }
            (reason, _) => Err(Refusal(reason)),
        }
    }
}

fn only_releases(request: &Request) -> bool {
    Update::of(request).is_some_and(|update| update.only_releases())
}
