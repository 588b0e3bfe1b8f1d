//! Builds the operator's Deployment and its webhooks' Service. Settings that could not work in a pod are an error.

use std::{collections::BTreeSet, ffi::OsString, net::IpAddr, time::Duration};

use remuda_generic::{__private::timeouts_of, apply::name::safe_concat_name};
use serde_json::{Value, json};

use super::{Deploy, Inputs};

/// Added to the pod's grace period, for cancelled handlers, the last Events, and the release of the Lease.
const SHUTDOWN_MARGIN: Duration = Duration::from_secs(10);
/// The `nonroot` user of distroless images.
const USER: u32 = 65532;

/// Splits a listen address, `HOST:PORT` or `:PORT`. The host is not resolved.
fn host_and_port(address: &str) -> Result<(&str, u16), String> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    parts.ok_or_else(|| format!("{address:?} is no address; write HOST:PORT or :PORT"))
}

/// The port at which `caller` reaches a listen address from outside the pod.
fn pod_port(address: &str, caller: &str) -> Result<u16, String> {
    let (host, port) = host_and_port(address)?;
    let is_wildcard = host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
    match (host.is_empty() || is_wildcard) && port != 0 {
        true => Ok(port),
        false => Err(format!("{caller} cannot reach {address:?} in a pod; listen on :PORT")),
    }
}

fn labels(deploy: &Deploy) -> Value {
    // The suffix keeps the operator's pods apart from those of a workload that has its name.
    json!({"app.kubernetes.io/name": safe_concat_name([&*deploy.name, "operator"])})
}

pub(super) fn objects(inputs: &Inputs<'_>, notes: &mut BTreeSet<String>) -> Result<Vec<Value>, String> {
    let deploy = inputs.deploy;
    // A malformed address is an error even if no object names it.
    inputs.address.map(host_and_port).transpose()?;
    let mut objects = Vec::new();
    if let Some(webhooks) = &inputs.webhooks
        && let (_, listen_port) = host_and_port(&webhooks.address)?
        && let Some((key, port)) = &webhooks.service
    {
        if deploy.image.is_some() && key.namespace() != Some(&*deploy.namespace) {
            let namespace = &deploy.namespace;
            return Err(format!("the Service {key} cannot select pods in the namespace {namespace}"));
        }
        // A named port selects no pod of a release without webhooks. And port 0 gets its number only when it is bound.
        let is_named = deploy.image.is_some() || listen_port == 0;
        let target = if is_named { json!("webhooks") } else { json!(listen_port) };
        objects.push(json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": key.name(), "namespace": key.namespace()},
            "spec": {
                "selector": labels(deploy),
                "ports": [{"name": "webhooks", "port": port, "targetPort": target}],
            },
        }));
    }
    if let Some(image) = &deploy.image {
        objects.push(deployment(inputs, image, notes)?);
    }
    Ok(objects)
}

fn container(inputs: &Inputs<'_>, image: &str) -> Result<Value, String> {
    let address = inputs.address.ok_or("the Deployment's probes need the operator to listen, as on :8080")?;
    if image.is_empty() || !image.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!("{image:?} is not an image; write NAME:TAG or NAME@DIGEST"));
    }
    let http_port = pod_port(address, "the probes")?;
    let mut ports = vec![json!({"name": "http", "containerPort": http_port})];
    if let Some(webhooks) = &inputs.webhooks {
        let port = pod_port(&webhooks.address, "the API server")?;
        if port == http_port {
            return Err(format!("the probes and the webhooks cannot both have the port {port}"));
        }
        ports.push(json!({"name": "webhooks", "containerPort": port}));
    }
    Ok(json!({
        "name": "operator",
        "image": image,
        "args": inputs.deploy.args.iter().map(escape_variables).collect::<Result<Vec<_>, _>>()?,
        "ports": ports,
        "livenessProbe": {"httpGet": {"path": "/healthz", "port": "http"}},
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": "http"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": true,
            "runAsUser": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }))
}

/// The kubelet reads `$(NAME)` as a variable, and `$$` as one `$`.
fn escape_variables(arg: &OsString) -> Result<String, String> {
    let text = arg.to_str().ok_or_else(|| format!("the argument {arg:?} is not UTF-8"))?;
    Ok(if text.contains("$(") || text.contains("$$") { text.replace('$', "$$") } else { text.to_owned() })
}

fn deployment(inputs: &Inputs<'_>, image: &str, notes: &mut BTreeSet<String>) -> Result<Value, String> {
    let deploy = inputs.deploy;
    let linger = inputs.webhooks.as_ref().map_or(Duration::ZERO, |webhooks| webhooks.linger);
    let grace = timeouts_of(inputs.factory).shutdown.saturating_add(linger).saturating_add(SHUTDOWN_MARGIN);
    let mut pod = json!({
        "serviceAccountName": deploy.name,
        "terminationGracePeriodSeconds": u32::try_from(grace.as_millis().div_ceil(1000)).unwrap_or(u32::MAX),
        "containers": [container(inputs, image)?],
    });
    if let Some(folder) = inputs.webhooks.as_ref().and_then(|webhooks| webhooks.folder.as_ref()) {
        let path = folder.to_str().filter(|path| path.starts_with('/'));
        let path =
            path.ok_or_else(|| format!("the certificates' folder {folder:?} must be an absolute path"))?;
        let secret = safe_concat_name([&*deploy.name, "tls"]);
        let namespace = &deploy.namespace;
        notes.insert(format!("The webhooks' certificate must be in the Secret {namespace}/{secret}."));
        pod["volumes"] = json!([{"name": "tls", "secret": {"secretName": secret}}]);
        pod["containers"][0]["volumeMounts"] = json!([{"name": "tls", "mountPath": path, "readOnly": true}]);
    }

    let mut spec = json!({
        "replicas": 2,
        "selector": {"matchLabels": labels(deploy)},
        "template": {"metadata": {"labels": labels(deploy)}, "spec": pod},
    });
    // Without a Lease, two pods would both run handlers, also during a rollout.
    if inputs.election.is_none() && inputs.sharding.is_none() {
        spec["replicas"] = json!(1);
        // The null removes the defaults that the server filled in for an earlier rolling strategy.
        spec["strategy"] = json!({"type": "Recreate", "rollingUpdate": null});
    }
    let metadata = json!({"name": deploy.name, "namespace": deploy.namespace});
    Ok(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}))
}
