//! Derives readiness [signals](Signal) from the phases, flags, errors and counts in a custom resource's status.

use serde_json::Value;

use super::{
    annotation::READY_WHEN_ANNOTATION,
    status::{Signal, count, describe, quote, true_condition},
    words::{Meaning, ends_in, has, meaning, mentions, split},
};
use crate::json::{self, items, text};

/// The names of the fields that hold a phase, and the last words of such names as `lifecycleState`.
const PHASES: &str = "phase state status health compliant";
/// Words in the name of a field that is about the past or the future.
const NOT_PRESENT: &str = "attempts backups conditions desired events history jobs last next previous recent requested \
    revisions runs spec target timestamps transitions versions";
/// Words in the name of a field that is about the present although it says `last`, such as `lastOperation`.
const PRESENT: &str = "operation reconcile reconciliation";
/// The last words of kinds that run to completion, for which `Running` does not mean ready.
const TASKS: &str = "backup build experiment job migration restore run snapshot task test workflow";

/// The status fields that give the desired number of replicas. `spec.replicas` takes precedence.
const WANTED: &str = "desiredReplicas desiredNumberScheduled replicas instances size";
/// The status fields that must reach the desired number, and the word for what they count.
const REACHED: [(&str, &str); 3] = [
    ("readyReplicas numberReady readyInstances availableInstances ready updatedReadyReplicas", "ready"),
    ("availableReplicas numberAvailable updatedAvailableReplicas", "available"),
    ("updatedReplicas updatedNumberScheduled", "updated"),
];

/// The signals in the fields of the status, and in the maps and lists directly inside it.
pub(super) fn signals(kind: &str, object: &Value) -> Vec<Signal> {
    let is_task = ends_in(kind, TASKS);
    // An error comes first, because it makes the most useful reason.
    let mut signals: Vec<_> =
        entries(&object["status"]).filter_map(|(name, value)| error(name, value)).collect();
    signals.extend(counts(&object["status"], object["spec"]["replicas"].as_i64()));
    for (name, value) in entries(&object["status"]) {
        signals.extend(flag(name, value).or_else(|| fraction(name, value)));
        if has("phase state status health", name) && value.is_string() {
            signals.extend(own_phase(object, name, text(value), is_task));
        } else if is_current(name) {
            signals.extend(phase("status", name, value, is_task));
            signals.extend(of_parts(name, value, is_task));
        }
    }
    let running =
        true_condition(object, "Running").filter(|it| meaning(text(&it["reason"])) != Some(Meaning::Good));
    signals.extend(running.filter(|_| is_task).map(|running| Signal::Inconclusive(describe(running))));
    // Istio's analyzer reports here.
    if items(&object["status"]["validationMessages"]).iter().any(|message| message["level"] == "ERROR") {
        signals.push(Signal::NotReady("status.validationMessages has an error".to_owned()));
    }
    signals
}

/// The signals in a status field that describes one component of the object, or a list or a map of components.
fn of_parts(name: &str, value: &Value, is_task: bool) -> Vec<Signal> {
    let (path, mut signals) = (format!("status.{name}"), Vec::new());
    // A task may end well although one of its steps failed.
    let components = items(value).iter().chain(entries(value).map(|(_, member)| member)).filter(|_| !is_task);
    for (index, part) in std::iter::once(value).chain(components).enumerate() {
        for (field, value) in entries(part).filter(|(field, _)| is_current(field)) {
            // Any nested field can show that something is wrong, but only a component's own phase shows that it is
            // ready.
            let can_vouch = has(PHASES, field) && (index == 0 || ends_in(name, "status statuses"));
            let signal = phase(&path, field, value, is_task);
            signals.extend(signal.filter(|signal| can_vouch || !matches!(signal, Signal::PartReady)));
        }
    }
    signals.extend(error(&format!("{name}.error"), &value["error"]));
    signals.extend(entries(value).filter_map(|(field, value)| fraction(field, value)));
    signals
}

pub(super) fn is_current(name: &str) -> bool {
    !mentions(name, NOT_PRESENT) || mentions(name, PRESENT)
}

pub(super) fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flat_map(json::sorted)
}

/// An unknown phase counts as in progress if its first or last word ends in `ing`, as in `Rebalancing`.
fn phase_meaning(phase: &str, is_task: bool) -> Option<Meaning> {
    let words = split(phase);
    let is_under_way = [words.first(), words.last()].into_iter().flatten().any(|word| word.ends_with("ing"));
    match meaning(phase) {
        Some(Meaning::Running) if is_task => Some(Meaning::Busy),
        _ if is_task && has("accepted admitted configured provisioned", phase) => Some(Meaning::Busy),
        known => known.or(is_under_way.then_some(Meaning::Busy)),
    }
}

