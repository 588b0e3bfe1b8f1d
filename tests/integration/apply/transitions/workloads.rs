//! The specs of the kinds that keep pods running.

use serde_json::{Value, json};

use super::{
    draw::{Draw, join, only_if},
    pod,
};

fn pods(draw: Draw) -> Value {
    let template = draw.template();
    let app = &pod::labels(template)["app"];
    let selector = match draw.chance("expression", 0.1) {
        true => json!({"matchExpressions": [{"key": "app", "operator": "In", "values": [app]}]}),
        false => json!({"matchLabels": {"app": app}}),
    };
    json!({
        "selector": selector,
        "template": pod::template(template, template.maybe("restartPolicy", json!(["Always"]))),
        "minReadySeconds": draw.maybe("minReadySeconds", json!([0, 10])),
    })
}

fn replicas(draw: Draw) -> Value {
    draw.fields(json!({"replicas": [0, 1, 3]}))
}

fn history(draw: Draw) -> Value {
    draw.fields(json!({"revisionHistoryLimit": [2, 10]}))
}

/// `other` is the type that allows no `rollingUpdate`.
fn strategy(draw: Draw, other: &str, rolling_updates: Value) -> Value {
    let kind = draw.pick("type", json!([null, "RollingUpdate", other, other]));
    let rolling_update = only_if(kind != other, draw.maybe("rollingUpdate", rolling_updates));
    only_if(draw.chance("set", 0.6), json!({"type": kind, "rollingUpdate": rolling_update}))
}

pub fn deployment(draw: Draw) -> Value {
    let rolling =
        json!([{}, {"maxSurge": 2}, {"maxUnavailable": 0}, {"maxSurge": 0, "maxUnavailable": "50%"}]);
    let strategy = json!({"strategy": strategy(draw.at("strategy"), "Recreate", rolling)});
    let plain = draw.fields(json!({"paused": [true, false], "progressDeadlineSeconds": [60, 600]}));
    join([pods(draw), replicas(draw), history(draw), strategy, plain])
}

pub fn stateful_set(draw: Draw) -> Value {
    let rolling = json!([{}, {"partition": 0}, {"partition": 2}]);
    let claim = |draw, name: &str| json!({"metadata": {"name": name}, "spec": pod::claim(draw)});
    // Most cases leave the immutable fields out, or nearly each would end in a replacement.
    let immutable = json!({
        "serviceName": draw.maybe("serviceName", json!(["a", "b"])),
        "podManagementPolicy": draw.maybe("podManagementPolicy", json!(["OrderedReady", "Parallel"])),
        "volumeClaimTemplates": draw.list("volumeClaimTemplates", &["data", "logs"], claim),
    });
    let mutable = json!({
        "updateStrategy": strategy(draw.at("strategy"), "OnDelete", rolling),
        "ordinals": draw.maybe("ordinals", json!([{"start": 0}, {"start": 1}])),
        "persistentVolumeClaimRetentionPolicy": draw.optional("retention", |draw| {
            draw.fields(json!({"whenDeleted": ["Retain", "Delete"], "whenScaled": ["Retain", "Delete"]}))
        }),
    });
    join([
        pods(draw),
        replicas(draw),
        history(draw),
        mutable,
        only_if(draw.chance("immutable", 0.3), immutable),
    ])
}

pub fn daemon_set(draw: Draw) -> Value {
    let rolling = json!([{}, {"maxUnavailable": "10%"}, {"maxSurge": 1, "maxUnavailable": 0}]);
    let strategy = json!({"updateStrategy": strategy(draw.at("strategy"), "OnDelete", rolling)});
    join([pods(draw), history(draw), strategy])
}

pub fn replica_set(draw: Draw) -> Value {
    join([pods(draw), replicas(draw)])
}

/// Without a selector, it gets the template's labels for one.
pub fn replication_controller(draw: Draw) -> Value {
    let mut spec = replica_set(draw);
    spec["selector"] = draw.maybe("selector", json!([{"app": pod::labels(draw.template())["app"]}]));
    spec
}
