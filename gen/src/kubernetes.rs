//! Recognizes a schema that is really one of Kubernetes' own types, such as a container or a label selector.
//!
//! A type *fits* a schema if it can hold every value of the schema. Many types fit a small schema by chance, so the
//! schema must also have most of the type's fields, and a small one must resemble it in its name or its descriptions.
//!
//! The script `update-types` writes `kubernetes_types.txt`. Each line has a type, the minor version of Kubernetes from
//! which the line holds, and the fields as `name:type:initials`. In a field's type, `!` means required, `[` a list and
//! `{` a map. The initials are those of the first sentence of the field's description.

use std::{collections::BTreeMap, sync::LazyLock};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps as Schema, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};

/// The minor versions of Kubernetes for which a program can be compiled.
pub(crate) const OLDEST: u8 = 33;
const NEWEST: u8 = 37;
/// A schema with this many fields, nested ones included, does not fit a type by chance.
const DISTINCTIVE: usize = 5;
const OBJECT_META: &str = "metav1.ObjectMeta";

/// The modules that the table's types are in, as k8s-openapi has them.
pub(crate) const MODULES: [(&str, &str); 8] = [
    ("appsv1", "api::apps::v1"),
    ("autoscalingv2", "api::autoscaling::v2"),
    ("batchv1", "api::batch::v1"),
    ("corev1", "api::core::v1"),
    ("metav1", "apimachinery::pkg::apis::meta::v1"),
    ("networkingv1", "api::networking::v1"),
    ("policyv1", "api::policy::v1"),
    ("rbacv1", "api::rbac::v1"),
];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct KubernetesType {
    /// Such as `corev1::Container`.
    pub path: String,
    /// The first minor version of Kubernetes in which the type fits.
    pub since: u8,
}

struct KnownField {
    type_: &'static str,
    is_required: bool,
    initials: &'static str,
}

type Fields = BTreeMap<&'static str, KnownField>;

#[derive(Default)]
struct KnownType {
    /// The type's fields, by the version from which they hold.
    versions: BTreeMap<u8, Fields>,
    /// The name of each field in Kubernetes that has this type.
    used_as: Vec<&'static str>,
}

static TYPES: LazyLock<BTreeMap<&str, KnownType>> = LazyLock::new(|| {
    let mut types = BTreeMap::<&str, KnownType>::new();
    for line in include_str!("kubernetes_types.txt").lines() {
        let [name, since, entries @ ..] = &*line.split(' ').collect::<Vec<_>>() else { continue };
        let mut fields = Fields::new();
        for entry in entries {
            let [key, type_, initials] = *entry.split(':').collect::<Vec<_>>() else { continue };
            types.entry(type_.trim_start_matches(['!', '[', '{'])).or_default().used_as.push(key);
            let is_required = type_.starts_with('!');
            fields.insert(key, KnownField { type_: type_.trim_start_matches('!'), is_required, initials });
        }
        types.entry(name).or_default().versions.insert(since.parse().unwrap_or(NEWEST), fields);
    }
    types
});

/// The type that `schema` stands for, if any. `field` is the name of the field that has the schema.
pub(crate) fn recognize(schema: &Schema, field: &str) -> Option<KubernetesType> {
    // The conditions of built-in kinds are all alike, and a CRD's condition is none of them.
    let candidates =
        TYPES.iter().filter(|(name, _)| !name.ends_with("Condition") || **name == "metav1.Condition");
    let ranked = candidates.filter_map(|(name, known)| Some((rank(schema, field, name, known)?, *name)));
    let (_, name) = ranked.max()?;
    let fitting = (OLDEST..=NEWEST).rev().take_while(|version| Comparison::at(*version).fits(schema, name));
    Some(KubernetesType { path: name.replace('.', "::"), since: fitting.last()? })
}

/// How likely it is that the schema is this type; the greater, the likelier. `None` if it is not.
fn rank(schema: &Schema, field: &str, name: &str, known: &KnownType) -> Option<impl Ord + use<>> {
    let (properties, first) = (schema.properties.as_ref()?, known.versions.values().next()?);
    let mut whole = Comparison::at(NEWEST);
    if !whole.fits(schema, name) {
        return None;
    }
    let mut top = Comparison::at(NEWEST);
    top.count(properties, name, first);
    let has_same_description = |(key, field): &(&String, &Schema)| {
        let own = initials(field.description.as_deref().unwrap_or_default());
        own.len() >= 3
            && known
                .versions
                .values()
                .any(|fields| fields.get(&***key).is_some_and(|known| known.initials == own))
    };
    let described = properties.iter().filter(has_same_description).count();
    // `passwordSecret` is named for `corev1.SecretKeySelector`.
    let start_of_name = name.split_once('.')?.1.chars().take(6).collect::<String>().to_lowercase();
    let is_common_word =
        matches!(field, "items" | "options" | "ports" | "rules" | "sources" | "spec" | "status");
    let is_named =
        (known.used_as.contains(&field) && !is_common_word) || field.to_lowercase().contains(&start_of_name);
    let is_likely =
        whole.found >= DISTINCTIVE || described > 0 || (is_named && whole.found == whole.expected);
    let has_most = [&top, &whole].iter().all(|tally| 3 * tally.found >= 2 * tally.expected);
    let percent = 100 * whole.found / whole.expected.max(1);
    // A label selector's requirement and a node selector's look the same, and the former is far more common.
    (is_likely && has_most).then_some((
        described,
        is_named,
        percent,
        name.starts_with("metav1"),
        known.used_as.len(),
    ))
}

