//! Reads from an object whether its operator has stopped following its spec, and has said so. Such an operator rightly
//! keeps the children of an earlier spec, which a fresh create cannot have. No I/O.

use serde_json::Value;

use crate::admin::{items, text};

/// A condition whose type has one of these words reports a problem when it is `False`.
const GOOD: [&str; 11] = [
    "ready",
    "available",
    "valid",
    "synced",
    "found",
    "accepted",
    "applied",
    "reconciled",
    "resolved",
    "healthy",
    "succe",
];
/// A condition whose type has one of these words reports a problem when it is `True`.
const BAD: [&str; 8] = ["degraded", "stalled", "fail", "error", "invalid", "missing", "notfound", "notready"];
const PAUSED: [&str; 2] = ["pause", "suspend"];

/// Each sign that the object is paused or has failed, such as `Ready=False (InvalidSpec)`.
pub(super) fn problems_of(object: &Value) -> Vec<String> {
    let has = |name: &str, words: &[&str]| words.iter().any(|word| name.to_lowercase().contains(word));
    let fields = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let mut problems = Vec::new();
    for condition in items(&object["status"]["conditions"]) {
        let [name, status, reason] = ["type", "status", "reason"].map(|field| text(&condition[field]));
        if if has(name, &BAD) { status == "True" } else { has(name, &GOOD) && status == "False" } {
            problems.push(format!("{name}={status} ({reason})"));
        }
    }
    for (name, value) in fields(&object["status"]) {
        let is_phase = matches!(name.as_str(), "phase" | "state");
        if is_phase && has(text(&value), &BAD) || has(&name, &["error"]) && !text(&value).is_empty() {
            problems.push(format!("status.{name}"));
        }
    }
    for (name, value) in fields(&object["spec"]).into_iter().chain(fields(&object["metadata"]["annotations"]))
    {
        let is_annotation = name.contains('/') && value.as_str().is_some_and(|value| value != "false");
        if has(&name, &PAUSED) && (value == true || is_annotation) {
            problems.push(name);
        }
    }
    problems
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_failure_or_a_pause_is_a_problem_and_a_feature_that_is_off_is_not() {
        let condition = |name, status| json!({"type": name, "status": status, "reason": "Why"});
        let fine =
            [condition("TLSEnabled", "False"), condition("Invalid", "False"), condition("Ready", "True")];
        let object = json!({"spec": {"paused": false, "pauseSeconds": 3}, "status": {"conditions": fine, "error": ""}});
        assert!(problems_of(&object).is_empty());

        let status = json!({"conditions": [condition("Ready", "False"), condition("Stalled", "True")], "phase": "Failed"});
        let object = json!({"metadata": {"annotations": {"example.com/paused": ""}}, "status": status});
        assert_eq!(
            problems_of(&object),
            ["Ready=False (Why)", "Stalled=True (Why)", "status.phase", "example.com/paused"]
        );
    }
}
