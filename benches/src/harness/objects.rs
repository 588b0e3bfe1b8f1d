//! Varied objects, as Helm and the usual controllers leave them. Each is a function of its number alone.

use fastrand::Rng;
use remuda_benches::protocol::SUITE;
use serde_json::{Map, Value, json};

const NAMESPACES: usize = 100;
const WORDS: [&str; 24] = [
    "billing",
    "cart",
    "catalog",
    "checkout",
    "email",
    "fraud",
    "gateway",
    "identity",
    "images",
    "inventory",
    "ledger",
    "loyalty",
    "metrics",
    "notify",
    "orders",
    "payments",
    "pricing",
    "profile",
    "quotes",
    "reviews",
    "search",
    "shipping",
    "tax",
    "warehouse",
];
const ROLES: [&str; 6] = ["api", "worker", "frontend", "consumer", "scheduler", "sync"];
const SETTINGS: [&str; 8] = ["URL", "TIMEOUT", "TOKEN", "POOL_SIZE", "TOPIC", "BUCKET", "ENABLED", "REGION"];

/// An object to create, and a merge patch for its status, each with its field manager.
pub struct Seed {
    pub object: (&'static str, Value),
    pub status: (&'static str, Value),
}

pub fn namespaces() -> impl Iterator<Item = String> {
    (0..NAMESPACES).map(namespace)
}

fn namespace(number: usize) -> String {
    format!("team-{}-{:02}", WORDS[number % NAMESPACES % WORDS.len()], number % NAMESPACES)
}

struct App {
    random: Rng,
    number: usize,
    name: String,
    role: &'static str,
    version: String,
}

impl App {
    fn new(number: usize) -> Self {
        let mut random = Rng::with_seed(number as u64);
        let (word, role) = (WORDS[random.usize(..WORDS.len())], ROLES[random.usize(..ROLES.len())]);
        let version = format!("{}.{}.{}", random.u8(..5), random.u8(..40), random.u8(..20));
        Self { random, number, name: format!("{word}-{role}-{number:05}"), role, version }
    }

    fn pick(&mut self, from: &[&'static str]) -> &'static str {
        from[self.random.usize(..from.len())]
    }

    fn hex(&mut self, digits: usize) -> String {
        (0..digits).map(|_| self.random.digit(16)).collect()
    }

    fn uid(&mut self) -> String {
        [8, 4, 4, 4, 12].map(|digits| self.hex(digits)).join("-")
    }

    fn time(&mut self) -> String {
        let [month, day, hour, minute, second] =
            [1..13, 1..29, 0..24, 0..60, 0..60].map(|of| self.random.u8(of));
        format!("2025-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z")
    }

    fn address(&mut self) -> String {
        format!("10.{}.{}.{}", self.random.u8(..), self.random.u8(..), self.random.u8(1..255))
    }

    fn image(&self) -> String {
        format!("registry.example.com/{}/{}:v{}", namespace(self.number), self.name, self.version)
    }

    fn metadata(&self) -> Value {
        json!({
            "name": self.name,
            "namespace": namespace(self.number),
            "labels": {
                "app.kubernetes.io/name": self.name,
                "app.kubernetes.io/component": self.role,
                "app.kubernetes.io/version": self.version,
                "app.kubernetes.io/managed-by": "Helm",
                "helm.sh/chart": format!("{}-{}", self.role, self.version),
                SUITE: format!("suite-{}", self.number / 10),
            },
            "annotations": { "meta.helm.sh/release-name": self.name },
        })
    }

    fn settings(&mut self, count: std::ops::Range<usize>) -> Map<String, Value> {
        let setting = |app: &mut Self| {
            let (word, setting) = (app.pick(&WORDS), app.pick(&SETTINGS));
            let value = match setting {
                "URL" => format!("https://{word}.{}.svc:8443", namespace(app.random.usize(..))),
                "TOKEN" => app.hex(24),
                "TOPIC" | "BUCKET" => format!("{word}-{}", app.hex(6)),
                _ => app.random.u16(..900).to_string(),
            };
            (format!("{}_{setting}", word.to_uppercase()), value.into())
        };
        (0..self.random.usize(count)).map(|_| setting(self)).collect()
    }

    fn pod_spec(&mut self) -> Value {
        let env =
            self.settings(1..7).into_iter().map(|(name, value)| json!({ "name": name, "value": value }));
        let (port, memory) = (8000 + self.random.u16(..100), format!("{}Mi", 64 << self.random.u8(..4)));
        let mut main = json!({
            "name": self.role,
            "image": self.image(),
            "env": env.collect::<Value>(),
            "ports": [{ "name": "http", "containerPort": port }],
            "resources": {
                "requests": { "cpu": format!("{}m", 50 * self.random.u16(1..16)), "memory": memory },
                "limits": { "memory": memory },
            },
        });
        if self.random.u8(..3) > 0 {
            let path = self.pick(&["/ready", "/healthz", "/actuator/health"]);
            main["readinessProbe"] = json!({ "httpGet": { "path": path, "port": "http" } });
        }
        if self.random.bool() {
            let delay = 5 * self.random.u8(1..12);
            main["livenessProbe"] = json!({ "tcpSocket": { "port": "http" }, "initialDelaySeconds": delay });
        }
        if self.random.u8(..4) > 0 {
            let user = 1000 + self.random.u16(..9000);
            main["securityContext"] = json!({
                "runAsUser": user, "runAsNonRoot": true, "allowPrivilegeEscalation": false,
                "capabilities": { "drop": ["ALL"] },
            });
        }
        let mut spec = json!({ "serviceAccountName": self.name });
        if self.random.u8(..3) == 0 {
            main["volumeMounts"] =
                json!([{ "name": "config", "mountPath": format!("/etc/{}", self.pick(&WORDS)) }]);
            spec["volumes"] = json!([{ "name": "config", "configMap": { "name": self.name } }]);
        }
        if self.random.u8(..4) == 0 {
            spec["nodeSelector"] = json!({ "example.com/pool": self.pick(&["general", "memory", "spot"]) });
        }
        let mut containers = vec![main];
        if self.random.u8(..5) == 0 {
            let image = format!("registry.example.com/mesh/proxy@sha256:{}", self.hex(64));
            containers
                .push(json!({ "name": "proxy", "image": image, "args": [format!("--upstream=:{port}")] }));
        }
        spec["containers"] = containers.into();
        spec
    }
}

pub fn deployment(number: usize) -> Seed {
    let mut app = App::new(number);
    let (replicas, labels) = (app.random.u8(1..9), json!({ "app.kubernetes.io/name": app.name }));
    let pod = json!({ "labels": labels, "annotations": { "checksum/config": app.hex(64) } });
    let template = json!({ "metadata": pod, "spec": app.pod_spec() });
    let spec = json!({ "replicas": replicas, "selector": { "matchLabels": labels }, "template": template });
    let replica_set = app.hex(10);
    let progressed = format!("ReplicaSet \"{}-{replica_set}\" has successfully progressed.", app.name);
    let conditions = [
        ("Available", "MinimumReplicasAvailable", "Deployment has minimum availability."),
        ("Progressing", "NewReplicaSetAvailable", &progressed),
    ]
    .map(|(kind, reason, message)| {
        let time = app.time();
        json!({
            "type": kind, "status": "True", "reason": reason, "message": message,
            "lastUpdateTime": time, "lastTransitionTime": time,
        })
    });
    let status = json!({
        "metadata": { "annotations": { "deployment.kubernetes.io/revision": app.random.u8(1..60).to_string() } },
        "status": {
            "observedGeneration": 1, "conditions": conditions,
            "replicas": replicas, "updatedReplicas": replicas, "readyReplicas": replicas, "availableReplicas": replicas,
        },
    });
    Seed {
        object: ("helm", json!({ "metadata": app.metadata(), "spec": spec })),
        status: ("kube-controller-manager", status),
    }
}

/// Pods come in threes, as replicas of one app.
pub fn pod(number: usize) -> Seed {
    let mut app = App::new(number / 3);
    let (mut metadata, mut spec, set, uid) = (app.metadata(), app.pod_spec(), app.hex(10), app.uid());
    let image_id = format!("{}@sha256:{}", app.image(), app.hex(64));
    app.random = Rng::with_seed(!(number as u64));
    let suffix = app.hex(4);
    metadata["name"] = format!("{}-{set}-{suffix}{}", app.name, number % 3).into();
    metadata["labels"]["pod-template-hash"] = set.as_str().into();
    metadata["ownerReferences"] = json!([{
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{}-{set}", app.name), "uid": uid,
        "controller": true, "blockOwnerDeletion": true,
    }]);
    spec["nodeName"] = format!("node-{:03}", app.random.u8(..200)).into();
    let time = app.time();
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({ "type": kind, "status": "True", "lastTransitionTime": time }));
    let containers = spec["containers"].as_array().into_iter().flatten().map(|container| {
        json!({
            "name": container["name"], "image": container["image"], "imageID": image_id,
            "containerID": format!("containerd://{}", app.hex(64)),
            "ready": true, "started": true, "restartCount": app.random.u8(..3),
            "state": { "running": { "startedAt": time } },
        })
    });
    let containers: Value = containers.collect();
    let status = json!({
        "phase": "Running", "conditions": conditions, "containerStatuses": containers,
        "hostIP": app.address(), "podIP": app.address(), "startTime": time,
    });
    Seed {
        object: ("kube-controller-manager", json!({ "metadata": metadata, "spec": spec })),
        status: ("kubelet", json!({ "status": status })),
    }
}

pub fn widget(number: usize) -> Seed {
    let mut app = App::new(number);
    let route = |_| {
        let (host, path) = (format!("{}.example.com", app.pick(&WORDS)), format!("/v1/{}", app.pick(&WORDS)));
        json!({ "host": host, "path": path, "port": 8000 + app.random.u16(..100) })
    };
    let routes: Value = (0..=number % 4).map(route).collect();
    let (replicas, settings) = (app.random.u8(1..9), app.settings(2..14));
    let spec = json!({ "image": app.image(), "replicas": replicas, "settings": settings, "routes": routes });
    let object = json!({
        "apiVersion": "bench.example.com/v1", "kind": "Widget", "metadata": app.metadata(), "spec": spec,
    });
    let status = json!({ "status": { "observedGeneration": 1, "children": 3, "phase": "Ready" } });
    Seed { object: ("argocd-controller", object), status: ("widget-operator", status) }
}
