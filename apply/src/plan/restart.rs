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
    }
    if stored.is_null() {
        return has_pods(live) && is_rolled(kind, live) && touches_template(fields);
    }
    // The answer has the server's defaults, so a field that is only spelled differently does not count.
    let has_new_template = live["spec"]["template"] != stored["spec"]["template"];
    has_new_template && has_pods(live) && has_pods(stored) && is_rolled(kind, stored)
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
        // The new StatefulSet adopts the old one's Pods.
        STATEFUL_SET => has_pods(live) && is_rolled(kind, desired) && touches_template(fields),
        _ => has_pods(live),
    }
}

/// A custom kind counts as a workload if it has a Pod template where a Deployment has one.
fn has_pods(workload: &Value) -> bool {
    workload["spec"]["template"]["spec"]["containers"].is_array() && workload["spec"]["replicas"] != 0
}

/// Whether the workload's controller replaces running Pods when the template changes.
fn is_rolled(kind: GroupKind<'_>, workload: &Value) -> bool {
    let spec = &workload["spec"];
    let partition = spec["updateStrategy"]["rollingUpdate"]["partition"].as_i64().unwrap_or(0);
    !NEVER_ROLLED.contains(&kind)
        && spec["paused"] != true
        && spec["updateStrategy"]["type"] != "OnDelete"
        && partition < spec["replicas"].as_i64().unwrap_or(1)
}

fn touches_template(fields: &[FieldChange]) -> bool {
    fields.iter().any(|field| field.path.starts_with("spec.template"))
}
