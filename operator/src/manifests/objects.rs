//! [`Manifests`]: the objects, the ways to change them, and their YAML.

use std::{any::TypeId, collections::BTreeSet, fmt};

use k8s_openapi::NamespaceResourceScope;
use kube::Resource;
use remuda_generic::apply::name::safe_concat_name;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{BUILT_IN_NAMESPACES, ChartInputs, Deploy, deploy::check_namespace};
use crate::Error;

/// The label that names the operator, as `NAMESPACE.NAME`.
pub(super) const OPERATOR_LABEL: &str = "remuda/operator";

/// All that an operator needs in order to be deployed. It displays as YAML for `kubectl apply -f`, and
/// [`write_chart`](Self::write_chart) writes the same objects as a Helm chart.
///
/// Without an image, the Deployment and its PodDisruptionBudget are not printed. They can still be changed, for a chart.
///
/// ```
/// use k8s_openapi::api::{apps::v1::Deployment, policy::v1::PodDisruptionBudget};
/// use remuda_operator::{Error, Manifests};
///
/// fn adjust(manifests: &mut Manifests) -> Result<(), Error> {
///     manifests.edit(|deployment: &mut Deployment| deployment.spec.get_or_insert_default().replicas = Some(3))?;
///     manifests.remove(|_: &PodDisruptionBudget| true)
/// }
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Manifests {
    pub(super) deploy: Deploy,
    pub(super) notes: BTreeSet<String>,
    pub(super) objects: Vec<Value>,
    pub(super) chart: ChartInputs,
}

// Only a CRD's schema has floats, and no manifest can hold a NaN.
impl Eq for Manifests {}

impl Manifests {
    pub(super) fn new(
        deploy: &Deploy,
        notes: BTreeSet<String>,
        objects: Vec<Value>,
        chart: ChartInputs,
    ) -> Result<Self, String> {
        let mut manifests = Self { deploy: deploy.clone(), notes, objects: Vec::new(), chart };
        manifests.set(objects)?;
        Ok(manifests)
    }

    /// Copies of the objects of the kind `K`, in their order.
    pub fn all<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Result<Vec<K>, Error> {
        self.objects.iter().filter_map(|object| decode(object).transpose()).collect()
    }

    /// Lets `change` change each object of the kind `K`. The labels `remuda/component` and `remuda/operator` stay.
    pub fn edit<K>(&mut self, mut change: impl FnMut(&mut K)) -> Result<(), Error>
    where
        K: Resource<DynamicType = ()> + Serialize + DeserializeOwned,
    {
        let mut objects = self.objects.clone();
        for object in &mut objects {
            if let Some(mut typed) = decode::<K>(object)? {
                change(&mut typed);
                *object = encode(&typed).map_err(Error::Manifests)?;
            }
        }
        self.set(objects).map_err(Error::Manifests)
    }

    /// Adds an object, with the labels that all have. One of a namespaced kind goes into the operator's namespace, unless
    /// it names another. A `DynamicObject` must name its namespace itself.
    pub fn add<K: Resource<Scope: 'static> + Serialize>(&mut self, object: &K) -> Result<(), Error> {
        let mut added = encode(object).map_err(Error::Manifests)?;
        if TypeId::of::<K::Scope>() == TypeId::of::<NamespaceResourceScope>()
            && object.meta().namespace.is_none()
            && let Some(metadata) = added.get_mut("metadata").and_then(Value::as_object_mut)
        {
            metadata.insert("namespace".to_owned(), self.deploy.namespace.clone().into());
        }
        self.set(self.objects.iter().cloned().chain([added]).collect()).map_err(Error::Manifests)
    }

    /// Removes each object of the kind `K` for which `is_unwanted` returns true.
    pub fn remove<K>(&mut self, mut is_unwanted: impl FnMut(&K) -> bool) -> Result<(), Error>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let mut kept = Vec::new();
        for object in &self.objects {
            if !decode(object)?.is_some_and(|typed| is_unwanted(&typed)) {
                kept.push(object.clone());
            }
        }
        self.objects = kept;
        Ok(())
    }

    /// Replaces the objects, unless one of them could not be applied.
    fn set(&mut self, mut objects: Vec<Value>) -> Result<(), String> {
        let mut seen = BTreeSet::new();
        for object in &objects {
            let id @ (group, kind, namespace, name) = id(object);
            if group.is_none() || kind.is_empty() || name.is_empty() {
                return Err(format!(
                    "an object of the kind {kind:?} lacks its apiVersion, its kind or its name"
                ));
            }
            namespace.map(check_namespace).transpose()?;
            if !seen.insert(id) {
                return Err(format!("there would be two objects of the kind {kind} with the name {name:?}"));
            }
        }
        objects.iter_mut().for_each(|object| complete(object, &self.deploy));
        objects.sort_by_key(|object| match text(&object["kind"]) {
            "Namespace" => 0,
            "CustomResourceDefinition" => 1,
            "Deployment" => 3,
            _ => 2,
        });
        self.objects = objects;
        Ok(())
    }

    /// Whether `object` is of this kind, and has the ServiceAccount's namespace and name.
    pub(super) fn is_own(&self, object: &Value, kind: &str) -> bool {
        let (_, found, namespace, name) = id(object);
        (found, namespace, name) == (kind, Some(&self.deploy.namespace), &self.deploy.name)
    }

    /// What whoever deploys the objects must know, as lines of printable text.
    pub(super) fn all_notes(&self) -> BTreeSet<String> {
        // A YAML reader takes these characters for a line break, or refuses them.
        let is_unprintable =
            |c: char| c.is_control() || "\u{a0}\u{2028}\u{2029}\u{feff}\u{fffe}\u{ffff}".contains(c);
        let is_made = |namespace: &str| {
            namespace == self.deploy.namespace
                || BUILT_IN_NAMESPACES.contains(&namespace)
                || self.objects.iter().any(|object| id(object) == (Some(""), "Namespace", None, namespace))
        };
        let missing =
            self.objects.iter().filter_map(|object| id(object).2).filter(|namespace| !is_made(namespace));
        let missing = missing.map(|namespace| format!("The namespace {namespace} must exist."));
        self.notes.iter().map(|note| note.replace(is_unprintable, " ")).chain(missing).collect()
    }
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The object's group, kind, namespace and name.
pub(super) fn id(object: &Value) -> (Option<&str>, &str, Option<&str>, &str) {
    let group =
        object["apiVersion"].as_str().map(|version| version.split_once('/').map_or("", |parts| parts.0));
    let metadata = &object["metadata"];
    (group, text(&object["kind"]), metadata["namespace"].as_str(), text(&metadata["name"]))
}

