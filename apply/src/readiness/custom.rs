//! The conventions by which a kind with no rule of its own is judged. The first that applies decides.

use serde_json::Value;

use super::{
    status::{
        condition, describe, generation, is, is_stale, items, observed_generation, quote, text,
        true_condition, unobserved,
    },
    verdict::Readiness,
};

/// Conditions that mean failure when they are true.
const FAILURES: [&str; 2] = ["Stalled", "Failed"];
/// Conditions that mean ready when they are true, the most telling first.
const SUCCESSES: [&str; 8] =
    ["Ready", "Available", "Succeeded", "Complete", "Programmed", "Established", "Healthy", "Accepted"];
/// Conditions that cannot show an object ready, and the value with which each shows that it is not.
const HINDRANCES: [(&str, bool); 8] = [
    ("Degraded", true),
    ("Error", true),
    ("Progressing", true),
    ("Applied", false),
    ("Deployed", false),
    ("Installed", false),
    ("Reconciled", false),
    ("Synced", false),
];

const FAILED_PHASES: [&str; 3] = ["failed", "failure", "error"];
const READY_PHASES: [&str; 16] = [
    "active",
    "applied",
    "available",
    "bound",
    "complete",
    "completed",
    "deployed",
    "done",
    "established",
    "healthy",
    "installed",
    "provisioned",
    "ready",
    "running",
    "succeeded",
    "success",
];

pub(super) fn judge(object: &Value) -> Readiness {
    by_conditions(object).or_else(|| by_fields(&object["status"])).unwrap_or(Readiness::Ready)
}

fn by_conditions(object: &Value) -> Option<Readiness> {
    let mut failures = FAILURES.iter().filter_map(|name| true_condition(object, name));
    if let Some(failure) = failures.clone().find(|failure| !is_stale(object, failure)) {
        return Some(Readiness::Failed(describe(failure)));
    }
    if let Some(work) = true_condition(object, "Reconciling") {
        return Some(Readiness::InProgress(describe(work)));
    }
    let Some(success) = SUCCESSES.iter().find_map(|name| condition(object, name)) else {
        let newest = items(&object["status"]["conditions"]).iter().filter_map(observed_generation).max();
        let is_behind = newest.is_some_and(|newest| newest < generation(object));
        if is_behind || failures.next().is_some() {
            return Some(unobserved(object));
        }
        let hindrance =
            HINDRANCES.iter().find_map(|(name, value)| condition(object, name).filter(|it| is(it, *value)));
        return hindrance.map(|hindrance| Readiness::InProgress(describe(hindrance)));
    };
    if is_stale(object, success) {
        return Some(unobserved(object));
    }
    if is(success, true) {
        return Some(Readiness::Ready);
    }
    // `Succeeded` is `Unknown` while the work runs.
    let has_failed = is(success, false) && (success["type"] == "Succeeded" || success["reason"] == "Failed");
    let reason = describe(success);
    Some(if has_failed { Readiness::Failed(reason) } else { Readiness::InProgress(reason) })
}

/// A phase that is not known to be good is not ready.
fn by_fields(status: &Value) -> Option<Readiness> {
    let is_ready = status["ready"].as_bool();
    if is_ready == Some(true) {
        return Some(Readiness::Ready);
    }
    let not_ready = is_ready.map(|_| Readiness::InProgress("status.ready is false".to_owned()));
    let Some(field) = ["phase", "state"].into_iter().find(|field| !text(&status[*field]).is_empty()) else {
        return not_ready;
    };
    let phase = text(&status[field]);
    let is_among = |phases: &[&str]| phases.iter().any(|known| known.eq_ignore_ascii_case(phase));
    let reason = format!("its {field} is {}", quote(phase));
    match (is_among(&FAILED_PHASES), is_among(&READY_PHASES)) {
        (true, _) => Some(Readiness::Failed(reason)),
        (_, true) => not_ready.or(Some(Readiness::Ready)),
        _ => Some(Readiness::InProgress(reason)),
    }
}
