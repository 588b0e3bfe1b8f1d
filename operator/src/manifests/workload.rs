//! Builds the operator's Deployment and its PodDisruptionBudget. Settings that could not work in a pod are an error.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use remuda_generic::{__private::timeouts_of, apply::name::safe_concat_name};
use serde_json::{Value, json};

use super::{Inputs, network::Ports};

/// Added to the pod's grace period, for cancelled handlers, the last Events, and the release of the Lease.
const SHUTDOWN_MARGIN: Duration = Duration::from_secs(10);
/// The `nonroot` user of distroless images.
const USER: u32 = 65532;
/// The name of the container.
pub(super) const CONTAINER: &str = "operator";

pub(super) fn objects(
    inputs: &Inputs<'_>,
    ports: &Ports,
    notes: &mut BTreeSet<String>,
) -> Result<Vec<Value>, String> {
    let deploy = inputs.deploy;
    let metadata = json!({"name": deploy.name, "namespace": deploy.namespace});
    let selector = json!({"matchLabels": deploy.pod_labels()});
    let mut spec = json!({
        "selector": selector,
        "template": {"metadata": {"labels": deploy.pod_labels()}, "spec": pod(inputs, ports, notes)?},
    });
    let mut objects = Vec::new();
    if inputs.lease().is_some() {
        spec["replicas"] = json!(2);
        // These are the defaults. A server-side apply can switch to `Recreate` later only if it has set them itself.
        let limits = json!({"maxSurge": "25%", "maxUnavailable": "25%"});
        spec["strategy"] = json!({"type": "RollingUpdate", "rollingUpdate": limits});
        // A second key, for zones, would turn the spreading off on nodes that have no zone.
        spec["template"]["spec"]["topologySpreadConstraints"] = json!([{
            "labelSelector": selector,
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
        }]);
        // This budget blocks no drain for good, even if the Deployment is scaled to one pod or its pods are broken.
        let budget =
            json!({"maxUnavailable": 1, "selector": selector, "unhealthyPodEvictionPolicy": "AlwaysAllow"});
        objects.push(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": budget}));
    } else {
        // Without a Lease, two pods would both run handlers, also during a rollout.
        spec["replicas"] = json!(1);
        spec["strategy"] = json!({"type": "Recreate"});
    }
    objects.push(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}));
    Ok(objects)
}

fn container(inputs: &Inputs<'_>, ports: &Ports) -> Result<Value, String> {
    let ports: Vec<_> =
        ports.named().map(|(name, port)| json!({"name": name, "containerPort": port})).collect();
    let mut container = json!({
        "name": CONTAINER,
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
    });
    if let Some(image) = &inputs.deploy.image {
        if image.is_empty() || !image.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("{image:?} is not an image; write NAME:TAG or NAME@DIGEST"));
        }
        container["image"] = json!(image);
    }
    Ok(container)
}

/// The kubelet reads `$(NAME)` as a variable, and `$$` as one `$`.
fn escape_variables(arg: &OsString) -> Result<String, String> {
    let text = arg.to_str().ok_or_else(|| format!("the argument {arg:?} is not UTF-8"))?;
    Ok(if text.contains("$(") || text.contains("$$") { text.replace('$', "$$") } else { text.to_owned() })
}

fn pod(inputs: &Inputs<'_>, ports: &Ports, notes: &mut BTreeSet<String>) -> Result<Value, String> {
    let deploy = inputs.deploy;
    let linger = inputs.webhooks.as_ref().map_or(Duration::ZERO, |webhooks| webhooks.linger);
    let grace = timeouts_of(inputs.factory).shutdown.saturating_add(linger).saturating_add(SHUTDOWN_MARGIN);
    let mut pod = json!({
        "serviceAccountName": deploy.name,
        "terminationGracePeriodSeconds": u32::try_from(grace.as_millis().div_ceil(1000)).unwrap_or(u32::MAX),
        "containers": [container(inputs, ports)?],
    });
    let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
    for (user, volume, folder) in certificates(inputs) {
        let path = folder.to_str().filter(|path| path.starts_with('/'));
        let path =
            path.ok_or_else(|| format!("the certificates' folder {folder:?} must be an absolute path"))?;
        let secret = safe_concat_name([&*deploy.name, volume]);
        notes.insert(format!("The {user}' certificate must be in the Secret {secret}, beside the pods."));
        volumes.push(json!({"name": volume, "secret": {"secretName": secret}}));
        mounts.push(json!({"name": volume, "mountPath": path, "readOnly": true}));
    }
    volumes.dedup();
    mounts.truncate(volumes.len());
    if let Some(file) = inputs.webhooks.as_ref().and_then(|webhooks| webhooks.client_ca.as_ref()) {
        let parts = file.to_str().filter(|path| path.starts_with('/')).and_then(|path| path.rsplit_once('/'));
        let (folder, key) = parts.filter(|(folder, _)| !folder.is_empty()).ok_or_else(|| {
            format!("the clients' CA {file:?} must have an absolute path, in a folder of its own")
        })?;
        // The CA may be a key of a Secret that is mounted already.
        if !mounts.iter().any(|mount| mount["mountPath"].as_str().map(Path::new) == Some(Path::new(folder))) {
            let name = safe_concat_name([&*deploy.name, "client-ca"]);
            notes.insert(format!("The CA of the webhooks' clients must be the key {key} of the ConfigMap {name}, beside the pods."));
            volumes.push(json!({"name": "client-ca", "configMap": {"name": name}}));
            mounts.push(json!({"name": "client-ca", "mountPath": folder, "readOnly": true}));
        }
    }
    if !volumes.is_empty() {
        pod["volumes"] = volumes.into();
        pod["containers"][0]["volumeMounts"] = mounts.into();
    }
    Ok(pod)
}

/// Each server that reads its certificate from a folder, with the name of its volume. Two servers with one folder share a
/// volume.
fn certificates<'a>(
    inputs: &'a Inputs<'_>,
) -> impl Iterator<Item = (&'static str, &'static str, &'a PathBuf)> {
    let webhooks = inputs.webhooks.as_ref().and_then(|webhooks| webhooks.folder.as_ref());
    let metrics = inputs.metrics.as_ref().and_then(|metrics| metrics.certificate_folder.as_ref());
    let volume = if metrics == webhooks { "tls" } else { "metrics-tls" };
    let all = [("webhooks", "tls", webhooks), ("metrics", volume, metrics)];
    all.into_iter().filter_map(|(user, volume, folder)| Some((user, volume, folder?)))
}

/// The name of the Secret that holds the metrics' certificate.
pub(super) fn metrics_secret(inputs: &Inputs<'_>) -> Option<String> {
    let (_, volume, _) = certificates(inputs).find(|(user, ..)| *user == "metrics")?;
    Some(safe_concat_name([&*inputs.deploy.name, volume]))
}
