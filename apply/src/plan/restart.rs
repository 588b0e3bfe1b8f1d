//! Decides whether a change to a workload restarts its Pods.

use serde_json::Value;

use crate::{
    FieldChange,
    kind::{GroupKind, JOB, POD, STATEFUL_SET},
};

/// These kinds use a changed template only for Pods that they create later.
const NEVER_ROLLED: [GroupKind<'static>; 3] = [("apps", "ReplicaSet"), ("", "ReplicationController"), JOB];

/// Whether patching `live` restarts Pods. `stored` is the server's answer, or null if a dry run could not get one.
pub(crate) fn by_patch(kind: GroupKind<'_>, live: &Value, stored: &Value, fields: &[FieldChange]) -> bool {
    if kind == POD {
        return fields.iter().any(|field| field.path.starts_with("spec.") && field.path.ends_with(".image"));
    } else if !has_pods(live) || NEVER_ROLLED.contains(&kind) {
        return false;
    } else if stored.is_null() {
        return held_back(live) < replicas(live) && touches_template(fields);
    }
    // The answer has the server's defaults, so a field that is only spelled differently does not count.
    let has_new_template = live["spec"]["template"] != stored["spec"]["template"];
    let resumes_rollout = held_back(stored) < held_back(live) && has_outdated_pods(live);
    (has_new_template || resumes_rollout) && held_back(stored) < replicas(live).min(replicas(stored))
}

/// Whether deleting `live` and creating `desired` restarts Pods.
pub(crate) fn by_replacement(
    kind: GroupKind<'_>,
    live: &Value,
    desired: &Value,
    fields: &[FieldChange],
) -> bool {
    match kind {
        POD => true,
        JOB => live["status"]["active"].as_i64() > Some(0),
        // The new StatefulSet adopts the old one's Pods.
        STATEFUL_SET => held_back(desired) < replicas(live) && touches_template(fields),
        _ => has_pods(live),
    }
}

/// A custom kind counts as a workload if it has a Pod template where a Deployment has one.
fn has_pods(workload: &Value) -> bool {
    workload["spec"]["template"]["spec"]["containers"].is_array() && replicas(workload) > 0
}

fn replicas(workload: &Value) -> i64 {
    workload["spec"]["replicas"].as_i64().unwrap_or(1)
}

/// How many Pods the workload's controller leaves on an old template.
fn held_back(workload: &Value) -> i64 {
    let (spec, strategy) = (&workload["spec"], &workload["spec"]["updateStrategy"]);
    match spec["paused"] == true || strategy["type"] == "OnDelete" {
        true => i64::MAX,
        false => strategy["rollingUpdate"]["partition"].as_i64().unwrap_or(0),
    }
}

fn has_outdated_pods(workload: &Value) -> bool {
    let count = |field: &str| workload["status"][field].as_i64().unwrap_or(0);
    count("updatedReplicas") < count("replicas")
        || count("updatedNumberScheduled") < count("currentNumberScheduled")
}

fn touches_template(fields: &[FieldChange]) -> bool {
    fields.iter().any(|field| field.path.starts_with("spec.template"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lowering_a_partition_restarts_pods_only_if_some_are_outdated() {
        let database = |partition: u8, updated: u8| {
            let template = json!({"spec": {"containers": []}});
            let spec = json!({"replicas": 3, "template": template, "updateStrategy": {"rollingUpdate": {"partition": partition}}});
            json!({"spec": spec, "status": {"replicas": 3, "updatedReplicas": updated}})
        };
        let restarts =
            |from, to, updated| by_patch(STATEFUL_SET, &database(from, updated), &database(to, updated), &[]);
        assert!(restarts(3, 0, 0) && restarts(2, 1, 1));
        assert!(!restarts(3, 0, 3) && !restarts(1, 2, 1) && !restarts(5, 3, 0));
    }
}
