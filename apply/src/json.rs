//! Small tools for JSON trees. None depends on the order in which a map iterates.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

pub(crate) type Object = Map<String, Value>;

struct Sorted<'a>(&'a Value);

impl Serialize for Sorted<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(Sorted)),
            Value::Object(map) => {
                serializer.collect_map(sorted(map).map(|(key, value)| (key, Sorted(value))))
            }
            scalar => scalar.serialize(serializer),
        }
    }
}

pub(crate) fn sorted(map: &Object) -> impl Iterator<Item = (&String, &Value)> {
    let mut entries: Vec<_> = map.iter().collect();
    entries.sort_unstable_by_key(|(key, _)| *key);
    entries.into_iter()
}

/// Compact JSON with sorted keys.
pub(crate) fn canonical(value: &Value) -> String {
    // A tree has only string keys, so this cannot fail.
    serde_json::to_string(&Sorted(value)).unwrap_or_default()
}

/// Compact JSON, in a buffer that a usual object does not outgrow.
pub(crate) fn to_bytes(value: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut json = Vec::with_capacity(1000);
    serde_json::to_writer(&mut json, value)?;
    Ok(json)
}

/// Changes the map at `path`. Whatever stands in the way is replaced by a map.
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

/// A string in `metadata`, or the empty string.
pub(crate) fn meta<'a>(object: &'a Value, field: &str) -> &'a str {
    object["metadata"][field].as_str().unwrap_or_default()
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
    object["metadata"]["ownerReferences"].as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Whether there is nothing in `value` but nulls, empty lists and maps of those.
pub(crate) fn is_hollow(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.values().all(is_hollow),
        _ => false,
    }
}

/// Whether `value` is hollow, or the zero of its type.
pub(crate) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Object(map) => map.values().all(is_blank),
        _ => is_hollow(value) || value == "" || *value == 0 || *value == false,
    }
}

/// Whether two values are equal if a blank counts as absent.
pub(crate) fn same_but_blanks(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Object(left), Value::Object(right)) => {
            left.keys().chain(right.keys()).all(|key| same_but_blanks(&a[key], &b[key]))
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_but_blanks(a, b))
        }
        (Value::Null, other) | (other, Value::Null) => is_blank(other),
        _ => a == b,
    }
}

pub(crate) fn empty() -> Value {
    Value::Object(Object::new())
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
