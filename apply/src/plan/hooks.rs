//! Decides which Helm or Argo CD hooks in a rendered chart are applied, and in which order.

use std::borrow::Cow;

use kube::core::ApiResource;
use remuda_rest::{Key, ResourceType};
use serde_json::Value;

use crate::{
    ObjectId, Warning, json,
    kind::{CONFIG_MAP, CRD, GroupKind, NAMESPACE, PV, PVC, RBAC, SECRET, SERVICE_ACCOUNT},
    object_set::Entry,
    other_tools::chart_hooks::{ChartHook, Phase},
    set::{Child, PassMode, Set},
};

/// The fields by which a Pod names what it needs in order to start. Each holds the name, or maps with a `name`.
const POD_NEEDS: [(&str, GroupKind<'static>); 11] = [
    ("claimName", PVC),
    ("configMap", CONFIG_MAP),
    ("configMapKeyRef", CONFIG_MAP),
    ("configMapRef", CONFIG_MAP),
    ("imagePullSecrets", SECRET),
    ("secret", SECRET),
    ("secretKeyRef", SECRET),
    ("secretName", SECRET),
    ("secretRef", SECRET),
    ("serviceAccount", SERVICE_ACCOUNT),
    ("serviceAccountName", SERVICE_ACCOUNT),
];

/// Passive kinds that a hook may need without naming them, so they are always written before the hook.
const ALWAYS_FORWARD: [GroupKind<'static>; 6] = [
    CRD,
    NAMESPACE,
    PV,
    ("node.k8s.io", "RuntimeClass"),
    ("scheduling.k8s.io", "PriorityClass"),
    ("storage.k8s.io", "StorageClass"),
];

/// The entries that the pass writes, and a warning for each hook that it leaves out, such as a test.
pub(crate) fn select<'e>(set: &Set<'_>, entries: &'e [Entry]) -> (Cow<'e, [Entry]>, Vec<Warning>) {
    if entries.iter().all(|entry| entry.phase.is_installed()) {
        return (entries.into(), Vec::new());
    }
    let mut written = Vec::new();
    let mut warnings = Vec::new();
    for entry in entries {
        let phase = match entry.phase {
            Phase::BeforeDeletion(weight) if set.mode == PassMode::Teardown => Phase::Before(weight),
            Phase::AfterDeletion(weight) if set.mode == PassMode::Teardown => Phase::After(weight),
            phase => phase,
        };
        match phase.is_installed() {
            true => written.push(Entry { phase, ..entry.clone() }),
            false => warnings.push(left_out(set, entry)),
        }
    }
    (written.into(), warnings)
}

/// The warning for a hook that is not applied. Its kind may be unknown, so its plural and scope are guessed.
fn left_out(set: &Set<'_>, entry: &Entry) -> Warning {
    let is_cluster_scoped = entry.gvk.kind.starts_with("Cluster");
    let resource = ResourceType::new(ApiResource::from_gvk(&entry.gvk), !is_cluster_scoped);
    let namespace = entry.key.namespace().or(Some(set.default_namespace())).filter(|_| !is_cluster_scoped);
    let object = entry.parse().unwrap_or_default();
    let hook = ChartHook::of(&object).map(|hook| hook.to_string()).unwrap_or_default();
    Warning {
        object: ObjectId { resource, key: Key::new(namespace, entry.key.name()) },
        text: format!("it is not applied, since it is not an install or upgrade hook ({hook})"),
    }
}

/// Moves what a pre-install or pre-upgrade hook needs into the hook's phase: [`ALWAYS_FORWARD`], the objects that its
/// Pods name, and with a ServiceAccount the roles. Under Helm an upgrade hook finds those from the last release, but
/// here it also runs at the install.
pub(crate) fn bring_forward_what_hooks_need(children: &mut [Child]) {
    let hooks = children.iter().filter(|child| child.entry.phase < Phase::Main);
    let mut moves = Vec::new();
    for hook in hooks {
        let object = hook.entry.parse().unwrap_or_default();
        let is_named = |other: &Child| {
            other.id.key.namespace() == hook.id.key.namespace() && names(&object["spec"], other)
        };
        let candidates = children.iter().enumerate().filter(|(_, other)| {
            other.entry.part_and_phase() == (hook.entry.part, Phase::Main)
                && other.entry.dependencies.is_none()
        });
        let needs_roles =
            candidates.clone().any(|(_, other)| other.kind() == SERVICE_ACCOUNT && is_named(other));
        let needed = candidates.filter(|(_, other)| {
            ALWAYS_FORWARD.contains(&other.kind()) || needs_roles && other.kind().0 == RBAC || is_named(other)
        });
        moves.extend(needed.map(|(at, _)| (at, hook.entry.phase)));
    }
    for (at, phase) in moves {
        children[at].entry.phase = children[at].entry.phase.min(phase);
    }
}

/// Whether a hook's `spec` refers to `other` in one of the fields of [`POD_NEEDS`].
fn names(spec: &Value, other: &Child) -> bool {
    fn is_name(value: &Value, name: &str) -> bool {
        value == name || value["name"] == name || json::items(value).iter().any(|item| is_name(item, name))
    }
    json::any_field(spec, &|field, value| {
        POD_NEEDS.contains(&(field, other.kind())) && is_name(value, other.id.key.name())
    })
}

/// Splits the sorted children into the main ones, and the post-install or post-upgrade hooks at the end.
pub(crate) fn split_off_last(children: &[Child]) -> (&[Child], &[Child]) {
    let last_other = children.iter().rposition(|child| !matches!(child.entry.phase, Phase::After(_)));
    children.split_at(last_other.map_or(children.len(), |at| at + 1))
}
