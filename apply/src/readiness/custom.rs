//! The readiness of a custom resource, guessed from the [signals](Signal) in its status. It is ready only if some
//! signal says so, and no current signal says otherwise.

use serde_json::Value;

use super::{
    Readiness,
    annotation::READY_WHEN_ANNOTATION,
    conditions, configuration, fields,
    status::{Signal, conditions_are_behind, generation, unobserved},
    words::{ends_in, has, mentions},
};
use crate::{json, kind::GroupKind};

pub(super) fn evaluate(kind: GroupKind<'_>, object: &Value) -> Readiness {
    let status = &object["status"];
    if json::is_empty(status) {
        return Readiness::Ready;
    }
    if conditions_are_behind(object) || names_older_generation(object) {
        return unobserved(object);
    }
    let signals = conditions::signal(object, status).into_iter().chain(nested(object));
    match Signal::strongest(signals.chain(fields::signals(kind.1, object))) {
        Some(Signal::Failed(reason)) => Readiness::Failed(reason),
        Some(Signal::NotReady(reason) | Signal::Inconclusive(reason)) => Readiness::InProgress(reason),
        Some(Signal::Ready | Signal::PartReady) => Readiness::Ready,
        None if configuration::needs_no_status(kind, object) => Readiness::Ready,
        None => Readiness::InProgress(format!(
            "its status has no known sign of readiness: name one in the annotation {READY_WHEN_ANNOTATION}"
        )),
    }
}

/// Whether a field such as `lastReconciledGeneration` is behind.
fn names_older_generation(object: &Value) -> bool {
    fields::entries(&object["status"]).any(|(name, value)| {
        ends_in(name, "generation")
            && mentions(name, "evaluated processed reconciled synced")
            && value.as_i64().is_some_and(|seen| seen < generation(object))
    })
}

/// The signals in conditions one level down, as in a route's `status.parents` or a Gateway's `status.listeners`.
///
/// Each describes only its part, so it cannot show that the whole object is ready or has failed.
fn nested(object: &Value) -> Vec<Signal> {
    let mut signals = Vec::new();
    for (name, value) in fields::entries(&object["status"]).filter(|(name, _)| fields::is_current(name)) {
        let parts = std::iter::once(value).chain(json::items(value));
        for part in parts.filter(|part| !json::items(&part["conditions"]).is_empty()) {
            // Every Gateway must accept a route, so one that has not answered yet counts against it.
            let silence = || {
                has("parents ancestors", name).then(|| Signal::Inconclusive("Accepted is Unknown".to_owned()))
            };
            signals.extend(conditions::signal(object, part).or_else(silence).map(|signal| match signal {
                Signal::Failed(why) | Signal::NotReady(why) => {
                    Signal::NotReady(format!("in status.{name}, {why}"))
                }
                Signal::Inconclusive(why) => Signal::Inconclusive(format!("in status.{name}, {why}")),
                Signal::Ready | Signal::PartReady => Signal::PartReady,
            }));
        }
    }
    signals
}
