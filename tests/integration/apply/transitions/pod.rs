//! Pod templates.

use serde_json::{Value, json};

use super::{
    container::{Surroundings, container, field_ref, init_container, profiles},
    draw::{Draw, join, only_if},
};

/// The labels of the template that `draw` gives, of which a selector may name `app`.
pub fn labels(draw: Draw) -> Value {
    let app = if draw.chance("renamed", 0.1) { "shop" } else { "web" };
    json!({"app": app, "tier": draw.maybe("tier", json!(["front", "back"]))})
}

pub fn template(draw: Draw, restart_policy: Value) -> Value {
    let volumes = draw.list("volumes", &["cache", "settings", "token"], volume);
    let host_network = draw.maybe("hostNetwork", json!([true, true, false]));
    let pod = Surroundings { host_network: host_network == true, volumes: &volumes };
    let containers = vec![
        container(draw.at("app"), "app", 8080, &pod),
        draw.optional("helper", |draw| container(draw, "helper", 8090, &pod)),
    ];
    let parts = json!({
        "restartPolicy": restart_policy,
        "hostNetwork": host_network,
        "volumes": volumes,
        "containers": draw.at("containers").ordered(containers),
        "initContainers": draw.list("initContainers", &["setup", "migrate"], |draw, name| {
            init_container(draw, name, if name == "setup" { 8100 } else { 8110 }, &pod)
        }),
        "serviceAccount": only_if(draw.chance("deprecated", 0.2), draw.pick("serviceAccount", json!(["a", "old"]))),
        "imagePullSecrets": draw.list("imagePullSecrets", &["a", "b"], |_, name| json!({"name": name})),
        "hostAliases": draw.list("hostAliases", &["192.0.2.1", "192.0.2.2"], |draw, ip| {
            json!({"ip": ip, "hostnames": draw.pick("hostnames", json!([["a"], ["a", "b"]]))})
        }),
        "securityContext": draw.optional("securityContext", |draw| {
            join([profiles(draw), draw.fields(json!({"fsGroup": [0, 2000], "supplementalGroups": [[1], [1, 2]]}))])
        }),
    });
    let plain = draw.fields(json!({
        "serviceAccountName": ["a", "b", "default"],
        "automountServiceAccountToken": [true, false],
        "terminationGracePeriodSeconds": [5, 30, 60],
        "schedulerName": ["default-scheduler", "own"],
        "enableServiceLinks": [true, false],
    }));
    let annotations =
        draw.optional("annotations", |draw| draw.fields(json!({"example.com/a": ["1", "2", ""]})));
    json!({
        "metadata": {"labels": labels(draw), "annotations": annotations},
        "spec": join([parts, plain, dns(draw), scheduling(draw)]),
    })
}

fn dns(draw: Draw) -> Value {
    let policy =
        draw.maybe("dnsPolicy", json!(["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"]));
    let options = draw.maybe("dns options", json!([[{"name": "ndots", "value": "2"}], [{"name": "edns0"}]]));
    let config = json!({"nameservers": ["192.0.2.53"], "options": options});
    json!({"dnsConfig": only_if(policy == "None" || draw.has("dnsConfig"), config), "dnsPolicy": policy})
}

fn scheduling(draw: Draw) -> Value {
    json!({
        "nodeSelector": draw.optional("nodeSelector", |draw| draw.fields(json!({"disk": ["ssd", "hdd"], "zone": ["a"]}))),
        "affinity": draw.optional("affinity", affinity),
        "tolerations": draw.list("tolerations", &["spot", "gpu"], |draw, key| {
            let test = json!([{"operator": "Exists"}, {"operator": "Equal", "value": "1"}, {"value": "2"}]);
            let effect = json!([{"effect": "NoSchedule"}, {"effect": "NoExecute", "tolerationSeconds": 60}]);
            join([json!({"key": key}), draw.pick("test", test), draw.maybe("effect", effect)])
        }),
        "topologySpreadConstraints": draw.list("spread", &["zone", "zone if possible", "host"], spread),
    })
}

