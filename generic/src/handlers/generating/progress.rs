//! Turns the result of applying a parent's children into its status condition.
//!
//! A child that is not ready is no error, even if it has failed: no retry would help, and its next change runs the parent.

use remuda_apply::{Error, Unready};
use remuda_rest::Key;

use super::{
    generated::AfterApply,
    parent::{Applied, handler_error},
};
use crate::{
    Object, StatusError,
    handlers::{Handled, Progress},
    run,
    support::report,
};

/// The message ends up in a condition, so a thousand children must not all be in it.
const MOST_NAMED: usize = 10;

/// The condition's reasons for one phase of a parent's life, and the advice that is added to the message of a failure.
#[derive(Clone, Copy)]
pub(super) struct ConditionReasons {
    pub waiting: &'static str,
    pub failed: &'static str,
    pub advice: &'static str,
}

impl ConditionReasons {
    pub const ROLLOUT: Self = Self { waiting: "Waiting", failed: "ChildFailed", advice: "" };
    pub const TEARDOWN: Self = Self {
        waiting: "TearingDown",
        failed: "TeardownFailed",
        advice: "; to delete the parent without its teardown, annotate it with \
                 objectset.rio.cattle.io/skip-teardown=true",
    };
}

/// Combines the result of an apply with the handler's status. Without `reasons`, readiness was not checked, and an
/// apply that has to wait leaves the condition as it is.
pub(super) fn conclude<S>(
    parent: &impl Object,
    applied: Applied,
    reasons: Option<ConditionReasons>,
    after_apply: Option<AfterApply<S>>,
    mut status: S,
    old_status: impl FnOnce() -> S,
) -> Result<Handled<S>, StatusError<S>> {
    let (progress, retry_after) = match (&applied, reasons) {
        (Ok(report), _) if report.is_ready() => {
            report.recheck_after().into_iter().for_each(run::again_after);
            (Progress::Done, None)
        }
        (Ok(report), _) => (
            progress(parent, report.unready(), &[], reasons.unwrap_or(ConditionReasons::ROLLOUT)),
            report.recheck_after(),
        ),
        (Err(error), Some(reasons)) if error.is_pending() => {
            (progress(parent, error.unready(), error.failures(), reasons), error.retry_after())
        }
        (Err(_), _) => (Progress::Unknown, None),
    };
    match applied {
        Err(error) if retry_after.is_none() => {
            let amended = after_apply.filter(|_| !error.is_conflict()).map(|amend| {
                let mut status = old_status();
                amend(Err(&error), &mut status);
                Box::new(status)
            });
            Err(StatusError { error: handler_error(error), status: amended })
        }
        applied => {
            if let Some(amend) = after_apply {
                amend(applied.as_ref(), &mut status);
            }
            Ok(Handled { status, progress, retry_after })
        }
    }
}

fn progress(
    parent: &impl Object,
    unready: &[Unready],
    pending: &[Error],
    reasons: ConditionReasons,
) -> Progress {
    let (failed, awaited): (Vec<_>, Vec<_>) = unready.iter().partition(|child| child.readiness.is_failed());
    if failed.is_empty() {
        let mut parts: Vec<_> = awaited.into_iter().map(|child| describe(parent, child)).collect();
        parts.extend(pending.iter().map(ToString::to_string));
        return Progress::Waiting { reason: reasons.waiting, message: join(parts) };
    }
    let message = join(failed.into_iter().map(|child| describe(parent, child)).collect()) + reasons.advice;
    let key = Key::of(parent);
    report!(WARN, key, { %key, reason = reasons.failed, }, "{message}");
    Progress::Failed { reason: reasons.failed, message }
}

/// Such as `Job migrate: 0 of 1 completed`. The namespace is named only if it is not the parent's.
pub(super) fn describe(parent: &impl Object, child: &Unready) -> String {
    let key = &child.object.key;
    let name = if key.namespace() == parent.meta().namespace.as_deref() { key.name() } else { key.as_str() };
    format!("{} {name}: {}", child.object.resource.api().kind, child.readiness)
}

pub(super) fn join(mut parts: Vec<String>) -> String {
    if parts.len() > MOST_NAMED {
        let more = parts.split_off(MOST_NAMED).len();
        parts.push(format!("and {more} more"));
    }
    parts.join("; ")
}
