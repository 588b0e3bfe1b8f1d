//! Containers.

use serde_json::{Value, json};

use super::draw::{Draw, join, only_if};

/// What a container must agree with.
pub struct Surroundings<'a> {
    pub host_network: bool,
    pub volumes: &'a Value,
}

/// `port` is the first of the ten numbers that no other container of the pod uses.
pub fn container(draw: Draw, name: &str, port: u16, pod: &Surroundings) -> Value {
    let running = json!({
        "ports": draw.list("ports", &["http", "dns-tcp", "dns-udp"], |draw, name| ports(draw, name, port, pod)),
        "readinessProbe": draw.optional("readinessProbe", probe),
        "livenessProbe": draw.optional("livenessProbe", probe),
        "startupProbe": only_if(draw.chance("starts slowly", 0.3), draw.optional("startupProbe", probe)),
        "lifecycle": draw.optional("lifecycle", |draw| {
            json!({"postStart": draw.optional("postStart", hook), "preStop": draw.optional("preStop", hook)})
        }),
    });
    join([basics(draw, name, pod), running])
}

/// Only one that keeps running may have probes and hooks.
pub fn init_container(draw: Draw, name: &str, port: u16, pod: &Surroundings) -> Value {
    match draw.chance("keeps running", 0.3) {
        true => join([container(draw, name, port, pod), json!({"restartPolicy": "Always"})]),
        false => basics(draw, name, pod),
    }
}

fn basics(draw: Draw, name: &str, pod: &Surroundings) -> Value {
    let digest = format!("example.com/app@sha256:{}", "ab".repeat(32));
    let images = json!([
        "example.com/app",
        "example.com/app:latest",
        "example.com/app:1",
        "example.com/app:2",
        digest
    ]);
    let volumes = pod.volumes.as_array().into_iter().flatten();
    let volumes: Vec<_> = volumes.map(|volume| volume["name"].as_str().unwrap()).collect();
    let parts = json!({
        "name": name,
        "image": draw.pick("image", images),
        "env": draw.list("env", &["A", "B", "C"], variable),
        "envFrom": draw.list("envFrom", &["first", "second"], |draw, name| {
            let source = join([json!({"name": name}), draw.fields(json!({"optional": [true, false]}))]);
            join([draw.one_of(json!({"configMapRef": source, "secretRef": source})), draw.fields(json!({"prefix": ["X_"]}))])
        }),
        "volumeMounts": draw.list("volumeMounts", &volumes, |draw, name| {
            let path = draw.pick("mountPath", json!([format!("/{name}"), format!("/mnt/{name}")]));
            let part = draw.optional("part", |draw| draw.one_of(json!({"subPath": "a", "subPathExpr": "$(A)"})));
            join([json!({"name": name, "mountPath": path}), part, draw.fields(json!({"readOnly": [true, false]}))])
        }),
        "resources": draw.optional("resources", resources),
        "securityContext": draw.optional("securityContext", |draw| {
            join([profiles(draw), draw.fields(json!({
                "runAsUser": [0, 1000],
                "allowPrivilegeEscalation": [true, false],
                "capabilities": [{"drop": ["ALL"]}, {"add": ["NET_ADMIN"]}],
            }))])
        }),
    });
    let plain = draw.fields(json!({
        "imagePullPolicy": ["Always", "IfNotPresent", "Never"],
        "args": [[], ["--a"], ["--a", "--b"]],
        "terminationMessagePath": ["/dev/termination-log", "/tmp/end"],
        "stdin": [true, false],
    }));
    join([parts, plain])
}

fn ports(draw: Draw, name: &str, first: u16, pod: &Surroundings) -> Value {
    let number = if name == "http" { first + u16::from(draw.chance("moved", 0.3)) } else { first + 5 };
    json!({
        "containerPort": number,
        "name": draw.maybe("name", json!([name])),
        "protocol": if name == "dns-udp" { json!("UDP") } else { draw.maybe("protocol", json!(["TCP"])) },
        "hostPort": draw.maybe("hostPort", json!([if pod.host_network { number } else { number + 1000 }])),
    })
}

fn variable(draw: Draw, name: &str) -> Value {
    let key =
        join([json!({"name": "settings", "key": "a"}), draw.fields(json!({"optional": [true, false]}))]);
    let source = draw.one_of(json!({
        "fieldRef": field_ref(draw),
        "resourceFieldRef": {"resource": "limits.cpu", "divisor": draw.maybe("divisor", json!(["1m", "1"]))},
        "configMapKeyRef": key,
        "secretKeyRef": key,
    }));
    // Two of these share more than a record keeps of a string.
    let values = json!(["1", "", format!("{}1", "x".repeat(70)), format!("{}2", "x".repeat(70)), null]);
    let content =
        draw.at("content").one_of(json!({"value": draw.pick("value", values), "valueFrom": source}));
    // A name may repeat.
    let name = if draw.chance("repeats", 0.03) { "A" } else { name };
    join([json!({"name": name}), content])
}

pub fn field_ref(draw: Draw) -> Value {
    json!({
        "fieldPath": draw.pick("fieldPath", json!(["metadata.name", "metadata.namespace"])),
        "apiVersion": draw.maybe("apiVersion", json!(["v1"])),
    })
}

fn resources(draw: Draw) -> Value {
    let requests = json!({"cpu": ["100m", "0.5", 1], "memory": ["64Mi", "0.5Gi"]});
    let limits = json!({"cpu": ["1000m", "2"], "memory": ["1024Mi", "2G"]});
    json!({
        "requests": draw.optional("requests", |draw| draw.fields(requests)),
        "limits": draw.optional("limits", |draw| draw.fields(limits)),
    })
}

fn http_get(draw: Draw) -> Value {
    let options = json!({
        "path": ["/", "/healthz"],
        "scheme": ["HTTP", "HTTPS"],
        "httpHeaders": [[{"name": "A", "value": "1"}]],
    });
    join([json!({"port": draw.pick("port", json!([8080, "http"]))}), draw.fields(options)])
}

fn probe(draw: Draw) -> Value {
    let handler = draw.one_of(json!({
        "exec": {"command": ["true"]},
        "httpGet": http_get(draw),
        "tcpSocket": {"port": 8080},
        "grpc": {"port": 9090, "service": draw.maybe("service", json!(["health"]))},
    }));
    let timing =
        json!({"initialDelaySeconds": [0, 5], "periodSeconds": [10, 30], "failureThreshold": [1, 3]});
    join([handler, draw.fields(timing)])
}

fn hook(draw: Draw) -> Value {
    draw.one_of(json!({"exec": {"command": ["true"]}, "httpGet": http_get(draw), "sleep": {"seconds": 1}}))
}

/// The fields that the security contexts of pods and containers share.
pub fn profiles(draw: Draw) -> Value {
    let profiles = json!([{"type": "RuntimeDefault"}, {"type": "Unconfined"}, {"type": "Localhost", "localhostProfile": "own"}]);
    draw.fields(json!({"seccompProfile": profiles, "appArmorProfile": profiles}))
}
