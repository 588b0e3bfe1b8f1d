//! Derives a readiness [`Signal`] from the status conditions of a custom resource.

use serde_json::Value;

use super::{
    status::{Signal, describe, is, is_stale, unobserved_reason},
    words::{Meaning, has, meaning, mentions},
};
use crate::json::{items, text};

/// The condition types that describe the whole object, in order of preference.
const SUMMARIES: &str = "Ready Available Succeeded Complete Programmed Established Healthy Accepted";
/// Conditions that say that the controller has given up.
const FAILURES: &str = "Stalled Failed ACK.Terminal";
/// Words in a reason that indicate a fault, even in a condition whose type is not known.
const FAULTS: &str = "aborted error errors exceeded failed failure";
/// Words of a reason with which `Progressing=True` says that the work is done. A Deployment keeps that condition after
/// its rollout, and many controllers copy it.
const DONE: &str =
    "available complete completed deployed ready reconciled succeeded success successful successfully";

/// The strongest signal in the `conditions` of `part`, which is the status of `object` or a map inside the status.
pub(super) fn signal(object: &Value, part: &Value) -> Option<Signal> {
    let conditions = latest(items(&part["conditions"]));
    let named = |name| conditions.iter().copied().find(|it| text(&it["type"]).eq_ignore_ascii_case(name));
    let summary = SUMMARIES.split(' ').find_map(named);
    let ready = summary.filter(|summary| is(summary, true));
    // A controller that only appends conditions leaves `Creating=True` behind, and sets none to false.
    let only_appends = conditions.iter().all(|condition| is(condition, true));
    let others = conditions.iter().copied().filter(|&condition| {
        let is_older =
            ready.is_some_and(|ready| !time(condition).is_empty() && time(condition) < time(ready));
        let is_past = only_appends && is_older && meaning(text(&condition["type"])) == Some(Meaning::Busy);
        !is_past && Some(condition) != summary
    });
    // A task that has ended leaves the steps that it did not need at `Unknown`.
    let has_ended = ["phase", "state"].iter().any(|field| has("completed succeeded", text(&part[field])));
    let others = others.filter_map(|condition| match (of_other(condition)?, is_stale(object, condition)) {
        (Signal::PartReady, true) => None,
        (_, true) if summary.is_some() => None,
        (_, true) => Some(Signal::NotReady(unobserved_reason(object))),
        (Signal::Inconclusive(reason), _) if summary.is_none() && !has_ended => {
            Some(Signal::NotReady(reason))
        }
        (signal, _) => Some(signal),
    });
    // By the convention of kstatus, a finished controller has only abnormal conditions, and all are false.
    let is_done = named("Reconciling").is_some_and(|it| !is_stale(object, it))
        && conditions.iter().all(|it| is(it, false));
    let signals = summary.map(|summary| of_summary(object, summary)).into_iter().chain(others);
    Signal::strongest(signals.chain(is_done.then_some(Signal::PartReady)))
}

/// The latest condition of each type. Some controllers keep the earlier ones as a history.
pub(super) fn latest(conditions: &[Value]) -> Vec<&Value> {
    let mut latest: Vec<&Value> = Vec::new();
    for condition in conditions {
        match latest.iter_mut().find(|other| other["type"] == condition["type"]) {
            Some(other) if time(other) <= time(condition) => *other = condition,
            Some(_) => {}
            None => latest.push(condition),
        }
    }
    latest
}

/// Times in RFC 3339 and UTC sort as text.
fn time(condition: &Value) -> &str {
    condition["lastTransitionTime"].as_str().unwrap_or(text(&condition["lastUpdateTime"]))
}

fn tells_of_fault(reason: &str) -> bool {
    mentions(reason, FAULTS) && meaning(reason) == Some(Meaning::Bad)
}

/// Whether the reason says that a feature is off, as `BackupDisabled` and `BackupNotRequired` do.
fn is_switched_off(reason: &str) -> bool {
    mentions(reason, "disabled skipped unmanaged unused")
        || mentions(reason, "no not") && mentions(reason, "applicable enabled needed requested required")
}

fn of_summary(object: &Value, summary: &Value) -> Signal {
    if is_stale(object, summary) {
        Signal::NotReady(unobserved_reason(object))
    } else if is(summary, true) && !tells_of_fault(text(&summary["reason"])) {
        Signal::Ready
    } else if is(summary, false) && (summary["type"] == "Succeeded" || summary["reason"] == "Failed") {
        // `Succeeded` is `Unknown` while the work runs.
        Signal::Failed(describe(summary))
    } else {
        Signal::NotReady(describe(summary))
    }
}

fn of_other(condition: &Value) -> Option<Signal> {
    use Meaning::{Bad, Busy, Good, Milestone};
    let (name, reason) = (text(&condition["type"]), text(&condition["reason"]));
    let signal: fn(String) -> Signal = if is(condition, true) {
        match meaning(name) {
            _ if has(FAILURES, name) => Signal::Failed,
            Some(Busy)
                if name == "Progressing" && mentions(reason, DONE) && meaning(reason) == Some(Good) =>
            {
                return None;
            }
            Some(Busy) if name == "Progressing" && reason.is_empty() => Signal::Inconclusive,
            Some(Bad | Busy) => Signal::NotReady,
            Some(Good) if tells_of_fault(reason) => Signal::NotReady,
            // Crossplane sets this as soon as it has asked for a resource, and adds `Ready` later.
            Some(Good) if name == "Synced" && reason == "ReconcileSuccess" => return None,
            Some(Good) => return Some(Signal::PartReady),
            _ if name == "Active" => return Some(Signal::PartReady),
            _ => return None,
        }
    } else {
        match meaning(name) {
            Some(Bad) => return None,
            _ if is_switched_off(reason) && !tells_of_fault(reason) => return None,
            // Knative gives the severity `Info` to a condition that does not count toward `Ready`.
            Some(Good | Milestone) if condition["severity"] == "Info" || !is(condition, false) => {
                Signal::Inconclusive
            }
            Some(Good | Milestone) => Signal::NotReady,
            _ if tells_of_fault(reason) => Signal::NotReady,
            _ => return None,
        }
    };
    Some(signal(describe(condition)))
}
