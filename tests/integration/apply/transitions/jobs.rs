//! The specs of Jobs and CronJobs.

use serde_json::{Value, json};

use super::{
    draw::{Draw, join, only_if},
    pod,
};

pub fn job(draw: Draw) -> Value {
    let selector = json!({"matchLabels": {"app": pod::labels(draw.template())["app"]}});
    let manual = json!({"manualSelector": true, "selector": selector});
    join([run(draw), only_if(draw.chance("manualSelector", 0.1), manual)])
}

pub fn cron_job(draw: Draw) -> Value {
    let metadata = draw.maybe("job metadata", json!([{"labels": {"a": "1"}}, {"annotations": {"a": "1"}}]));
    let required = json!({
        "schedule": draw.pick("schedule", json!(["0 * * * *", "@daily"])),
        "jobTemplate": {"metadata": metadata, "spec": run(draw.at("job"))},
    });
    let optional = draw.fields(json!({
        "concurrencyPolicy": ["Allow", "Forbid", "Replace"],
        "suspend": [true, false],
        "startingDeadlineSeconds": [60],
        "successfulJobsHistoryLimit": [0, 3],
        "failedJobsHistoryLimit": [1, 5],
    }));
    join([required, optional])
}

/// What a Job and a CronJob's template for one have in common.
fn run(draw: Draw) -> Value {
    let restart_policy = draw.template().pick("restartPolicy", json!(["Never", "Never", "OnFailure"]));
    let never_restarts = restart_policy == "Never";
    let mode = draw.maybe("completionMode", json!(["NonIndexed", "Indexed", "Indexed"]));
    let indexed = mode == "Indexed";
    let per_index = indexed && never_restarts && draw.has("backoffLimitPerIndex");
    let failure_policy = only_if(never_restarts, draw.optional("podFailurePolicy", failure_policy));
    let replacement_policies =
        if failure_policy.is_null() { json!(["Failed", "TerminatingOrFailed"]) } else { json!(["Failed"]) };
    let dependent = json!({
        "template": pod::template(draw.template(), restart_policy),
        "completionMode": mode,
        "completions": only_if(indexed || draw.has("completions"), draw.pick("completions", json!([1, 2, 4]))),
        "backoffLimitPerIndex": only_if(per_index, draw.pick("backoffLimitPerIndex", json!([0, 2]))),
        "maxFailedIndexes": only_if(per_index, draw.maybe("maxFailedIndexes", json!([0, 1]))),
        "successPolicy": only_if(indexed, draw.maybe("successPolicy", json!([{"rules": [{"succeededCount": 1}]}]))),
        "podFailurePolicy": failure_policy,
        "podReplacementPolicy": draw.maybe("podReplacementPolicy", replacement_policies),
    });
    let plain = draw.fields(json!({
        "parallelism": [1, 2, 4],
        "backoffLimit": [0, 6],
        "suspend": [true, false],
        "activeDeadlineSeconds": [600],
    }));
    join([dependent, plain])
}

fn failure_policy(draw: Draw) -> Value {
    let cause = draw.one_of(json!({
        "onExitCodes": {"operator": "In", "values": [1, 2]},
        "onPodConditions": [{"type": "DisruptionTarget", "status": draw.maybe("status", json!(["True", "False"]))}],
    }));
    json!({"rules": [join([json!({"action": draw.pick("action", json!(["Ignore", "FailJob"]))}), cause])]})
}