pub(super) fn encode(object: &impl Serialize) -> Result<Value, String> {
    serde_json::to_value(object).map_err(|error| format!("an object cannot be encoded: {error}"))
}

/// Gives `None` for an object of another kind. The error leaves out serde's reason, which may quote a Secret's value.
fn decode<K: Resource<DynamicType = ()> + DeserializeOwned>(object: &Value) -> Result<Option<K>, Error> {
    let (_, kind, _, name) = id(object);
    if kind != K::kind(&()) || text(&object["apiVersion"]) != K::api_version(&()) {
        return Ok(None);
    }
    let unfit =
        |_| Error::Manifests(format!("the {kind} {name:?} does not fit {}", std::any::type_name::<K>()));
    K::deserialize(object).map(Some).map_err(unfit)
}

/// Adds what an object must have, whatever a program has changed.
///
/// The labels let an upgrade apply the roles and the CRDs separately, and let an uninstall find what earlier releases
/// printed.
pub(super) fn complete(object: &mut Value, deploy: &Deploy) {
    let component = match text(&object["kind"]) {
        "Namespace" => "namespace",
        "CustomResourceDefinition" => "crd",
        "ClusterRole" | "ClusterRoleBinding" | "Role" | "RoleBinding" => "rbac",
        _ => "workload",
    };
    let labels = &mut object["metadata"]["labels"];
    labels["remuda/component"] = component.into();
    labels[OPERATOR_LABEL] = safe_concat_name([&*deploy.full_name()]).into();
    if object["kind"] == "Deployment" && object["spec"]["strategy"]["type"] == "Recreate" {
        // The null removes the defaults that the server filled in for an earlier rolling strategy.
        object["spec"]["strategy"]["rollingUpdate"] = Value::Null;
    }
}

impl fmt::Display for Manifests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Derived from the operator's code. After a change to that, print it again.")?;
        self.all_notes().iter().try_for_each(|note| writeln!(f, "# {note}"))?;
        let deployment = self.objects.iter().find(|object| self.is_own(object, "Deployment"));
        let containers =
            deployment.and_then(|found| found["spec"]["template"]["spec"]["containers"].as_array());
        let lacks_image = containers.into_iter().flatten().any(|container| container["image"].is_null());
        let needs_image =
            |object: &Value| self.is_own(object, "Deployment") || self.is_own(object, "PodDisruptionBudget");
        let mut printed = self.objects.iter().filter(|object| !(lacks_image && needs_image(object)));
        printed.try_for_each(|object| write_document(f, object))
    }
}

fn write_document(out: &mut impl fmt::Write, object: &Value) -> fmt::Result {
    // By default the writer quotes what YAML 1.1, which kubectl reads, takes for no string: `on`, `0644`, `1e3`.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    writeln!(out, "---")?;
    serde_saphyr::to_fmt_writer_with_options(out, object, options).map_err(|_| fmt::Error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_yaml_1_1_would_read_as_something_else_is_quoted() {
        let object = serde_json::json!({"on": ["yes", "1e3", "0644", "12:30", "", "a\n---\nb"]});
        let mut yaml = String::new();
        write_document(&mut yaml, &object).unwrap();
        let expected = [
            r#""on":"#,
            r#"- "yes""#,
            r#"- "1e3""#,
            r#"- "0644""#,
            r#"- "12:30""#,
            r#"- """#,
            r#"- "a\n---\nb""#,
        ];
        assert_eq!(yaml.lines().skip(1).collect::<Vec<_>>(), expected);
    }
}
