//! The merge strategy of each field of the built-in kinds. A test checks it against the server's OpenAPI documents.

use foldhash::HashSet;
use kube::core::GroupVersionKind;
use serde_json::Value;

use super::{path::ItemKey, selector};
use crate::kind::{ADMISSION, GroupKind, Kinded};

/// How the items of a list are matched with each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ListRule {
    /// Items are not matched: the list is replaced whole.
    Whole,
    /// By the item itself, which is a string.
    ByValue,
    /// By this field.
    ByField(&'static str),
    /// By the number in this field, and the protocol.
    ByPort(&'static str),
}

/// How apply merges the list at `path`, which names fields and skips list items.
///
/// ```
/// use kube::core::GroupVersionKind;
/// use remuda_apply::{ListRule, list_rule};
///
/// let pod = GroupVersionKind::gvk("", "v1", "Pod");
/// assert_eq!(list_rule(&pod, &["spec", "containers", "env"]), ListRule::ByField("name"));
/// ```
pub fn list_rule(gvk: &GroupVersionKind, path: &[&str]) -> ListRule {
    let shape = path.iter().fold(Shape::of(gvk.group_kind()), |shape, name| match shape.rule {
        MergeRule::List(_, item) => item.field(name),
        _ => shape.field(name),
    });
    match shape.rule {
        MergeRule::List(rule, _) => rule,
        _ => ListRule::Whole,
    }
}

/// How a value merges, and the shapes of those of its fields that do not merge in the plain way.
#[derive(PartialEq)]
pub(super) struct Shape {
    pub rule: MergeRule,
    fields: &'static [(&'static str, &'static Shape)],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MergeRule {
    /// A map merges by key, and is removed whole when it is no longer desired. A list is replaced.
    Plain,
    /// A map to which other writers add entries. When it is no longer desired, only the recorded entries are removed.
    Shared,
    /// A map of alternatives. When it changes, only the desired keys stay.
    Union,
    /// A map that is replaced whole.
    Whole,
    /// A label selector to which others add terms. It [merges by label key](selector).
    Selector,
    /// A list that merges by item, and the shape of its items.
    List(ListRule, &'static Shape),
}

const fn plain(fields: &'static [(&'static str, &'static Shape)]) -> Shape {
    Shape { rule: MergeRule::Plain, fields }
}

const fn shared(fields: &'static [(&'static str, &'static Shape)]) -> Shape {
    Shape { rule: MergeRule::Shared, fields }
}

const fn leaf(rule: MergeRule) -> Shape {
    Shape { rule, fields: &[] }
}

const fn list(rule: ListRule, item: &'static Shape) -> Shape {
    leaf(MergeRule::List(rule, item))
}

const fn by(field: &'static str) -> Shape {
    list(ListRule::ByField(field), &PLAIN)
}

const PLAIN: Shape = plain(&[]);
const SHARED: Shape = shared(&[]);
const UNION: Shape = leaf(MergeRule::Union);
const NAMED: Shape = by("name");
const STRINGS: Shape = list(ListRule::ByValue, &PLAIN);

const METADATA: (&str, &Shape) = (
    "metadata",
    &shared(&[
        ("labels", &SHARED),
        ("annotations", &SHARED),
        ("finalizers", &STRINGS),
        ("ownerReferences", &by("uid")),
    ]),
);
const CONTAINER: Shape = plain(&[
    ("env", &NAMED),
    ("resources", &shared(&[("limits", &SHARED), ("requests", &SHARED)])),
    ("ports", &list(ListRule::ByPort("containerPort"), &PLAIN)),
    ("volumeMounts", &by("mountPath")),
    ("volumeDevices", &by("devicePath")),
]);
const CONTAINERS: Shape = list(ListRule::ByField("name"), &CONTAINER);
const VOLUME: Shape = Shape {
    rule: MergeRule::Union,
    fields: &[("ephemeral", &plain(&[("volumeClaimTemplate", &plain(&[METADATA]))]))],
};
const RESOURCE_CLAIMS: Shape = list(ListRule::ByField("name"), &UNION);
const POD_SPEC: Shape = plain(&[
    ("containers", &CONTAINERS),
    ("initContainers", &CONTAINERS),
    ("ephemeralContainers", &CONTAINERS),
    ("volumes", &list(ListRule::ByField("name"), &VOLUME)),
    ("resourceClaims", &RESOURCE_CLAIMS),
    ("imagePullSecrets", &NAMED),
    ("nodeSelector", &SHARED),
    ("schedulingGates", &NAMED),
    ("evictionResponders", &NAMED),
    ("hostAliases", &by("ip")),
    ("topologySpreadConstraints", &by("topologyKey")),
]);
const POD: Shape = plain(&[METADATA, ("spec", &POD_SPEC)]);
const WORKLOAD: Shape = plain(&[METADATA, ("spec", &plain(&[("template", &POD)]))]);
const JOB_SPEC: Shape =
    plain(&[("template", &POD), ("scheduling", &plain(&[("resourceClaims", &RESOURCE_CLAIMS)]))]);
const JOB: Shape = plain(&[METADATA, ("spec", &JOB_SPEC)]);
/// The server replaces the pull secrets whole, but platforms append theirs to the list.
const SERVICE_ACCOUNT: Shape = plain(&[METADATA, ("secrets", &NAMED), ("imagePullSecrets", &NAMED)]);
const SELECTOR: Shape = Shape { rule: MergeRule::Selector, fields: &[(selector::LABELS, &SHARED)] };
const MATCH_RESOURCES: Shape = plain(&[("namespaceSelector", &SELECTOR), ("objectSelector", &SELECTOR)]);
const WEBHOOKS: Shape = list(
    ListRule::ByField("name"),
    &plain(&[("matchConditions", &NAMED), ("namespaceSelector", &SELECTOR), ("objectSelector", &SELECTOR)]),
);

/// The shape of a kind that has metadata and one more field with a special merge strategy.
macro_rules! kind {
    ($name:literal: $shape:expr) => {{
        const KIND: Shape = plain(&[METADATA, ($name, &$shape)]);
        &KIND
    }};
    ($name:literal { $($field:literal: $shape:expr),+ }) => {{
        const INNER: Shape = plain(&[$(($field, &$shape)),+]);
        kind!($name: INNER)
    }};
}

impl Shape {
    pub fn of(kind: GroupKind<'_>) -> &'static Self {
        const ANY: Shape = plain(&[METADATA, ("data", &SHARED), ("binaryData", &SHARED)]);
        match kind {
            ("", "Pod") => &POD,
            ("", "PodTemplate") => kind!("template": POD),
            ("", "ReplicationController") | ("apps", "ReplicaSet") => &WORKLOAD,
            ("batch", "Job") => &JOB,
            ("apps", "DaemonSet" | "StatefulSet") => {
                kind!("spec" { "template": POD, "updateStrategy": UNION })
            }
            ("apps", "Deployment") => kind!("spec" { "template": POD, "strategy": UNION }),
            ("batch", "CronJob") => kind!("spec" { "jobTemplate": JOB }),
            ("", "Service") => kind!("spec" { "ports": list(ListRule::ByPort("port"), &PLAIN) }),
            ("", "ServiceAccount") => &SERVICE_ACCOUNT,
            ("", "Node") => kind!("spec" { "podCIDRs": STRINGS }),
            ("", "ComponentStatus") => kind!("conditions": by("type")),
            ("policy", "PodDisruptionBudget") => kind!("spec" { "selector": leaf(MergeRule::Whole) }),
            ("scheduling.k8s.io", "PodGroup") => kind!("spec" { "resourceClaims": RESOURCE_CLAIMS }),
            ("storage.k8s.io", "CSINode") => kind!("spec" { "drivers": NAMED }),
            ("resource.k8s.io", "ResourceClaimTemplate") => kind!("spec": plain(&[METADATA])),
            (ADMISSION, "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration") => {
                kind!("webhooks": WEBHOOKS)
            }
            (ADMISSION, "ValidatingAdmissionPolicy") => {
                kind!("spec" { "matchConditions": NAMED, "variables": NAMED, "matchConstraints": MATCH_RESOURCES })
            }
            (ADMISSION, "MutatingAdmissionPolicy") => {
                kind!("spec" { "matchConditions": NAMED, "matchConstraints": MATCH_RESOURCES })
            }
            (ADMISSION, "MutatingAdmissionPolicyBinding" | "ValidatingAdmissionPolicyBinding") => {
                kind!("spec" { "matchResources": MATCH_RESOURCES })
            }
            _ => &ANY,
        }
    }

    pub fn field(&self, name: &str) -> &'static Self {
        self.fields.iter().find(|(known, _)| *known == name).map_or(&PLAIN, |(_, shape)| shape)
    }

    /// Whether other writers may have entries of their own in the value.
    pub fn is_shared(&self) -> bool {
        matches!(self.rule, MergeRule::Shared | MergeRule::Selector | MergeRule::List(..))
    }

    /// Whether this is a keyed list, and each of `items` has a distinct key.
    pub fn can_merge(&self, items: &[Value]) -> bool {
        let MergeRule::List(rule, _) = self.rule else { return false };
        let mut seen = HashSet::default();
        items.iter().all(|item| ItemKey::of(rule, item).is_some_and(|key| seen.insert(key)))
    }

    /// Empties the strings in `value`, except in its fields that are named in `whole`.
    fn outline(&self, value: &Value, whole: &[&str]) -> Value {
        match (value, self.rule) {
            (_, MergeRule::Selector) => value.clone(),
            (Value::Object(map), _) => {
                let outline = |(name, value): (&String, &Value)| match whole.contains(&name.as_str()) {
                    true => (name.clone(), value.clone()),
                    false => (name.clone(), self.field(name).outline(value, &[])),
                };
                map.iter().map(outline).collect()
            }
            (Value::Array(items), MergeRule::List(ListRule::ByField(key) | ListRule::ByPort(key), item)) => {
                items.iter().map(|value| item.outline(value, &[key, "protocol"])).collect()
            }
            (Value::Array(items), MergeRule::Plain) => items.iter().take(1).map(|_| "").collect(),
            (Value::String(_), _) => "".into(),
            _ => value.clone(),
        }
    }
}

/// The top-level fields that say which object a record is of. An outline keeps them whole.
pub(crate) const IDENTIFYING: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// Reduces a record to what is needed to remove fields later: its metadata, field names and list keys.
pub(crate) fn outline(kind: GroupKind<'_>, record: &Value) -> Value {
    Shape::of(kind).outline(record, &IDENTIFYING)
}