/// Compares a schema with a type of one Kubernetes version, and counts how many of the type's fields the schema has.
struct Comparison {
    version: u8,
    expected: usize,
    found: usize,
}

impl Comparison {
    fn at(version: u8) -> Self {
        Self { version, expected: 0, found: 0 }
    }

    /// Whether the type can hold every value of the schema.
    fn fits(&mut self, schema: &Schema, type_: &str) -> bool {
        let is_int_or_string = schema.x_kubernetes_int_or_string == Some(true);
        let is = |name: &str| schema.type_.as_deref() == Some(name) && !is_int_or_string;
        let has_format = |name: &str| schema.format.as_deref() == Some(name);
        if let Some(item) = type_.strip_prefix('[') {
            let Some(JSONSchemaPropsOrArray::Schema(items)) = &schema.items else { return false };
            return is("array") && !allows_unnamed_fields(schema) && self.fits_item(items, item);
        }
        if let Some(value) = type_.strip_prefix('{') {
            let Some(JSONSchemaPropsOrBool::Schema(values)) = &schema.additional_properties else {
                return false;
            };
            return is("object") && schema.properties.is_none() && self.fits_item(values, value);
        }
        match type_ {
            "String" => is("string"),
            "bool" => is("boolean"),
            "i32" => is("integer") && has_format("int32"),
            "i64" => is("integer"),
            "Quantity" | "IntOrString" => is_int_or_string,
            "metav1.Time" => is("string") && has_format("date-time"),
            _ => is("object") && !allows_unnamed_fields(schema) && self.fits_struct(schema, type_),
        }
    }

    fn fits_item(&mut self, schema: &Schema, type_: &str) -> bool {
        schema.nullable != Some(true) && self.fits(schema, type_)
    }

    fn fits_struct(&mut self, schema: &Schema, name: &str) -> bool {
        let Some(known) = TYPES.get(name) else { return false };
        let Some((_, fields)) = known.versions.range(..=self.version).next_back() else { return false };
        let none = BTreeMap::new();
        let properties = schema.properties.as_ref().unwrap_or(&none);
        if !properties.keys().all(|key| fields.contains_key(&**key)) {
            return false;
        }
        self.count(properties, name, known.versions.values().next().unwrap_or(fields));
        fields.iter().all(|(key, known)| match properties.get(*key) {
            None => !known.is_required,
            // The type would drop a null, and the API server would then put the default in its place.
            Some(field) if field.nullable == Some(true) && (known.is_required || field.default.is_some()) => {
                false
            }
            Some(field) => {
                (!known.is_required || may_always_write(schema, key, field)) && self.fits(field, known.type_)
            }
        })
    }

    /// Counts the fields of `oldest`, since a CRD may have been made before the later ones were added.
    fn count(&mut self, properties: &BTreeMap<String, Schema>, name: &str, oldest: &Fields) {
        // controller-gen leaves out most of the metadata, and `claims` is newer than most CRDs.
        let counts = |key: &str| match name {
            OBJECT_META => {
                matches!(key, "labels" | "annotations" | "finalizers" | "name" | "namespace")
                    && !properties.is_empty()
            }
            _ => key != "claims",
        };
        for key in oldest.keys().filter(|key| counts(key)) {
            self.expected += 1;
            self.found += usize::from(properties.contains_key(*key));
        }
    }
}

/// k8s-openapi writes a required field even if it was absent. That must not make a valid object invalid.
fn may_always_write(parent: &Schema, key: &str, field: &Schema) -> bool {
    let may_be_empty = field.min_length.unwrap_or(0) == 0 && field.pattern.is_none() && field.enum_.is_none();
    let has_empty_default = field.default.as_ref().is_none_or(|default| default.0 == "");
    // Kubernetes made these two required late, and treats an empty one as absent.
    let is_harmless = matches!(key, "name" | "ip") && may_be_empty && has_empty_default;
    is_harmless || parent.required.iter().flatten().any(|name| name == key)
}

/// Whether the API server stores fields of an object that are not among the schema's `properties`.
pub(crate) fn allows_unnamed_fields(schema: &Schema) -> bool {
    schema.x_kubernetes_preserve_unknown_fields == Some(true)
        || schema.x_kubernetes_embedded_resource == Some(true)
        || !matches!(schema.additional_properties, None | Some(JSONSchemaPropsOrBool::Bool(false)))
}

/// controller-gen gives a quantity a pattern that lists the binary suffixes.
pub(crate) fn is_quantity(schema: &Schema) -> bool {
    schema.pattern.as_ref().is_some_and(|pattern| pattern.contains("[KMGTPE]i"))
}

/// The first letters of the first ten words of the first sentence, as `update-types` finds them.
fn initials(description: &str) -> String {
    let spaced = description.split_whitespace().take(30).collect::<Vec<_>>().join(" ");
    let words = spaced.split(". ").next().unwrap_or_default().split(|c: char| !c.is_ascii_alphanumeric());
    words.filter_map(|word| word.chars().next()).take(10).collect::<String>().to_lowercase()
}
