//! Decides whether an object whose patch was refused is deleted and created again, and builds the replacement. As an
//! update would, the replacement keeps the fields that other writers had set.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt, response::StatusCause};
use serde::Deserialize;
use serde_json::Value;

use super::{
    patch::{self, MergeInput},
    undesired::{Retain, filter_undesired},
};
use crate::{
    Reason,
    diff::{Path, SERVER_METADATA},
    json,
    kind::{self, GroupKind, JOB, JOB_TTL, POD, RBAC, SECRET, SERVICE, STATEFUL_SET},
    marks::MARK_PREFIX,
    other_tools::chart_hooks::Phase,
    set::{Child, Set},
};

pub(crate) const BINDINGS: [GroupKind<'static>; 2] = [(RBAC, "RoleBinding"), (RBAC, "ClusterRoleBinding")];
const REPLACED_BY_DEFAULT: [GroupKind<'static>; 8] = [
    ("apps", "Deployment"),
    ("apps", "DaemonSet"),
    STATEFUL_SET,
    JOB,
    SERVICE,
    SECRET,
    BINDINGS[0],
    BINDINGS[1],
];

/// The endings of the messages by which Kubernetes 1.33 to 1.37 says that a field of those kinds is immutable.
const IMMUTABLE: [&str; 10] = [
    "field is immutable",
    "field is immutable when `immutable` is set",
    "field cannot be cleared once set",
    "field cannot be modified once set",
    "field cannot be set once created",
    "may not change once set",
    "can only be modified in tandem with spec.parallelism",
    "only schedulingPolicy.gang.minCount may be updated",
    "cannot change roleRef",
    "'minReadySeconds' are forbidden",
];

/// The field errors of the server's own validation. A denial by admission is policy, which replacing must not bypass.
fn field_errors(refusal: &remuda_rest::Error) -> impl Iterator<Item = &StatusCause> {
    let status = refusal.status().filter(|_| refusal.is_invalid() && !refusal.is_denied_by_webhook());
    let causes =
        status.and_then(|status| status.details.as_ref()).into_iter().flat_map(|details| &details.causes);
    // An admission policy names no field.
    causes.filter(|cause| !cause.field.is_empty())
}

pub(crate) fn is_from_validation(refusal: &remuda_rest::Error) -> bool {
    field_errors(refusal).next().is_some()
}

pub(crate) fn should_replace(set: &Set<'_>, child: &Child, refusal: &remuda_rest::Error) -> bool {
    let says_immutable = |cause: &StatusCause| IMMUTABLE.iter().any(|words| cause.message.ends_with(words));
    let is_hook_pod = child.kind() == POD && child.entry.phase != Phase::Main;
    could_replace(set, child, refusal)
        // Other kinds word the error differently, so any field error counts. A dry-run create confirms it later.
        && (set.rules_for(child).replace
            || is_hook_pod
            || REPLACED_BY_DEFAULT.contains(&child.kind()) && field_errors(refusal).any(says_immutable))
}

/// Whether the refusal would lead to a replacement if `with_replace_gvk` named the child's kind.
pub(crate) fn could_replace(set: &Set<'_>, child: &Child, refusal: &remuda_rest::Error) -> bool {
    set.rules_for(child).reconciler.is_none() && is_from_validation(refusal)
}

pub(crate) fn reason(refusal: &remuda_rest::Error) -> Reason {
    let mut fields: Vec<_> = field_errors(refusal).map(|cause| cause.field.clone()).collect();
    fields.sort();
    fields.dedup();
    Reason::Immutable(fields)
}

/// The replacements to try, in order. The first keeps all that other writers set. The second drops their part of the
/// spec, in case that conflicts with the new spec.
pub(crate) fn candidates(set: &Set<'_>, input: MergeInput<'_>) -> Vec<Value> {
    let MergeInput { child, desired, live, .. } = input;
    let managers = input.managers(set);
    let updated = patch::merged(set, input);
    let visible = patch::masked(set, child, live);
    let choose = |path: &Path, value: &Value, keeps_spec: bool| {
        // A field with no manager was allocated or injected, and one that only apply owns is a default. Both
        // come back.
        let is_others = managers.others(path).any(|writer| !writer.is_control_plane());
        match path.fields()[..] {
            ["status"] | ["metadata", "finalizers"] => Retain::Drop,
            ["metadata", field] if SERVER_METADATA.contains(&field) => Retain::Drop,
            ["metadata", "annotations", key] if key.starts_with(MARK_PREFIX) => Retain::Drop,
            ["spec", JOB_TTL] if child.kind() == JOB => Retain::Drop,
            ["spec", "replicas"] => Retain::Keep,
            ["spec", _, ..] if !keeps_spec => Retain::Drop,
            _ if path.get(&visible).is_none() => Retain::Keep,
            _ if path.is_item() && is_others => Retain::Keep,
            [.., "metadata" | "labels" | "annotations"] | ["data" | "binaryData"] => Retain::EachPart,
            // The server has no defaults here, so other code in this program must have set the entry.
            [.., "labels" | "annotations", _] | ["data" | "binaryData", _] if managers.is_ours(path) => {
                Retain::Keep
            }
            _ if !is_others => Retain::Drop,
            _ if value.is_object() || value.is_array() => Retain::EachPart,
            _ => Retain::Keep,
        }
    };
    let candidate = |keeps_spec| {
        let (gvk, mut object) = (&child.entry.gvk, updated.clone());
        filter_undesired(gvk, &Path::of(&[]), &mut object, desired, &mut |path, value| {
            choose(path, value, keeps_spec)
        });
        // An item of a list has no kind, and a cache may hold another version.
        kind::set_type(&mut object, gvk);
        object
    };
    let mut candidates = vec![candidate(true), candidate(false)];
    candidates.dedup();
    candidates
}

/// Whether the child is a StatefulSet that leaves `replicas` to other writers. Once the old object is deleted, only its
/// Pods show that count.
pub(crate) fn takes_replicas_from_pods(set: &Set<'_>, child: &Child, desired: &Value) -> bool {
    child.kind() == STATEFUL_SET && patch::masked(set, child, desired)["spec"]["replicas"].is_null()
}

pub(crate) fn pod_selector(workload: &Value) -> Option<Selector> {
    LabelSelector::deserialize(&workload["spec"]["selector"]).ok()?.try_into().ok()
}

/// The smallest `replicas` with which a StatefulSet keeps `pod`. `None` if it would not adopt the Pod.
pub(crate) fn replicas_to_keep(stateful_set: &Value, pod: &Value) -> Option<i64> {
    let name = json::meta(pod, "name").strip_prefix(json::meta(stateful_set, "name"))?;
    let ordinal: u32 = name.strip_prefix('-')?.parse().ok()?;
    let is_free = !json::owner_references(pod).iter().any(|reference| reference["controller"] == true);
    let first = stateful_set["spec"]["ordinals"]["start"].as_i64().unwrap_or(0);
    Some(i64::from(ordinal).saturating_sub(first) + 1)
        .filter(|count| *count > 0 && is_free && !json::is_terminating(pod))
}

/// Whether a StatefulSet that is created with too few replicas would delete the PVCs of the other Pods.
pub(crate) fn deletes_claims_when_scaled(stateful_set: &Value) -> bool {
    stateful_set["spec"]["persistentVolumeClaimRetentionPolicy"]["whenScaled"] == "Delete"
}

/// Whether the old StatefulSet's Pods match the new selector. If not, they occupy the names that the new Pods need.
pub(crate) fn adopts_old_pods(MergeInput { desired, live, .. }: MergeInput<'_>) -> bool {
    let labels = serde_json::from_value(live["spec"]["template"]["metadata"]["labels"].clone());
    pod_selector(desired).zip(labels.ok()).is_none_or(|(selector, labels)| selector.matches(&labels))
}