/// The signal in the phase of the object as a whole.
fn own_phase(object: &Value, name: &str, phase: &str, is_task: bool) -> Option<Signal> {
    let reason = format!("its {name} is {}", quote(phase));
    // A controller that also writes conditions usually retries after the phase `Error`, so that is not final.
    let is_final = has("failed failure", phase)
        || has("error PartiallyFailed FailedValidation", phase)
            && items(&object["status"]["conditions"]).is_empty();
    Some(match phase_meaning(phase, is_task) {
        _ if is_final => Signal::Failed(reason),
        Some(Meaning::Bad | Meaning::Busy) => Signal::NotReady(reason),
        Some(Meaning::Good | Meaning::Running) => Signal::Ready,
        Some(Meaning::Milestone) => return None,
        None if phase.is_empty() => return None,
        None => Signal::Inconclusive(format!(
            "{reason}: if that means ready, say so in the annotation {READY_WHEN_ANNOTATION}"
        )),
    })
}

/// The signal in the phase of a component. A component may be stopped while the whole object is ready.
fn phase(path: &str, name: &str, value: &Value, is_task: bool) -> Option<Signal> {
    let phase = value.as_str().filter(|_| ends_in(name, PHASES))?;
    let reason = format!("{path}.{name} is {}", quote(phase));
    match phase_meaning(phase, is_task)? {
        Meaning::Busy if mentions(phase, "disabled inactive paused stopped suspended unknown") => {
            Some(Signal::Inconclusive(reason))
        }
        Meaning::Bad | Meaning::Busy => Some(Signal::NotReady(reason)),
        Meaning::Good | Meaning::Running => Some(Signal::PartReady),
        Meaning::Milestone => None,
    }
}

/// A field such as `readyToUse: false` or `paused: true`.
fn flag(name: &str, value: &Value) -> Option<Signal> {
    let holds = value.as_bool().or_else(|| text(value).to_ascii_lowercase().parse().ok())?;
    let is_telling = is_current(name) && (split(name).len() == 1 || mentions(name, "ready"));
    match (meaning(name).filter(|_| is_telling)?, holds) {
        (Meaning::Good, true) if has("ready readyToUse", name) => Some(Signal::Ready),
        (Meaning::Good, true) => Some(Signal::PartReady),
        (Meaning::Good, false) | (Meaning::Bad | Meaning::Busy, true) => {
            Some(Signal::NotReady(format!("status.{name} is {holds}")))
        }
        _ => None,
    }
}

/// A field such as `tasksReady: 2/3`.
fn fraction(name: &str, value: &Value) -> Option<Signal> {
    let (have, wanted) = text(value).split_once('/').filter(|_| mentions(name, "ready replicas"))?;
    let (have, wanted) = (have.parse::<u32>().ok()?, wanted.parse::<u32>().ok()?);
    match have < wanted {
        true => Some(Signal::NotReady(format!("{have} of {wanted} ready"))),
        false => (wanted > 0).then_some(Signal::PartReady),
    }
}

/// A field such as `error` or `failureMessage`. It is not final, because controllers clear it when a retry succeeds.
fn error(name: &str, value: &Value) -> Option<Signal> {
    let is_error =
        ends_in(name, "error errors") || has("errorMessage errorReason failureMessage failureReason", name);
    if !is_error || value.is_number() || json::is_zero(value) {
        return None;
    }
    let first = items(value).first().unwrap_or(value);
    let reason = match first.as_str().or(first["message"].as_str()) {
        Some(message) => format!("status.{name} is set: {}", quote(message)),
        None => format!("status.{name} is set"),
    };
    Some(if is_current(name) { Signal::NotReady(reason) } else { Signal::Inconclusive(reason) })
}

fn counts(status: &Value, in_spec: Option<i64>) -> Vec<Signal> {
    let numbers = |names: &'static str| names.split(' ').filter_map(|name| status[name].as_i64());
    let Some(wanted) = in_spec.or_else(|| numbers(WANTED).next()) else {
        return Vec::new();
    };
    let signals = REACHED.iter().filter_map(|(names, state)| match numbers(names).min()? {
        have if have < wanted => Some(Signal::NotReady(format!("{have} of {wanted} {state}"))),
        have if *state == "updated" => {
            (have < count(&status["replicas"])).then(|| Signal::NotReady("old replicas are left".to_owned()))
        }
        // Until the controller has seen the object, every count in the status is 0.
        _ => (wanted > 0 || in_spec.is_some()).then_some(Signal::PartReady),
    });
    signals.collect()
}
