//! Removes the values that the server derived from an object's old spec, so that it derives them from the new spec.
//!
//! The merge leaves alone a field that was never desired, but some such fields follow from desired ones: a pull policy
//! from an image's tag, or a NetworkPolicy's types from its rules. This file lists them for the built-in kinds. For
//! other kinds only the server can tell what is a default; see [`Transition::possible_defaults`].
//!
//! Nothing is removed unless the desired object has changed, and in a pod template only if that changes anyway.

use serde_json::{Value, json};

use super::{Difference, ListRule, Managers, Path};
use crate::{
    json,
    kind::{GroupKind, JOB, RBAC, SERVICE, is_workload},
};

/// The top-level fields that are no part of an object's spec.
const NOT_SPEC: [&str; 4] = ["apiVersion", "kind", "metadata", "status"];

const BY_NAME: ListRule = ListRule::ByField("name");

/// The inputs of one update of an object.
pub(crate) struct Transition<'a> {
    pub kind: GroupKind<'a>,
    pub record: Option<&'a Value>,
    /// The last-applied record after the update. `record` is the one before it.
    pub next: &'a Value,
    pub desired: &'a Value,
    pub live: &'a Value,
    pub managers: &'a Managers<'a>,
    /// The differences that come from a change of the desired object, and not from drift or another writer.
    pub intended: &'a [&'a Difference],
}

/// A field to set, or with `None` to remove.
pub(crate) type FieldEdit = (Path, Option<Value>);

