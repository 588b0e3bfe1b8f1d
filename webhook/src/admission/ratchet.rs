//! Compares the old and the new object of an update. Ratcheting uses this to tell a fault that the update introduces
//! from one that the object already had.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    sync::OnceLock,
};

use parking_lot::Mutex;

use super::change::{Operation, RawChange};
use crate::json;

/// The metadata that may differ in an update that only removes finalizers.
const BOOKKEEPING: [&str; 4] = ["finalizers", "managedFields", "resourceVersion", "generation"];
/// A longer list or object is parsed once and remembered, since a refusal may name each of its children.
const LONGEST_UNINDEXED: usize = 1024;

/// The sorted fields of an object, or the items of a list with empty names.
type Children<'a> = Vec<(Cow<'a, str>, &'a str)>;

pub(super) struct UpdateDiff<'a> {
    old: &'a str,
    new: &'a str,
    changes_only_metadata: OnceLock<bool>,
    /// The children of long values, keyed by the address of the value's text.
    indexes: Mutex<HashMap<usize, Children<'a>>>,
}

impl<'a> UpdateDiff<'a> {
    /// `None` unless the request is an update of one JSON object to another.
    pub fn of(request: &'a RawChange) -> Option<Self> {
        let old = request.old.as_ref().filter(|_| request.operation == Operation::Update)?;
        let object = |json: &'a [u8]| str::from_utf8(json).ok().filter(|json| json::is_object(json));
        let (old, new) = (object(old)?, object(&request.object)?);
        Some(Self { old, new, changes_only_metadata: OnceLock::new(), indexes: Mutex::default() })
    }

    /// Whether the update only removes finalizers, or changes nothing.
    pub fn only_removes_finalizers(&self) -> bool {
        self.changes_only_metadata() && {
            let [old, new] = [self.old, self.new].map(|object| json::get(object, "metadata"));
            let earlier: HashSet<_> = json::items(json::get(old, "finalizers")).collect();
            json::items(json::get(new, "finalizers")).all(|finalizer| earlier.contains(finalizer))
                && same_except(old, new, &BOOKKEEPING)
        }
    }

    pub fn changes_only_metadata(&self) -> bool {
        *self.changes_only_metadata.get_or_init(|| same_except(self.old, self.new, &["metadata"]))
    }

    /// Whether `field` has the same value in both objects, or is absent from both. The empty path stands for everything
    /// but the metadata.
    pub fn is_unchanged(&self, field: &str) -> bool {
        let path = format!(".{}", field.trim_start_matches('.'));
        if path == "." {
            return self.changes_only_metadata();
        }
        let [old, new] = [self.old, self.new].map(|object| self.find(object, &path).unwrap_or("null"));
        same(old, new)
    }

    /// The value at a path of `.field` and `[key]` steps. A key may itself hold dots and brackets.
    fn find(&self, value: &'a str, path: &str) -> Option<&'a str> {
        let step = |key: &str, rest: &str| self.find(self.child(value, key)?, rest);
        if let Some(path) = path.strip_prefix('[') {
            return path.match_indices(']').find_map(|(end, _)| step(&path[..end], &path[end + 1..]));
        }
        if let Some(path) = path.strip_prefix('.') {
            let mut ends = path.match_indices(['.', '[']).map(|(end, _)| end).chain([path.len()]);
            return ends.find_map(|end| step(&path[..end], &path[end..]));
        }
        (path.is_empty() && value != "null").then_some(value)
    }

    fn child(&self, value: &'a str, key: &str) -> Option<&'a str> {
        let children = || match json::is_object(value) {
            true => json::sorted_fields(value),
            false => json::items(value).map(|item| (Cow::default(), item)).collect(),
        };
        let pick = |children: &Children<'a>| match json::is_object(value) {
            true => json::lookup(children, &json::escaped(key)),
            false => Some(children.get(key.parse::<usize>().ok()?)?.1),
        };
        if value.len() <= LONGEST_UNINDEXED {
            return pick(&children());
        }
        pick(self.indexes.lock().entry(value.as_ptr().addr()).or_insert_with(children))
    }
}

/// Whether two objects agree in all fields but `ignored`.
fn same_except(a: &str, b: &str, ignored: &[&str]) -> bool {
    same(&json::without(a, ignored), &json::without(b, ignored))
}

/// Treats a null field as absent. JSON that is nested too deeply is compared as it is written.
fn same(a: &str, b: &str) -> bool {
    a == b || json::without_nulls(a).is_ok_and(|a| json::without_nulls(b) == Ok(a))
}
