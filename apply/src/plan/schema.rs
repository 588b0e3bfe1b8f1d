//! Looks up the fields that the server calls unknown, which it writes as `spec.routes[0].weight`.

use serde_json::Value;

/// The names and the list positions on the way. A name with a dot in it cannot be told from two.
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

/// Whether a version of a CRD keeps the field.
pub(crate) fn defines(crd: &Value, version: &str, field: &str) -> bool {
    let mut versions = crd["spec"]["versions"].as_array().into_iter().flatten();
    let Some(version) = versions.find(|found| found["name"] == version) else { return false };
    let mut schema = &version["schema"]["openAPIV3Schema"];
    for step in steps(field) {
        let inner = match position(step) {
            Some(_) => schema.get("items"),
            None => schema["properties"].get(step),
        };
        match inner {
            Some(inner) => schema = inner,
            None => {
                return schema["x-kubernetes-preserve-unknown-fields"] == true
                    || !schema["additionalProperties"].is_null();
            }
        }
    }
    true
}
