//! Readiness rules for Pods, Jobs, and the workloads that run Pods, such as Deployments.

use serde_json::Value;

use super::{
    Readiness,
    status::{
        count, explained, false_condition, generation, observed_generation, quote, true_condition, unobserved,
    },
};
use crate::{
    json::{items, text},
    kind::{GroupKind, JOB},
};

/// The reasons for a waiting container that count as a failure, because waiting longer is unlikely to help.
const FAILED_WAITS: [&str; 3] = ["CrashLoopBackOff", "InvalidImageName", "ErrImageNeverPull"];

/// `None` for any other kind.
pub(super) fn evaluate(kind: GroupKind<'_>, object: &Value) -> Option<Readiness> {
    let shortfall = match kind {
        ("", "Pod") => return Some(pod(object)),
        JOB => return Some(job(object)),
        ("apps", "Deployment") => deployment(object),
        ("apps", "StatefulSet") => stateful_set(object),
        ("apps", "DaemonSet") => daemon_set(object),
        ("apps", "ReplicaSet") | ("", "ReplicationController") => replica_set(object),
        _ => return None,
    };
    Some(match shortfall {
        Some(shortfall) => rollout(object, shortfall),
        // Until the controller has seen the object, every count is 0, which could match a desired count of 0.
        None if observed_generation(&object["status"]).is_none() && generation(object) > 0 => {
            unobserved(object)
        }
        None => Readiness::Ready,
    })
}

/// The readiness of a workload whose rollout is incomplete. `shortfall` says what is missing.
fn rollout(object: &Value, mut shortfall: String) -> Readiness {
    if object["spec"]["paused"] == true {
        shortfall.push_str(", and it is paused");
    }
    // The message starts with the name of a Pod, which changes with each attempt, so that part is left out.
    if let Some(failure) = true_condition(object, "ReplicaFailure") {
        let message = text(&failure["message"]);
        let cause = message.split_once("\" is ").map_or(message, |(_, cause)| cause);
        shortfall = format!("{shortfall}: {}: {}", quote(text(&failure["reason"])), quote(cause));
    }
    match is_past_deadline(object) {
        true => Readiness::Failed(format!("ProgressDeadlineExceeded: {shortfall}")),
        false => Readiness::InProgress(shortfall),
    }
}

fn is_past_deadline(object: &Value) -> bool {
    false_condition(object, "Progressing").is_some_and(|stuck| stuck["reason"] == "ProgressDeadlineExceeded")
}

fn wanted_replicas(object: &Value) -> i64 {
    object["spec"]["replicas"].as_i64().unwrap_or(1).max(0)
}

fn short(have: i64, wanted: i64, state: &str) -> Option<String> {
    (have < wanted).then(|| format!("{have} of {wanted} {state}"))
}

fn left(replicas: i64, which: &str) -> Option<String> {
    let plural = if replicas == 1 { "" } else { "s" };
    (replicas > 0).then(|| format!("{replicas} {which} replica{plural} left"))
}

fn deployment(object: &Value) -> Option<String> {
    let status = &object["status"];
    let wanted = wanted_replicas(object);
    let total = count(&status["replicas"]);
    let updated = count(&status["updatedReplicas"]);
    if total > updated {
        return short(updated, wanted, "updated").or_else(|| left(total - updated, "old"));
    }
    let available = count(&status["availableReplicas"]).min(updated);
    short(available, wanted, "available")
        .or_else(|| left(total - wanted, "extra"))
        .or_else(|| is_past_deadline(object).then(|| "its rollout has not ended".to_owned()))
}

fn replica_set(object: &Value) -> Option<String> {
    let status = &object["status"];
    let wanted = wanted_replicas(object);
    short(count(&status["availableReplicas"]), wanted, "available")
        .or_else(|| left(count(&status["replicas"]) - wanted, "extra"))
}

