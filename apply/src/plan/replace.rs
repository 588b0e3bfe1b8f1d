//! Decides whether a refused patch leads to deleting the child and creating it again.

use crate::{
    kind::{GroupKind, JOB, RBAC, SECRET, SERVICE},
    set::{Child, Set},
};

pub(crate) const BINDINGS: [GroupKind<'static>; 2] = [(RBAC, "RoleBinding"), (RBAC, "ClusterRoleBinding")];
pub(crate) const REPLACED_BY_DEFAULT: [GroupKind<'static>; 7] =
    [("apps", "Deployment"), ("apps", "DaemonSet"), JOB, SERVICE, SECRET, BINDINGS[0], BINDINGS[1]];

/// How the server's validation says that a field of those kinds cannot be changed.
const IMMUTABLE: [&str; 5] = [
    "field is immutable",
    "field is immutable when `immutable` is set",
    "may not change once set",
    "can only be modified in tandem with spec.parallelism",
    "cannot change roleRef",
];

/// The refusal's complaints about fields. A denial by an admission policy names none, and is no reason to go round it.
fn complaints(refusal: &remuda_rest::Error) -> impl Iterator<Item = &str> {
    let details =
        refusal.status().filter(|_| refusal.is_invalid()).and_then(|status| status.details.as_ref());
    let causes = details.into_iter().flat_map(|details| &details.causes);
    causes.filter(|cause| !cause.field.is_empty()).map(|cause| &*cause.message)
}

pub(crate) fn is_called_for(set: &Set<'_>, child: &Child, refusal: &remuda_rest::Error) -> bool {
    let says_immutable = |complaint: &str| IMMUTABLE.iter().any(|words| complaint.ends_with(words));
    is_conceivable(set, child, refusal)
        // Each other kind words it differently. That the same object could be created is checked next.
        && (set.rules_for(child).replace
            || REPLACED_BY_DEFAULT.contains(&child.kind()) && complaints(refusal).any(says_immutable))
}

/// Whether it would, if the child's kind were named for replacing.
pub(crate) fn is_conceivable(set: &Set<'_>, child: &Child, refusal: &remuda_rest::Error) -> bool {
    set.rules_for(child).reconciler.is_none() && complaints(refusal).next().is_some()
}
