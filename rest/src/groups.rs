//! Tells Kubernetes' built-in API groups, from 1.33 to 1.37, from those of CRDs. A test compares the list with the
//! server's discovery.

/// The built-in groups that end in `.k8s.io`, without that suffix. Any other group with the suffix belongs to CRDs.
const GROUPS: [&str; 19] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "authentication",
    "authorization",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "internal.apiserver",
    "lifecycle",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
    "storagemigration",
];

/// Whether the API server itself serves the group, perhaps behind a feature gate. A CRD's group always contains a dot.
pub fn is_built_in_group(group: &str) -> bool {
    !group.contains('.') || group.strip_suffix(".k8s.io").is_some_and(|name| GROUPS.contains(&name))
}
