//! Compares the two sides of an update, to tell a fault that it brings from one that was there before.

use serde_json::Value;

use super::change::{Operation, Request};

/// What the server changes by itself, and the finalizers.
const BOOKKEEPING: [&str; 4] = ["finalizers", "managedFields", "resourceVersion", "generation"];

pub(super) struct Update {
    old: Value,
    new: Value,
}

impl Update {
    pub fn of(request: &Request) -> Option<Self> {
        let old = request.old.as_ref().filter(|_| request.operation == Operation::Update)?;
        Some(Self { old: tree(old)?, new: tree(&request.object)? })
    }

    /// Whether it changes nothing, or only takes finalizers off.
    pub fn only_releases(&self) -> bool {
        let before = finalizers(&self.old);
        finalizers(&self.new).iter().all(|finalizer| before.contains(finalizer))
            && self.is_of_metadata()
            && same_but(&self.old["metadata"], &self.new["metadata"], &BOOKKEEPING)
    }

    pub fn is_of_metadata(&self) -> bool {
        same_but(&self.old, &self.new, &["metadata"])
    }

    /// Whether `field` has the same value on both sides, or none. The empty path is the whole object.
    pub fn leaves(&self, field: &str) -> bool {
        let path = format!(".{}", field.trim_start_matches('.'));
        if path == "." { self.is_of_metadata() } else { find(&self.old, &path) == find(&self.new, &path) }
    }
}

/// A top-level field that is nested too deeply to be a tree stays text, which can still be compared.
fn tree(json: &[u8]) -> Option<Value> {
    let fields: std::collections::BTreeMap<String, &serde_json::value::RawValue> =
        serde_json::from_slice(json).ok()?;
    let parse = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
    Some(Value::Object(fields.into_iter().map(|(field, json)| (field, parse(json.get()))).collect()))
}

fn finalizers(object: &Value) -> &[Value] {
    object["metadata"]["finalizers"].as_array().map_or(&[], Vec::as_slice)
}

/// Whether two objects agree in all fields but `ignored`. A null is no value.
fn same_but(a: &Value, b: &Value, ignored: &[&str]) -> bool {
    let names = [a, b].into_iter().filter_map(Value::as_object).flat_map(|fields| fields.keys());
    names.filter(|name| !ignored.contains(&name.as_str())).all(|name| same(&a[name], &b[name]))
}

fn same(a: &Value, b: &Value) -> bool {
    if a.is_object() && b.is_object() { same_but(a, b, &[]) } else { a == b }
}

/// The value at a path of `.field` and `[key]` steps. A key may itself hold dots and brackets.
fn find<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    let step = |key: &str, rest: &str| match value {
        Value::Array(items) => find(items.get(key.parse::<usize>().ok()?)?, rest),
        _ => find(value.get(key)?, rest),
    };
    if let Some(path) = path.strip_prefix('[') {
        return path.match_indices(']').find_map(|(end, _)| step(&path[..end], &path[end + 1..]));
    }
    if let Some(path) = path.strip_prefix('.') {
        let mut ends = path.match_indices(['.', '[']).map(|(end, _)| end).chain([path.len()]);
        return ends.find_map(|end| step(&path[..end], &path[end..]));
    }
    (path.is_empty() && !value.is_null()).then_some(value)
}
