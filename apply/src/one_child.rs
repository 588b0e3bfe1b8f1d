//! The methods of [`ObjectSet`] that say how one child is treated, or that change it as it is added.

use kube::Resource;
use serde::Serialize;
use serde_json::Value;

use crate::{
    ObjectSet,
    child_options::{ChildOptions, Input, version_of},
    diff::strategic_merge,
    json,
    kind::{CONFIG_MAP, Kinded, POD, SECRET, pod_template_path},
    marks::MARK_PREFIX,
    object_set::Entry,
};

impl ObjectSet {
    /// The set with `object` added, which is created if it is missing and never updated. So a handler can generate a new
    /// password on every run, and only the first one is stored.
    ///
    /// The object is a member like any other: it is pruned when it leaves the set, and created anew if it is deleted.
    #[must_use]
    #[doc(alias = "IfNotPresent")]
    pub fn with_created_once<K: Resource<DynamicType: 'static> + Serialize>(self, object: &K) -> Self {
        self.with_options(object, ChildOptions { is_created_once: true, ..ChildOptions::default() })
    }

    /// The set with `object` added, which is left out while the server lacks its kind, as a PodMonitor is in a cluster
    /// without Prometheus. Its kind must still be declared.
    #[must_use]
    pub fn with_if_served<K: Resource<DynamicType: 'static> + Serialize>(self, object: &K) -> Self {
        self.with_options(object, ChildOptions { is_optional: true, ..ChildOptions::default() })
    }

    fn with_options<K: Resource<DynamicType: 'static> + Serialize>(
        mut self,
        object: &K,
        options: ChildOptions,
    ) -> Self {
        self.push(Entry::of(object).map(|entry| Entry { options, ..entry }));
        self
    }

    /// Rolls the Pods of the workload that was added last whenever `input`, a ConfigMap or a Secret, changes. `input` is
    /// either another child of this set, or an object that was read from the cluster.
    ///
    /// A ConfigMap counts by its data. A Secret counts by its UID and resourceVersion, because a digest of its values
    /// would let whoever can read Pods test guesses at them. So a change of a Secret's labels rolls the Pods too.
    ///
    /// ```
    /// # use k8s_openapi::api::{apps::v1::Deployment, core::v1::{ConfigMap, Secret}};
    /// # fn children(settings: ConfigMap, web: Deployment, certificate: Secret) -> remuda_apply::ObjectSet {
    /// remuda_apply::ObjectSet::new().with(&settings).with(&web).rolled_by(&settings).rolled_by(&certificate)
    /// # }
    /// ```
    #[must_use]
    #[doc(alias = "checksum", alias = "reloader")]
    pub fn rolled_by<K: Resource<DynamicType: 'static> + Serialize>(self, input: &K) -> Self {
        self.edit_last("rolled_by", |workload| {
            pod_template_path(&parse(workload)?).ok_or("it has no pod template")?;
            let entry =
                Entry::of(input).map_err(|(input, problem)| format!("{input} cannot roll it: {problem}"))?;
            if ![CONFIG_MAP, SECRET].contains(&entry.gvk.group_kind()) {
                return Err(format!("only a ConfigMap or a Secret can roll it, not a {}", entry.gvk.kind));
            }
            let is_secret = entry.gvk.group_kind() == SECRET;
            let version = version_of(&parse(&entry)?, is_secret || K::metadata_api());
            workload.options.inputs.push(Input { is_secret, key: entry.key, version });
            Ok(())
        })
    }

    /// Merges `patch` into the object that was added last, as a strategic merge patch. If `patch` is `None`, nothing changes.
    ///
    /// Items of keyed lists, such as `containers` and `env`, are merged by their key, and new ones are appended. Other
    /// lists are replaced. A `null` removes a field, and `$patch: delete` and `$patch: replace` work as in kubectl. Of the
    /// metadata, a patch may change only labels and annotations, and not those that apply uses.
    ///
    /// In a patch type of your own, give each `Option` serde's `skip_serializing_if`, or its `None` removes the field.
    ///
    /// Whoever writes the patch can set any other field, with the operator's permissions.
    #[must_use]
    pub fn patched(self, patch: &impl Serialize) -> Self {
        self.patch_last("patched", patch, |entry, object, patch| {
            let before = protected_fields(object);
            strategic_merge(entry.gvk.group_kind(), object, patch)?;
            match protected_fields(object) == before {
                true => Ok(()),
                false => Err(format!(
                    "it may change neither the kind, nor any metadata but labels and annotations, nor those that start \
                     with {MARK_PREFIX}"
                )),
            }
        })
    }

    /// Like [`patched`](Self::patched), for a patch of the pod template, such as a `PodTemplateSpec` in the parent's spec.
    #[must_use]
    pub fn pod_template_patched(self, patch: &impl Serialize) -> Self {
        self.patch_last("pod_template_patched", patch, |_, object, patch| {
            let path = pod_template_path(object).ok_or("the object has no pod template")?;
            strategic_merge(POD, path.iter().fold(object, |value, name| &mut value[name]), patch)
        })
    }

    fn patch_last(
        self,
        method: &str,
        patch: &impl Serialize,
        merge: impl FnOnce(&Entry, &mut Value, &json::Object) -> Result<(), String>,
    ) -> Self {
        self.edit_last(method, |entry| {
            let patch = match serde_json::to_value(patch) {
                Ok(Value::Null) => return Ok(()),
                Ok(Value::Object(patch)) => patch,
                _ => return Err("its patch is not a map".to_owned()),
            };
            let mut object = parse(entry)?;
            merge(entry, &mut object, &patch)
                .map_err(|problem| format!("its patch is invalid: {problem}"))?;
            entry.json = object.to_string().into_bytes().into();
            Ok(())
        })
    }
}

fn parse(entry: &Entry) -> Result<Value, String> {
    entry.parse().map_err(|error| error.to_string())
}

/// What a patch may not change.
fn protected_fields(object: &Value) -> [Value; 3] {
    let mut metadata = object["metadata"].clone();
    for map in ["labels", "annotations"] {
        json::edit(&mut metadata, &[map], |entries| entries.retain(|key, _| key.starts_with(MARK_PREFIX)));
    }
    [object["apiVersion"].clone(), object["kind"].clone(), metadata]
}
