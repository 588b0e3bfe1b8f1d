//! Compares the two sides of an update, to tell a fault that it brings from one that was there before.

use std::{collections::BTreeMap, sync::OnceLock};

use serde_json::{Value, value::RawValue};

use super::change::{Operation, Request};

/// What the server changes by itself, and the finalizers.
const BOOKKEEPING: [&str; 4] = ["finalizers", "managedFields", "resourceVersion", "generation"];

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Each update that gets a default is looked at, so a top-level field stays text until it must be a tree.
pub(super) struct Update<'a> {
    old: Fields<'a>,
    new: Fields<'a>,
    trees: OnceLock<[Value; 2]>,
}

impl<'a> Update<'a> {
    pub fn of(request: &'a Request) -> Option<Self> {
        let old = request.old.as_ref().filter(|_| request.operation == Operation::Update)?;
        let fields = |json: &'a [u8]| serde_json::from_str(str::from_utf8(json).ok()?).ok();
        Some(Self { old: fields(old)?, new: fields(&request.object)?, trees: OnceLock::new() })
    }

    /// Whether it changes nothing, or only takes finalizers off.
    pub fn only_releases(&self) -> bool {
        self.is_of_metadata() && {
            let [old, new] = self.both("metadata").map(tree);
            finalizers(&new).iter().all(|finalizer| finalizers(&old).contains(finalizer))
                && same_but(&old, &new, &BOOKKEEPING)
        }
    }

    pub fn is_of_metadata(&self) -> bool {
        self.old.keys().chain(self.new.keys()).filter(|name| *name != "metadata").all(|name| {
            let [old, new] = self.both(name);
            old == new || same(&tree(old), &tree(new))
        })
    }

    /// Whether `field` has the same value on both sides, or none. The empty path is the whole object.
    pub fn leaves(&self, field: &str) -> bool {
        let path = format!(".{}", field.trim_start_matches('.'));
        if path == "." {
            return self.is_of_metadata();
        }
        let [old, new] = self.trees.get_or_init(|| {
            [&self.old, &self.new]
                .map(|fields| fields.iter().map(|(name, json)| (name.clone(), tree(json.get()))).collect())
        });
        find(old, &path) == find(new, &path)
    }

    fn both(&self, name: &str) -> [&'a str; 2] {
        [&self.old, &self.new].map(|fields| fields.get(name).map_or("null", |json| json.get()))
    }
}

/// JSON that is nested too deeply to be a tree stays text, which can still be compared.
fn tree(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|_| Value::from(json))
}

fn finalizers(metadata: &Value) -> &[Value] {
    metadata["finalizers"].as_array().map_or(&[], Vec::as_slice)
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
