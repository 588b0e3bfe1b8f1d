//! Helpers for the readiness rules, to read conditions and generations and to word reasons. A field of the wrong type
//! counts as absent.

use serde_json::Value;

use super::Readiness;
use crate::json::{self, items, text};

/// How many characters of another controller's text a reason quotes.
const MOST_QUOTED: usize = 200;

/// What one condition or status field says about the readiness of a custom resource. The variants are listed strongest
/// first. The text is the reason why the object is not ready.
#[derive(Debug)]
pub(super) enum Signal {
    /// The object has failed, and somebody has to act.
    Failed(String),
    /// The object is not ready, whatever else its status says.
    NotReady(String),
    /// The object as a whole is ready, as `Ready=True` says.
    Ready,
    /// The object is not ready, unless there is a [`Signal::Ready`].
    Inconclusive(String),
    /// A part of the object is ready, as `DatabaseReady=True` says. That is enough if there is no other signal.
    PartReady,
}

impl Signal {
    /// The strongest signal, or the first of several equally strong ones.
    pub fn strongest(signals: impl IntoIterator<Item = Self>) -> Option<Self> {
        signals.into_iter().min_by_key(|signal| match signal {
            Self::Failed(_) => 0,
            Self::NotReady(_) => 1,
            Self::Ready => 2,
            Self::Inconclusive(_) => 3,
            Self::PartReady => 4,
        })
    }
}

/// `InProgress` if the object is being deleted.
pub(super) fn terminating(object: &Value) -> Option<Readiness> {
    json::is_terminating(object).then(|| Readiness::InProgress("it is being deleted".to_owned()))
}

/// `InProgress` if `status.observedGeneration` is behind.
pub(super) fn outdated(object: &Value) -> Option<Readiness> {
    is_stale(object, &object["status"]).then(|| unobserved(object))
}

pub(super) fn unobserved(object: &Value) -> Readiness {
    Readiness::InProgress(unobserved_reason(object))
}

pub(super) fn unobserved_reason(object: &Value) -> String {
    format!("its controller has not seen generation {} yet", generation(object))
}

/// Whether the status has no `observedGeneration`, and the newest one among its conditions is behind.
pub(super) fn conditions_are_behind(object: &Value) -> bool {
    let newest = items(&object["status"]["conditions"]).iter().filter_map(observed_generation).max();
    observed_generation(&object["status"]).is_none()
        && newest.is_some_and(|newest| newest < generation(object))
}

pub(super) fn generation(object: &Value) -> i64 {
    count(&object["metadata"]["generation"])
}

/// The generation that a status or a condition is about. Some controllers write it as a string.
pub(super) fn observed_generation(part: &Value) -> Option<i64> {
    let observed = &part["observedGeneration"];
    observed.as_i64().or_else(|| observed.as_str()?.parse().ok())
}

/// Whether `part`, a status or a condition, names an older generation than the object's.
pub(super) fn is_stale(object: &Value, part: &Value) -> bool {
    observed_generation(part).is_some_and(|observed| observed < generation(object))
}

/// Reads a count, which the server leaves out when it is 0.
pub(super) fn count(field: &Value) -> i64 {
    field.as_i64().unwrap_or_default().max(0)
}

pub(super) fn condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == name)
}

pub(crate) fn true_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    condition(object, name).filter(|condition| is(condition, true))
}

pub(super) fn false_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    condition(object, name).filter(|condition| is(condition, false))
}

/// Whether the condition's status is `expected`. `Unknown` is neither true nor false.
pub(super) fn is(condition: &Value, expected: bool) -> bool {
    let status = &condition["status"];
    *status == expected || text(status).eq_ignore_ascii_case(if expected { "true" } else { "false" })
}

/// Such as `Ready is False: NoQuorum: 1 of 3 members answer`.
pub(super) fn describe(condition: &Value) -> String {
    let state = match (is(condition, true), is(condition, false)) {
        (true, _) => "True",
        (_, true) => "False",
        _ => "Unknown",
    };
    explained(&format!("{} is {state}", quote(text(&condition["type"]))), condition)
}

/// Joins `summary` with the `reason` and the `message` of `part`, leaving out any that is empty.
pub(super) fn explained(summary: &str, part: &Value) -> String {
    let parts = [summary.to_owned(), quote(text(&part["reason"])), quote(text(&part["message"]))];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

/// Puts another controller's text on one line of bounded length.
pub(super) fn quote(words: &str) -> String {
    let words = words.split(|letter: char| letter.is_whitespace() || letter.is_control());
    let line = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(MOST_QUOTED) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line,
    }
}
