//! Helpers to read, edit and compare Kubernetes objects as JSON values. None depends on a map's iteration order.

use serde::Serialize;
use serde_json::{Map, Value};

pub(crate) type Object = Map<String, Value>;

pub(crate) fn sorted(map: &Object) -> impl Iterator<Item = (&String, &Value)> {
    let mut entries: Vec<_> = map.iter().collect();
    entries.sort_unstable_by_key(|(key, _)| *key);
    entries.into_iter()
}

/// Compact JSON with sorted keys.
pub(crate) fn canonical(value: &Value) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    sorted.to_string()
}

/// Serializes to compact JSON, in a buffer that is large enough for a typical object.
pub(crate) fn to_bytes(value: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut json = Vec::with_capacity(1000);
    serde_json::to_writer(&mut json, value)?;
    Ok(json)
}

/// Calls `change` with the map at `path`. Any value on the path that is missing or not a map becomes an empty map.
pub(crate) fn edit<T>(value: &mut Value, path: &[&str], change: impl FnOnce(&mut Object) -> T) -> T {
    let mut map = match value.take() {
        Value::Object(map) => map,
        _ => Object::new(),
    };
    let result = match path {
        [] => change(&mut map),
        [first, rest @ ..] => match map.get_mut(*first) {
            Some(inner) => edit(inner, rest, change),
            None => edit(map.entry(*first).or_insert(Value::Null), rest, change),
        },
    };
    *value = Value::Object(map);
    result
}

/// Sets `field` in the map at `path`, creating that map if necessary.
pub(crate) fn set(value: &mut Value, path: &[&str], field: &str, new: impl Into<Value>) {
    edit(value, path, |map| map.insert(field.to_owned(), new.into()));
}

/// The string, or `""` if `value` is not a string.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of the list, or none if `value` is not a list.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The fields of the map, or none if `value` is not a map.
pub(crate) fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

pub(crate) fn has_item(list: &Value, wanted: &str) -> bool {
    items(list).iter().any(|item| item == wanted)
}

/// Whether `test` holds for the name and the value of any field, at any depth.
pub(crate) fn any_field(value: &Value, test: &impl Fn(&str, &Value) -> bool) -> bool {
    fields(value).any(|(name, value)| test(name, value) || any_field(value, test))
        || items(value).iter().any(|item| any_field(item, test))
}

/// A string in `metadata`, or the empty string.
pub(crate) fn meta<'a>(object: &'a Value, field: &str) -> &'a str {
    text(&object["metadata"][field])
}

pub(crate) fn label<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["labels"][key].as_str()
}

pub(crate) fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

pub(crate) fn set_annotation(object: &mut Value, key: &str, text: Option<String>) {
    edit(object, &["metadata", "annotations"], |annotations| match text {
        Some(text) => annotations.insert(key.to_owned(), text.into()),
        None => annotations.remove(key),
    });
}

pub(crate) fn owner_references(object: &Value) -> &[Value] {
    items(&object["metadata"]["ownerReferences"])
}

pub(crate) fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Whether `value` is null, an empty list, or a map that holds only such values.
pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.values().all(is_empty),
        _ => false,
    }
}

/// Whether `value` [is empty](is_empty), is `""`, `0` or `false`, or is a map that holds only such values.
pub(crate) fn is_zero(value: &Value) -> bool {
    match value {
        Value::Object(map) => map.values().all(is_zero),
        _ => is_empty(value) || value == "" || *value == 0 || *value == false,
    }
}

/// Whether two values are equal, if an absent field counts as equal to a [zero](is_zero).
pub(crate) fn same_ignoring_zeros(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Object(left), Value::Object(right)) => {
            left.keys().chain(right.keys()).all(|key| same_ignoring_zeros(&a[key], &b[key]))
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_ignoring_zeros(a, b))
        }
        (Value::Null, other) | (other, Value::Null) => is_zero(other),
        _ => a == b,
    }
}

pub(crate) fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            set.map(|(name, value)| (name.clone(), without_nulls(value))).collect()
        }
        scalar => scalar.clone(),
    }
}

/// The JSON merge patch that turns `from` into `to`.
pub(crate) fn merge_patch(from: &Value, to: &Value) -> Value {
    let (Value::Object(from), Value::Object(to)) = (from, to) else { return to.clone() };
    let removed = from.keys().filter(|key| !to.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = to.iter().filter_map(|(key, new)| match from.get(key) {
        Some(old) if old == new => None,
        old => Some((key.clone(), merge_patch(old.unwrap_or(&Value::Null), new))),
    });
    Value::Object(removed.chain(changed).collect())
}