fn spread(draw: Draw, name: &str) -> Value {
    let (key, otherwise) = match name {
        "zone" => ("zone", json!("DoNotSchedule")),
        "zone if possible" => ("zone", json!("ScheduleAnyway")),
        _ => ("host", draw.pick("whenUnsatisfiable", json!(["DoNotSchedule", "ScheduleAnyway"]))),
    };
    json!({
        "topologyKey": key,
        "maxSkew": draw.pick("maxSkew", json!([1, 2])),
        "minDomains": only_if(otherwise == "DoNotSchedule", draw.maybe("minDomains", json!([2]))),
        "whenUnsatisfiable": otherwise,
        "labelSelector": draw.optional("labelSelector", selector),
        "nodeTaintsPolicy": draw.maybe("nodeTaintsPolicy", json!(["Honor", "Ignore"])),
    })
}

/// A label selector, which may be empty.
pub fn selector(draw: Draw) -> Value {
    draw.fields(json!({
        "matchLabels": [{"app": "web"}, {"tier": "back"}, {"app": "web", "tier": "front"}],
        "matchExpressions": [[{"key": "a", "operator": "Exists"}], [{"key": "a", "operator": "In", "values": ["1"]}]],
    }))
}

fn affinity(draw: Draw) -> Value {
    let node = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [draw.pick("zone", json!(["a", "b"]))]}]});
    let pods = |draw: Draw| {
        let term = json!({"topologyKey": "zone", "labelSelector": selector(draw)});
        draw.fields(json!({
            "requiredDuringSchedulingIgnoredDuringExecution": [[term]],
            "preferredDuringSchedulingIgnoredDuringExecution": [[{"weight": 1, "podAffinityTerm": term}]],
        }))
    };
    json!({
        "nodeAffinity": draw.optional("nodeAffinity", |draw| draw.fields(json!({
            "requiredDuringSchedulingIgnoredDuringExecution": [{"nodeSelectorTerms": [node]}],
            "preferredDuringSchedulingIgnoredDuringExecution": [[{"weight": 1, "preference": node}]],
        }))),
        "podAffinity": draw.optional("podAffinity", pods),
        "podAntiAffinity": draw.optional("podAntiAffinity", pods),
    })
}

pub fn claim(draw: Draw) -> Value {
    json!({
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": draw.pick("storage", json!(["1Gi", "1024Mi", "2Gi"]))}},
        "volumeMode": draw.maybe("volumeMode", json!(["Filesystem"])),
        "storageClassName": draw.maybe("storageClassName", json!(["fast", ""])),
    })
}

fn volume(draw: Draw, name: &str) -> Value {
    let mode = draw.fields(json!({"defaultMode": [0o400, 0o644]}));
    let files = draw.fields(json!({"items": [[{"key": "a", "path": "a"}]], "optional": [true, false]}));
    let source = draw.one_of(json!({
        "emptyDir": draw.fields(json!({"medium": ["", "Memory"], "sizeLimit": ["1Gi"]})),
        "configMap": join([json!({"name": name}), mode.clone(), files.clone()]),
        "secret": join([json!({"secretName": name}), mode.clone(), files]),
        "hostPath": {"path": "/data", "type": draw.maybe("type", json!(["", "Directory"]))},
        "persistentVolumeClaim": {"claimName": name, "readOnly": draw.maybe("readOnly", json!([true, false]))},
        "downwardAPI": join([json!({"items": [{"path": "a", "fieldRef": field_ref(draw)}]}), mode.clone()]),
        "projected": join([json!({"sources": draw.list("sources", &["a", "b", "c"], projection)}), mode]),
        "ephemeral": {"volumeClaimTemplate": {"spec": claim(draw)}},
        "csi": {"driver": "example.com", "volumeAttributes": draw.maybe("attributes", json!([{"a": "1"}, {"b": "1"}]))},
        "rbd": {"monitors": ["192.0.2.1:6789"], "image": name, "pool": draw.maybe("pool", json!(["own"]))},
    }));
    // The server makes an emptyDir of a volume that has no source.
    join([json!({"name": name}), only_if(!draw.chance("no source", 0.1), source)])
}

fn projection(draw: Draw, name: &str) -> Value {
    draw.one_of(json!({
        "configMap": {"name": name},
        "secret": {"name": name},
        "downwardAPI": {"items": [{"path": name, "fieldRef": field_ref(draw)}]},
        "serviceAccountToken": {"path": name, "expirationSeconds": draw.maybe("expiry", json!([3600, 7200]))},
    }))
}