/// Pods below the partition, and all of them under `OnDelete`, are not due to be replaced.
fn stateful_set(object: &Value) -> Option<String> {
    let status = &object["status"];
    let strategy = &object["spec"]["updateStrategy"];
    let wanted = wanted_replicas(object);
    let serving = match count(&object["spec"]["minReadySeconds"]) {
        0 => short(count(&status["readyReplicas"]), wanted, "ready"),
        _ => short(count(&status["availableReplicas"]), wanted, "available"),
    };
    let shortfall = serving.or_else(|| left(count(&status["replicas"]) - wanted, "extra"));
    if shortfall.is_some() || strategy["type"] == "OnDelete" {
        return shortfall;
    }
    let partition = count(&strategy["rollingUpdate"]["partition"]);
    let is_rolling = partition == 0 && wanted > 0 && status["currentRevision"] != status["updateRevision"];
    short(count(&status["updatedReplicas"]), wanted - partition, "updated")
        .or_else(|| is_rolling.then(|| "its new revision is not current yet".to_owned()))
}

/// A DaemonSet that matches no Node is ready.
fn daemon_set(object: &Value) -> Option<String> {
    let status = &object["status"];
    let wanted = count(&status["desiredNumberScheduled"]);
    let updated = match object["spec"]["updateStrategy"]["type"] == "OnDelete" {
        true => wanted,
        false => count(&status["updatedNumberScheduled"]),
    };
    short(count(&status["numberAvailable"]), wanted, "available")
        .or_else(|| short(updated, wanted, "updated"))
}

fn job(object: &Value) -> Readiness {
    // `FailureTarget` appears before `Failed`, while the last Pods are being stopped.
    if let Some(failure) = true_condition(object, "Failed").or(true_condition(object, "FailureTarget")) {
        let cause = explained("", failure);
        return Readiness::Failed(if cause.is_empty() { "it failed".to_owned() } else { cause });
    }
    if true_condition(object, "Complete").is_some() {
        return Readiness::Ready;
    }
    let wanted = object["spec"]["completions"].as_i64().unwrap_or(1);
    let mut reason = format!("{} of {wanted} completed", count(&object["status"]["succeeded"]));
    match count(&object["status"]["failed"]) {
        0 => {}
        1 => reason.push_str(", after 1 failed attempt"),
        failed => reason.push_str(&format!(", after {failed} failed attempts")),
    }
    if object["spec"]["suspend"] == true {
        reason.push_str(", and it is suspended");
    }
    Readiness::InProgress(reason)
}

/// The reason omits the containers' messages, which hold timestamps and whatever the program printed.
fn pod(object: &Value) -> Readiness {
    let status = &object["status"];
    let containers =
        items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
    match text(&status["phase"]) {
        "Succeeded" => return Readiness::Ready,
        "Failed" => {
            let cause = match text(&status["reason"]) {
                "" => containers.clone().find_map(bad_exit),
                reason => Some(quote(reason)),
            };
            return Readiness::Failed(cause.unwrap_or_else(|| "it failed".to_owned()));
        }
        _ if true_condition(object, "Ready").is_some() => return Readiness::Ready,
        _ => {}
    }
    let waiting = containers.clone().filter(|container| !waits_for(container).is_empty());
    let why = |container: &Value| format!("{} waits: {}", name(container), quote(waits_for(container)));
    if let Some(container) = waiting.clone().find(|container| FAILED_WAITS.contains(&waits_for(container))) {
        return Readiness::Failed(why(container));
    }
    let unscheduled = || false_condition(object, "PodScheduled").map(|it| explained("not scheduled", it));
    let unready = || containers.clone().find(|container| container["ready"] != true);
    let reason = waiting.map(why).next().or_else(unscheduled);
    let reason = reason.or_else(|| unready().map(|container| format!("{} is not ready", name(container))));
    Readiness::InProgress(reason.unwrap_or_else(|| match text(&status["phase"]) {
        "" | "Pending" => "it has not started".to_owned(),
        _ => "it is not ready".to_owned(),
    }))
}

fn name(container: &Value) -> String {
    format!("container {}", quote(text(&container["name"])))
}

fn waits_for(container: &Value) -> &str {
    text(&container["state"]["waiting"]["reason"])
}

fn bad_exit(container: &Value) -> Option<String> {
    let end = &container["state"]["terminated"];
    let code = end["exitCode"].as_i64().filter(|code| *code != 0)?;
    Some(match text(&end["reason"]) {
        "" | "Error" => format!("{} exited with code {code}", name(container)),
        reason => format!("{} exited with code {code}: {}", name(container), quote(reason)),
    })
}
