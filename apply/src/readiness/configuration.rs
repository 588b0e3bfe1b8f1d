//! Widely used custom kinds that only hold configuration. No controller reports readiness for them, so apply does not
//! wait for a status.

use serde_json::Value;

use super::words::has;
use crate::kind::GroupKind;

/// An API group, which includes its subgroups, and its kinds. `*` stands for all kinds.
const KINDS: [(&str, &str); 18] = [
    ("argoproj.io", "AppProject CronWorkflow"),
    ("autoscaling.k8s.io", "VerticalPodAutoscaler"),
    ("cilium.io", "CiliumClusterwideNetworkPolicy CiliumNetworkPolicy"),
    ("cloud.google.com", "BackendConfig"),
    ("configuration.konghq.com", "KongClusterPlugin KongIngress KongPlugin"),
    (
        "crossplane.io",
        "ClusterProviderConfig Composition DeploymentRuntimeConfig EnvironmentConfig ProviderConfig",
    ),
    ("elbv2.k8s.aws", "TargetGroupBinding"),
    ("externaldns.k8s.io", "DNSEndpoint"),
    ("keda.sh", "ClusterTriggerAuthentication TriggerAuthentication"),
    ("metallb.io", "BFDProfile BGPAdvertisement BGPPeer IPAddressPool L2Advertisement"),
    (
        "monitoring.coreos.com",
        "AlertmanagerConfig PodMonitor Probe PrometheusRule ScrapeConfig ServiceMonitor",
    ),
    ("extensions.istio.io", "*"),
    ("networking.istio.io", "*"),
    ("security.istio.io", "*"),
    ("telemetry.istio.io", "*"),
    ("networking.gke.io", "FrontendConfig"),
    ("tekton.dev", "Pipeline Task TriggerBinding TriggerTemplate"),
    ("upbound.io", "ClusterProviderConfig ProviderConfig"),
];

/// Whether the object counts as ready although its status does not say so.
pub(super) fn needs_no_status((group, kind): GroupKind<'_>, object: &Value) -> bool {
    let is_within =
        |parent| group.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    // Flux fetches no index from an OCI registry, so it has nothing to report.
    let is_oci =
        (group, kind) == ("source.toolkit.fluxcd.io", "HelmRepository") && object["spec"]["type"] == "oci";
    is_oci || KINDS.iter().any(|(parent, kinds)| is_within(*parent) && (*kinds == "*" || has(kinds, kind)))
}