impl Transition<'_> {
    /// The edits for a built-in kind.
    pub fn edits(&self) -> Vec<FieldEdit> {
        let mut edits = match self.kind {
            ("", "PodTemplate") => self.pod_template(&["template"]),
            ("batch", "CronJob") => self.pod_template(&["spec", "jobTemplate", "spec", "template"]),
            // A Job's template is immutable, so it is touched only if the service account itself changes.
            JOB => self.mirrored_identity(&Path::of(&["spec", "template", "spec"])),
            kind if is_workload(kind) => self.pod_template(&["spec", "template"]),
            _ => Vec::new(),
        };
        let mut derive_anew = |field: &[&str], stale: bool| {
            let path = Path::of(field);
            if stale && self.is_undesired(&path) {
                edits.push((path, None));
            }
        };
        match self.kind {
            ("", "ReplicationController") => {
                let labels = Path::of(&["spec", "template", "metadata", "labels"]);
                let was_derived = Some(&self.live["spec"]["selector"]) == labels.get(self.live);
                let selector = Path::of(&["spec", "selector"]);
                let stale = was_derived && (self.changes(&labels) || self.changes(&selector));
                derive_anew(&["spec", "selector"], stale);
                let keys = self.live["spec"]["selector"].as_object().into_iter().flat_map(|map| map.keys());
                for key in keys.filter(|_| stale && !self.is_undesired(&selector)) {
                    derive_anew(&["spec", "selector", key], true);
                }
            }
            ("apps", "StatefulSet") => {
                let rolling = ["spec", "updateStrategy", "rollingUpdate"];
                // The server adds the default block only if the strategy's type was left out too.
                let is_default = self.live["spec"]["updateStrategy"]["rollingUpdate"]["partition"] == 0
                    && self.desired["spec"]["updateStrategy"]["rollingUpdate"].is_null()
                    && self.managers.is_ours(&Path::of(&rolling));
                derive_anew(&rolling, is_default && self.changes(&Path::of(&rolling[..2])));
            }
            JOB => {
                let completions = ["spec", "completions"];
                let is_default =
                    self.live["spec"]["completions"] == 1 && self.managers.is_ours(&Path::of(&completions));
                derive_anew(&completions, is_default && self.changes(&Path::of(&["spec", "parallelism"])));
                edits.extend(self.single_completion());
            }
            ("networking.k8s.io", "NetworkPolicy") => {
                let types = ["spec", "policyTypes"];
                let has_egress = !json::is_empty(&self.live["spec"]["egress"]);
                let derived = if has_egress { &["Ingress", "Egress"][..] } else { &["Ingress"] };
                let was_derived = self.live["spec"]["policyTypes"] == Value::from(derived);
                let stale = was_derived && self.changes(&Path::of(&["spec", "egress"]))
                    || self.managers.is_ours(&Path::of(&types)) && !self.intended.is_empty();
                derive_anew(&types, stale);
            }
            (RBAC, "ClusterRole") => {
                let rule = Path::of(&["aggregationRule"]);
                let stops = self.changes(&rule) && self.desired["aggregationRule"].is_null();
                derive_anew(&["rules"], stops && !self.live["aggregationRule"].is_null());
            }
            SERVICE => {
                edits.extend(self.family_policy());
                edits.extend(self.unwanted_node_ports().into_iter().map(|path| (path, None)));
            }
            _ => {}
        }
        edits
    }

    /// Whether a Service's `clusterIP` must change, which no patch can do. The server puts `None` back if a patch
    /// removes it, and drops the connection on some patches that set it.
    pub fn needs_another_address(&self) -> bool {
        let spec = &self.desired["spec"];
        let address = Path::of(&["spec", "clusterIP"]);
        let addresses = Path::of(&["spec", "clusterIPs"]);
        let asked_for_none = |record: &Value| {
            record["spec"]["clusterIP"] == "None" || record["spec"]["clusterIPs"][0] == "None"
        };
        let current = &self.live["spec"]["clusterIP"];
        if self.kind != SERVICE || spec["type"] == "ExternalName" || current.is_null() {
            return false;
        }
        if !self.is_undesired(&address) {
            return self.differs_at(&address);
        }
        current == "None"
            && self.is_undesired(&addresses)
            && (self.record.is_some_and(asked_for_none)
                || self.managers.is_ours(&address) && self.changes(&Path::of(&["spec"])))
    }

    fn pod_template(&self, template: &[&str]) -> Vec<FieldEdit> {
        let template = Path::of(template);
        let spec = template.field("spec");
        let mut edits = self.mirrored_identity(&spec);
        // Removing a field or setting a zero may change nothing, so neither proves that the Pods roll.
        let rolls = self.intended.iter().any(|difference| {
            let surely_changes = match &difference.desired {
                Some(desired) => !json::is_zero(desired),
                None => difference.path.is_item(),
            };
            surely_changes && difference.path.starts_with(&template)
        });

        let identity = ["serviceAccountName", "serviceAccount"].map(|name| spec.field(name));
        if rolls && identity.iter().all(|path| self.is_undesired(path) && self.managers.is_ours(path)) {
            edits.extend(identity.map(|path| (path, None)));
        }

        let mut pull_anew = |image: Path, policy: Path| {
            let derived = image.get(self.live).and_then(Value::as_str).map(default_pull_policy);
            let was_derived = policy.get(self.live).and_then(Value::as_str) == derived;
            let stale = was_derived && self.differs_at(&image) || rolls && self.managers.is_ours(&policy);
            if stale && self.is_undesired(&policy) {
                edits.push((policy, None));
            }
        };
        let lists = ["containers", "initContainers"].map(|name| spec.field(name));
        for container in lists.iter().flat_map(|list| self.items(list, BY_NAME)) {
            pull_anew(container.field("image"), container.field("imagePullPolicy"));
        }
        for source in self.items(&spec.field("volumes"), BY_NAME).iter().map(|volume| volume.field("image")) {
            pull_anew(source.field("reference"), source.field("pullPolicy"));
        }
        edits
    }

    /// The server mirrors `serviceAccountName` and `serviceAccount`, so changing only one of them would be undone.
    fn mirrored_identity(&self, pod: &Path) -> Vec<FieldEdit> {
        let fields = ["serviceAccountName", "serviceAccount"].map(|name| pod.field(name));
        let differs = fields.iter().any(|path| self.differs_at(path));
        let desired = |path: &Path| path.get(self.desired).filter(|_| !self.is_undesired(path)).cloned();
        fields.iter().filter(|_| differs).map(|path| (path.clone(), desired(path))).collect()
    }

    /// The server keeps a Service's old `ipFamilyPolicy` if a patch removes it, so the patch has to set the default.
    fn family_policy(&self) -> Option<FieldEdit> {
        let policy = Path::of(&["spec", "ipFamilyPolicy"]);
        let default = |spec: &Value| match spec["clusterIP"] == "None" && json::is_empty(&spec["selector"]) {
            true => "RequireDualStack",
            false => "SingleStack",
        };
        let live = &self.live["spec"];
        let wanted = default(&self.desired["spec"]);
        let was_derived = live["ipFamilyPolicy"] == default(live) && !self.managers.is_foreign(&policy);
        let stale = self.differs_at(&policy) || was_derived && self.changes(&Path::of(&["spec", "selector"]));
        let has_families = self.desired["spec"]["type"] != "ExternalName" && live["type"] != "ExternalName";
        (stale && has_families && self.is_undesired(&policy)).then(|| (policy, Some(wanted.into())))
    }

    /// The server defaults `completions` to 1 only if `parallelism` is unset, which it never is in a live Job. Removing
    /// `completions` would therefore change it, and needlessly replace the Job.
    fn single_completion(&self) -> Option<FieldEdit> {
        let [completions, parallelism] = ["completions", "parallelism"].map(|name| Path::of(&["spec", name]));
        let is_dropped = self.differs_at(&completions) && self.is_undesired(&completions);
        (is_dropped && self.is_undesired(&parallelism) && self.live["spec"]["completions"] == 1)
            .then(|| (completions, Some(1.into())))
    }

    /// The node ports that were allocated to a Service which now asks for none.
    fn unwanted_node_ports(&self) -> Vec<Path> {
        let allocates = Path::of(&["spec", "allocateLoadBalancerNodePorts"]);
        let stops = allocates.get(self.desired) == Some(&Value::Bool(false)) && self.changes(&allocates);
        let ports = self.items(&Path::of(&["spec", "ports"]), ListRule::ByPort("port"));
        let node_ports = ports.iter().filter(|_| stops).map(|port| port.field("nodePort"));
        node_ports.filter(|path| self.is_undesired(path) && !self.managers.is_foreign(path)).collect()
    }

    /// The paths of the desired items of a keyed list.
    fn items(&self, list: &Path, rule: ListRule) -> Vec<Path> {
        let items = list.get(self.desired).and_then(Value::as_array).into_iter().flatten();
        items.filter_map(|item| list.item(rule, item)).collect()
    }

    fn is_undesired(&self, path: &Path) -> bool {
        path.get(self.desired).is_none_or(|value| json::is_empty(value) || value == "")
    }

    fn differs_at(&self, path: &Path) -> bool {
        self.intended.iter().any(|difference| difference.path.starts_with(path))
    }

    /// Whether the desired value at `path` has changed since the last write, even if the live object already has it.
    fn changes(&self, path: &Path) -> bool {
        let at = |object| path.get(object).unwrap_or(&Value::Null);
        self.differs_at(path)
            || self.record.is_some_and(|record| !json::same_ignoring_zeros(at(record), at(self.next)))
    }

    /// For a kind that is not built in: the live fields that were not desired before, and that no other writer owns.
    ///
    /// The caller removes them in a dry run. Those that the server puts back unchanged are defaults.
    pub fn possible_defaults(&self) -> Vec<Path> {
        let (Some(record), Some(live)) = (self.record, self.live.as_object()) else { return Vec::new() };
        let in_spec = |name: &&String| !NOT_SPEC.contains(&name.as_str());
        // Go's typed objects have no kind in their record, and empty structs that their author never set.
        let has_filler = record["kind"].is_null();
        let names = [record, self.next].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys());
        let changes = names.filter(in_spec).any(|name| match has_filler {
            true => self.changes(&Path::of(&[name])),
            false => record[name] != self.next[name] || self.differs_at(&Path::of(&[name])),
        });
        let mut found = Vec::new();
        for name in live.keys().filter(in_spec).filter(|_| changes) {
            self.find_unowned(Path::of(&[name]), &record[name], &live[name], &mut found);
        }
        found
    }

    fn find_unowned(&self, path: Path, recorded: &Value, live: &Value, found: &mut Vec<Path>) {
        if recorded.is_null() && !self.managers.is_foreign(&path) {
            return found.push(path);
        }
        for (name, value) in json::fields(live) {
            self.find_unowned(path.field(name), &recorded[name], value, found);
        }
    }

    /// The edits that remove `defaults` from `target`, except for the parts of them that are now desired.
    pub fn without_defaults(&self, defaults: &[Path], target: &Value) -> Vec<FieldEdit> {
        let mut left = target.clone();
        let mut edits = Vec::new();
        let mut open = defaults.to_vec();
        while let Some(path) = open.pop() {
            match (path.get(self.desired).filter(|desired| !desired.is_null()), path.get(&left)) {
                (Some(Value::Object(_)), Some(Value::Object(live))) => {
                    open.extend(live.keys().map(|name| path.field(name)))
                }
                (None, Some(_)) => {
                    path.set(&mut left, None);
                    // A map that held only defaults is removed too.
                    let is_emptied = |parent: &Path| parent.get(&left).is_some_and(|map| *map == json!({}));
                    open.extend(path.parent().filter(is_emptied));
                    edits.push((path, None));
                }
                _ => {}
            }
        }
        edits
    }
}

fn default_pull_policy(image: &str) -> &'static str {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let tag = name.rsplit('/').next().and_then(|last| last.split_once(':')).map(|(_, tag)| tag);
    if tag == Some("latest") || tag.is_none() && digest.is_empty() { "Always" } else { "IfNotPresent" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_image_that_can_move_is_always_pulled() {
        for image in ["app", "host:5000/app", "app:latest", "app:latest@sha256:00"] {
            assert_eq!(default_pull_policy(image), "Always", "{image}");
        }
        for image in ["app:1", "host:5000/app:1", "app@sha256:00"] {
            assert_eq!(default_pull_policy(image), "IfNotPresent", "{image}");
        }
    }
}
