//! Builds what leads to the operator's ports: its Services and its NetworkPolicy. An address that could not be reached in a
//! pod is an error.

use std::net::IpAddr;

use remuda_generic::apply::name::safe_concat_name;
use serde_json::{Value, json};

use super::{Deploy, Inputs};

/// The ports of the operator's container.
pub(super) struct Ports {
    pub http: u16,
    pub webhooks: Option<u16>,
    pub metrics: Option<u16>,
}

impl Ports {
    /// Each port with its name in the container.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, u16)> {
        let all = [("http", Some(self.http)), ("webhooks", self.webhooks), ("metrics", self.metrics)];
        all.into_iter().filter_map(|(name, port)| Some((name, port?)))
    }

    /// The name of the port that serves `/metrics`.
    pub fn scraped(&self) -> Value {
        json!(if self.metrics.is_some() { "metrics" } else { "http" })
    }
}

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

pub(super) fn pod_ports(inputs: &Inputs<'_>) -> Result<Ports, String> {
    let address = inputs.address.ok_or("the Deployment's probes need the operator to listen, as on :8080")?;
    let ports = Ports {
        http: pod_port(address, "the probes")?,
        webhooks: inputs.webhooks.as_ref().map(|it| pod_port(&it.address, "the API server")).transpose()?,
        metrics: inputs.metrics.as_ref().map(|it| pod_port(&it.address, "a scraper")).transpose()?,
    };
    let user = |name| if name == "http" { "probes" } else { name };
    for (at, (name, port)) in ports.named().enumerate() {
        if let Some((earlier, _)) = ports.named().take(at).find(|(_, earlier)| *earlier == port) {
            return Err(format!("the {} and the {name} cannot both have the port {port}", user(earlier)));
        }
    }
    let namespace = &inputs.deploy.namespace;
    match inputs.webhooks.as_ref().and_then(|webhooks| webhooks.service.as_ref()) {
        Some((key, _)) if key.namespace() != Some(namespace) => {
            Err(format!("the Service {key} cannot select pods in the namespace {namespace}"))
        }
        _ => Ok(ports),
    }
}

/// The Services of the webhooks, and of metrics that have their own port.
pub(super) fn services(inputs: &Inputs<'_>) -> Result<Vec<Value>, String> {
    let deploy = inputs.deploy;
    // A malformed address is an error even if no object names it.
    inputs.address.map(host_and_port).transpose()?;
    // A named port selects no pod of a release that lacks it. And port 0 gets its number only when it is bound.
    let target =
        |name: &str, port: u16| if deploy.image.is_some() || port == 0 { json!(name) } else { json!(port) };
    let mut services = Vec::new();
    if let Some(webhooks) = &inputs.webhooks
        && let (_, listen_port) = host_and_port(&webhooks.address)?
        && let Some((key, port)) = &webhooks.service
    {
        let port = json!({"name": "webhooks", "port": port, "targetPort": target("webhooks", listen_port)});
        services.push(service(json!({"name": key.name(), "namespace": key.namespace()}), port, deploy));
    }
    if let Some(metrics) = &inputs.metrics
        && let (_, port @ 1..) = host_and_port(&metrics.address)?
    {
        services.push(metrics_service(port, target("metrics", port), deploy));
    }
    Ok(services)
}

pub(super) fn metrics_service(port: u16, target: Value, deploy: &Deploy) -> Value {
    // Unlike a ServiceAccount's name, a Service's has no dot and starts with a letter.
    let name = deploy.name.replace('.', "-");
    let parts = if name.starts_with(char::is_numeric) { ["metrics", &name] } else { [&name, "metrics"] };
    let metadata = json!({"name": safe_concat_name(parts), "namespace": deploy.namespace});
    service(metadata, json!({"name": "metrics", "port": port, "targetPort": target}), deploy)
}

fn service(metadata: Value, port: Value, deploy: &Deploy) -> Value {
    let spec = json!({"selector": deploy.pod_labels(), "ports": [port]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
}

/// No selector can name the kubelet or the API server, so the probes and the webhooks are open to all, and outgoing
/// traffic is left alone.
pub(super) fn policy(ports: &Ports, deploy: &Deploy) -> Value {
    let tcp = |port: u16| json!({"port": port, "protocol": "TCP"});
    let open: Vec<_> = [ports.http].into_iter().chain(ports.webhooks).map(tcp).collect();
    let scrapers = json!([{"namespaceSelector": {"matchLabels": {"metrics": "enabled"}}}]);
    let mut ingress = vec![json!({"ports": open})];
    ingress.extend(ports.metrics.map(|port| json!({"from": scrapers, "ports": [tcp(port)]})));
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": deploy.name, "namespace": deploy.namespace},
        "spec": {"podSelector": {"matchLabels": deploy.pod_labels()}, "policyTypes": ["Ingress"], "ingress": ingress},
    })
}
