//! Keeps the values of Secrets out of last-applied records and dry-run plans, and normalises a Secret's `data`.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

use crate::{APPLIED_ANNOTATION, json, other_tools::managers::MANIFEST_ANNOTATIONS};

/// Annotations in which other tools repeat a Secret's values.
const QUOTING_ANNOTATIONS: [&str; 3] = [MANIFEST_ANNOTATIONS[0], MANIFEST_ANNOTATIONS[1], APPLIED_ANNOTATION];

/// The top-level fields that hold no secret value. Any other field may be a misspelt `data`.
const PUBLIC_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "type", "immutable"];

/// Whether the field at `path` of a Secret may hold one of its values.
pub(crate) fn is_sensitive(path: &[&str]) -> bool {
    match path {
        ["metadata", "annotations", key, ..] => QUOTING_ANNOTATIONS.contains(key),
        [] | ["metadata"] | ["metadata", "annotations"] => true,
        [field, ..] => !PUBLIC_FIELDS.contains(field),
    }
}

/// Empties every value, and keeps the keys.
pub(crate) fn blank(secret: &mut Value) {
    let fields = secret.as_object_mut().into_iter().flatten();
    for (_, value) in fields.filter(|(field, _)| !PUBLIC_FIELDS.contains(&field.as_str())) {
        match value {
            Value::Object(entries) => entries.values_mut().for_each(blank_value),
            other => blank_value(other),
        }
    }
    for key in QUOTING_ANNOTATIONS {
        if json::annotation(secret, key).is_some() {
            json::set_annotation(secret, key, Some(String::new()));
        }
    }
}

fn blank_value(value: &mut Value) {
    if !value.is_null() {
        *value = "".into();
    }
}

/// Gives `data` the form in which the server stores it: with `stringData` folded in, and no line breaks.
pub(crate) fn fold(secret: &mut Value) -> Result<(), String> {
    for field in ["data", "stringData"] {
        if !secret[field].is_null() && !secret[field].is_object() {
            return Err(format!("{field} is not a map"));
        }
    }
    for (_, value) in secret.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten() {
        if let Value::String(text) = value {
            text.retain(|c| c != '\n' && c != '\r');
        }
    }
    let Some(Value::Object(plain)) = json::edit(secret, &[], |fields| fields.remove("stringData")) else {
        return Ok(());
    };
    for (key, value) in plain {
        let encoded = match value {
            Value::String(text) => STANDARD.encode(text).into(),
            Value::Null => Value::Null,
            _ => return Err(format!("stringData.{key} is not a string; put it in quotes")),
        };
        json::set(secret, &["data"], &key, encoded);
    }
    Ok(())
}
