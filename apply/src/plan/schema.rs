//! Looks up a field that the server refused as unknown, such as `spec.routes[0].weight`, in an object or in a CRD's
//! schema. That tells a misspelt field from one that the set's own CRD is about to add.

use serde_json::Value;

/// Splits the path into names and list indexes. A name that contains a dot is mistaken for two names.
fn steps(field: &str) -> impl Iterator<Item = &str> {
    field.split(['.', '[']).filter(|step| !step.is_empty())
}

fn position(step: &str) -> Option<usize> {
    step.strip_suffix(']')?.parse().ok()
}

/// Whether `object` has the field, as null. Nothing is lost if the server drops that.
pub(crate) fn is_null(object: &Value, field: &str) -> bool {
    let found = steps(field).try_fold(object, |value, step| match position(step) {
        Some(at) => value.get(at),
        None => value.get(step),
    });
    found.is_some_and(Value::is_null)
}

/// Whether the schema of this version of the CRD accepts the field.
pub(crate) fn defines(crd: &Value, version: &str, field: &str) -> bool {
    let mut versions = crd["spec"]["versions"].as_array().into_iter().flatten();
    let Some(version) = versions.find(|found| found["name"] == version) else { return false };
    let mut schema = &version["schema"]["openAPIV3Schema"];
    for step in steps(field) {
        let inner = match position(step) {
            Some(_) => schema.get("items"),
            None => schema["properties"].get(step),
        };
        let Some(inner) = inner else {
            return schema["x-kubernetes-preserve-unknown-fields"] == true
                || !schema["additionalProperties"].is_null();
        };
        schema = inner;
    }
    true
}
