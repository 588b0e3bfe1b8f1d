//! Compares the two sides of an update, to tell a fault that it brings from one that was there before.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    sync::OnceLock,
};

use parking_lot::Mutex;

use super::change::{Operation, Request};
use crate::json;

/// What the server changes by itself, and the finalizers.
const BOOKKEEPING: [&str; 4] = ["finalizers", "managedFields", "resourceVersion", "generation"];
/// A list or an object with a longer text is indexed, since a refusal may name each of its parts.
const LONGEST_UNINDEXED: usize = 1024;

/// The sorted fields of an object, or the items of a list with no names.
type Parts<'a> = Vec<(Cow<'a, str>, &'a str)>;

pub(super) struct Update<'a> {
    old: &'a str,
    new: &'a str,
    is_of_metadata: OnceLock<bool>,
    /// By the address of the text.
    indexes: Mutex<HashMap<usize, Parts<'a>>>,
}

impl<'a> Update<'a> {
    pub fn of(request: &'a Request) -> Option<Self> {
        let old = request.old.as_ref().filter(|_| request.operation == Operation::Update)?;
        let object = |json: &'a [u8]| str::from_utf8(json).ok().filter(|json| json::is_object(json));
        let (old, new) = (object(old)?, object(&request.object)?);
        Some(Self { old, new, is_of_metadata: OnceLock::new(), indexes: Mutex::default() })
    }

    /// Whether it changes nothing, or only takes finalizers off.
    pub fn only_releases(&self) -> bool {
        self.is_of_metadata() && {
            let [old, new] = [self.old, self.new].map(|object| json::get(object, "metadata"));
            let earlier: HashSet<_> = json::items(json::get(old, "finalizers")).collect();
            json::items(json::get(new, "finalizers")).all(|finalizer| earlier.contains(finalizer))
                && same_but(old, new, &BOOKKEEPING)
        }
    }

    pub fn is_of_metadata(&self) -> bool {
        *self.is_of_metadata.get_or_init(|| same_but(self.old, self.new, &["metadata"]))
    }

    /// Whether `field` has the same value on both sides, or none. The empty path is the whole object.
    pub fn leaves(&self, field: &str) -> bool {
        let path = format!(".{}", field.trim_start_matches('.'));
        if path == "." {
            return self.is_of_metadata();
        }
        let [old, new] = [self.old, self.new].map(|object| self.find(object, &path).unwrap_or("null"));
        same(old, new)
    }

    /// The value at a path of `.field` and `[key]` steps. A key may itself hold dots and brackets.
    fn find(&self, value: &'a str, path: &str) -> Option<&'a str> {
        let step = |key: &str, rest: &str| self.find(self.part(value, key)?, rest);
        if let Some(path) = path.strip_prefix('[') {
            return path.match_indices(']').find_map(|(end, _)| step(&path[..end], &path[end + 1..]));
        }
        if let Some(path) = path.strip_prefix('.') {
            let mut ends = path.match_indices(['.', '[']).map(|(end, _)| end).chain([path.len()]);
            return ends.find_map(|end| step(&path[..end], &path[end..]));
        }
        (path.is_empty() && value != "null").then_some(value)
    }

    fn part(&self, value: &'a str, key: &str) -> Option<&'a str> {
        let parts = || match json::is_object(value) {
            true => json::sorted_fields(value),
            false => json::items(value).map(|item| (Cow::default(), item)).collect(),
        };
        let pick = |parts: &Parts<'a>| match json::is_object(value) {
            true => json::lookup(parts, &json::escaped(key)),
            false => Some(parts.get(key.parse::<usize>().ok()?)?.1),
        };
        if value.len() <= LONGEST_UNINDEXED {
            return pick(&parts());
        }
        pick(self.indexes.lock().entry(value.as_ptr().addr()).or_insert_with(parts))
    }
}

/// Whether two objects agree in all fields but `ignored`.
fn same_but(a: &str, b: &str, ignored: &[&str]) -> bool {
    same(&json::without(a, ignored), &json::without(b, ignored))
}

/// A null is no value. JSON that is nested too deeply is compared as it is written.
fn same(a: &str, b: &str) -> bool {
    a == b || json::without_nulls(a).is_ok_and(|a| json::without_nulls(b) == Ok(a))
}
