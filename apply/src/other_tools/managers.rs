//! The field manager names of well-known tools, by which apply recognises them in an object's `managedFields`.

/// The tools that apply manifests, each with the names under which it writes. A name that ends in `-` is a prefix.
const APPLIERS: [(&str, &[&str]); 9] = [
    ("Argo CD", &["argocd-application-controller", "argocd-controller"]),
    ("Fleet", &["fleetagent"]),
    ("Flux", &["kustomize-controller"]),
    ("Helm", &["helm", "Helm", "helm-controller", "helm-operator"]),
    ("kapp", &["kapp"]),
    ("kubectl", &["kubectl-client-side-apply", KUBECTL_CREATE]),
    (KUBECTL_SERVER_SIDE, &["kubectl"]),
    ("Pulumi", &["pulumi-"]),
    ("Terraform", &["Terraform", "terraform-provider-"]),
];

const KUBECTL_SERVER_SIDE: &str = "kubectl --server-side";

/// People also use `kubectl create` to enter a Secret's values by hand.
pub(crate) const KUBECTL_CREATE: &str = "kubectl-create";

/// The annotations in which other tools store the manifest that they applied.
pub(crate) const MANIFEST_ANNOTATIONS: [&str; 2] =
    ["kubectl.kubernetes.io/last-applied-configuration", "kapp.k14s.io/original"];

/// The field managers that keep one of [`MANIFEST_ANNOTATIONS`] up to date.
pub(crate) const STORE_MANIFEST: [&str; 3] =
    ["kubectl-client-side-apply", "argocd-application-controller", "kapp"];

/// What these field managers wrote is true only of one object, so it is not copied to that object's replacement.
pub(crate) const CONTROL_PLANE: [&str; 4] = ["kube-controller-manager", "kube-scheduler", "kubelet", "k3s"];

/// The tool's name, if the field manager applies manifests. Plain `kubectl` does so only in a server-side apply.
pub(crate) fn applier(name: &str, is_server_side_apply: bool) -> Option<&'static str> {
    let fits = |known: &&str| name == *known || known.ends_with('-') && name.starts_with(known);
    let (tool, _) = APPLIERS.iter().find(|(_, names)| names.iter().any(fits))?;
    (*tool != KUBECTL_SERVER_SIDE || is_server_side_apply).then_some(tool)
}
