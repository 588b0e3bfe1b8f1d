//! Reads a CRD as JSON, in which form it also has the fields that this build's type lacks.

use serde_json::{Map, Value};

pub(super) const SCHEMA: &str = "openAPIV3Schema";
pub(super) const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
pub(super) const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
pub(super) const EMBEDDED: &str = "x-kubernetes-embedded-resource";
pub(super) const LIST_TYPE: &str = "x-kubernetes-list-type";
pub(super) const LIST_KEYS: &str = "x-kubernetes-list-map-keys";
pub(super) const CEL_RULES: &str = "x-kubernetes-validations";
/// The keywords whose value is the schema of each element.
pub(super) const ELEMENTS: [&str; 2] = ["items", "additionalProperties"];

pub(super) fn versions(crd: &Value) -> &[Value] {
    list(&crd["spec"]["versions"])
}

/// The entry of `all` that has the same name as `like`.
pub(super) fn find<'a>(all: &'a [Value], like: &Value) -> Option<&'a Value> {
    all.iter().find(|entry| entry["name"] == like["name"])
}

/// Whether clients can use `version`, or objects may be stored in it.
pub(super) fn is_in_use(version: &Value, crd: &Value) -> bool {
    version["served"] == true
        || version["storage"] == true
        || list(&crd["status"]["storedVersions"]).contains(&version["name"])
}

/// The storage version, if there is exactly one, as the server demands.
pub(super) fn storage(crd: &Value) -> Option<&str> {
    let mut marked = versions(crd).iter().filter(|version| version["storage"] == true);
    marked.next().filter(|_| marked.next().is_none())?["name"].as_str()
}

pub(super) fn keeps_unknown(schema: &Value) -> bool {
    schema[KEEPS_UNKNOWN] == true || schema["additionalProperties"] == true
}

/// The path of the field `name` in the object at `parent`, as in `spec.replicas` or `spec.labels["a.b"]`.
pub(super) fn field_path(parent: &str, name: &str) -> String {
    let is_plain = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    match (is_plain, parent) {
        (true, "") => name.to_owned(),
        (true, _) => format!("{parent}.{name}"),
        (false, _) => format!("{parent}[{}]", Value::from(name)),
    }
}

/// The path of a list's items or of a map's values, for a keyword of [`ELEMENTS`].
pub(super) fn element_path(parent: &str, keyword: &str) -> String {
    format!("{parent}{}", if keyword == "items" { "[]" } else { ".*" })
}

/// `value` as JSON. A bound is stored as a float, and is written as `5` rather than `5.0`.
pub(super) fn text_of(value: &Value) -> String {
    value.as_f64().filter(|_| value.is_f64()).map_or_else(|| value.to_string(), |number| number.to_string())
}

pub(super) fn covers(whole: &Value, part: &Value) -> bool {
    list(part).iter().all(|item| list(whole).contains(item))
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flat_map(Map::iter)
}
