//! The three-way merge: a pure function of the last-applied record, the desired object and the live object.
//!
//! A desired field is set. A recorded field that is no longer desired is removed. Any other field stays.

mod equal;
mod filled;
mod list;
mod managers;
mod one_of;
mod path;
mod quick;
mod refresh;
mod selector;
mod shape;
mod strategic;
#[cfg(test)]
pub(crate) mod tests;

use std::{borrow::Cow, sync::LazyLock};

pub(crate) use managers::{Manager, Managers};
pub(crate) use path::{Path, Segment};
pub(crate) use quick::quick_match;
pub(crate) use refresh::Transition;
use serde_json::Value;
pub(crate) use shape::{IDENTIFYING, outline};
pub use shape::{ListRule, list_rule};
use shape::{MergeRule, Shape};
pub(crate) use strategic::strategic_merge;

use crate::{
    json::{Object, is_empty},
    kind::{GroupKind, is_built_in},
};

/// The fields of `metadata` that the server sets.
pub(crate) const SERVER_METADATA: [&str; 8] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// The top-level fields that a patch cannot change.
const UNPATCHABLE: [&str; 3] = ["apiVersion", "kind", "status"];

/// The value of one field of the live object while it is merged. `None` if the field is absent.
type Slot = Option<Value>;

static EMPTY: LazyLock<Object> = LazyLock::new(Object::new);

/// A field in which the live object is not as desired. If a list's order differs, the values are lists of its keys.
#[cfg_attr(test, derive(Debug))]
pub(crate) struct Difference {
    pub path: Path,
    pub recorded: Option<Value>,
    pub desired: Option<Value>,
    pub live: Option<Value>,
}

impl Difference {
    /// Whether the live value differs from the recorded one by more than normalisation or truncation.
    pub fn has_drifted(&self, kind: GroupKind<'_>) -> bool {
        let (Some(recorded), Some(live)) = (&self.recorded, &self.live) else { return false };
        let names = self.path.fields();
        let name = names.last().copied().unwrap_or_default();
        let parent = names.iter().rev().nth(1).copied().unwrap_or_default();
        let texts = recorded.as_str().zip(live.as_str());
        !equal::is_stored_as(is_built_in(kind.0), parent, name, recorded, live)
            && texts.is_none_or(|(old, now)| !crate::marks::is_recorded_as(old, now))
    }

    /// Whether the live value lacks a desired field altogether. A zero that a built-in kind omits does not count.
    pub fn lacks_a_field(&self, kind: GroupKind<'_>) -> bool {
        fn lacks(desired: &Value, live: &Value, is_nothing: fn(&Value) -> bool) -> bool {
            match (desired, live) {
                (Value::Object(map), Value::Object(_)) => {
                    map.iter().any(|(key, value)| lacks(value, &live[key], is_nothing))
                }
                (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
                    ours.iter().zip(theirs).any(|(ours, theirs)| lacks(ours, theirs, is_nothing))
                }
                _ => live.is_null() && !is_nothing(desired),
            }
        }
        let is_nothing = if is_built_in(kind.0) { crate::json::is_zero } else { Value::is_null };
        let live = self.live.as_ref().unwrap_or(&Value::Null);
        self.desired.as_ref().is_some_and(|desired| lacks(desired, live, is_nothing))
    }
}

/// Changes `live` to the desired state, except where `tolerate` returns true. Returns the differences that it changed.
pub(crate) fn merge(
    kind: GroupKind<'_>,
    record: Option<&Value>,
    desired: &Value,
    live: &mut Value,
    tolerate: &mut dyn FnMut(&Difference) -> bool,
) -> Vec<Difference> {
    let built_in = is_built_in(kind.0);
    let tolerate = &mut |difference: &Difference| {
        built_in && filled::stays(kind, desired, difference) || tolerate(difference)
    };
    let mut merge = Merge { kind: kind.1, built_in, path: Vec::new(), tolerate, changed: Vec::new() };
    if let (Value::Object(desired), Value::Object(live)) = (desired, live) {
        merge.map(Shape::of(kind), record.and_then(Value::as_object), desired, live);
        if kind == ("", "ConfigMap") {
            merge.separate_binary_data(desired, live);
        }
    }
    merge.changed.sort_by(|a, b| a.path.cmp(&b.path));
    merge.changed
}

/// The state of one merge as it walks the object. `path` is the field that it is at.
struct Merge<'a, 'b> {
    kind: &'a str,
    built_in: bool,
    path: Vec<Segment<'a>>,
    tolerate: &'b mut dyn FnMut(&Difference) -> bool,
    changed: Vec<Difference>,
}

impl<'a> Merge<'a, '_> {
    fn map(&mut self, shape: &Shape, record: Option<&'a Object>, desired: &'a Object, live: &mut Object) {
        let before = self.changed.len();
        let is_plain = |name: &str| shape.rule != MergeRule::Selector || name != selector::EXPRESSIONS;
        for (name, value) in desired.iter().filter(|(name, _)| is_plain(name)) {
            let recorded = record.and_then(|record| record.get(name));
            self.field(name.into(), live, |merge, slot| {
                merge.value(shape.field(name), recorded, value, slot)
            });
        }
        let is_dropped = |name: &str| is_plain(name) && !desired.contains_key(name);
        for (name, recorded) in record.into_iter().flatten().filter(|(name, _)| is_dropped(name)) {
            self.field(name.into(), live, |merge, slot| merge.dropped(shape.field(name), recorded, slot));
        }
        if shape.rule == MergeRule::Selector {
            self.selector(record, desired, live);
        }
        let changes = self.changed.len() > before;
        let displaced: Vec<String> = match shape.rule {
            MergeRule::Union if changes => {
                live.keys().filter(|name| !desired.contains_key(*name)).cloned().collect()
            }
            MergeRule::Plain if self.built_in => {
                let excluded = one_of::displaced(self.kind, self.names().1, record, desired, live, changes);
                excluded.into_iter().map(str::to_owned).collect()
            }
            _ => Vec::new(),
        };
        for name in displaced {
            self.field(name.into(), live, |merge, slot| merge.set(None, None, slot));
        }
    }

    /// A ConfigMap may not have the same key as text and as bytes.
    fn separate_binary_data(&mut self, desired: &'a Object, live: &mut Object) {
        for (ours, other) in [("data", "binaryData"), ("binaryData", "data")] {
            let keys = desired.get(ours).and_then(Value::as_object).into_iter().flatten();
            for (key, _) in keys.filter(|(_, value)| !value.is_null()) {
                let is_desired = desired.get(other).is_some_and(|map| !map[key].is_null());
                let Some(Value::Object(map)) = live.get_mut(other) else { break };
                if map.contains_key(key) && !is_desired {
                    self.path.push(Segment::Field(other.into()));
                    self.field(key.into(), map, |merge, slot| merge.set(None, None, slot));
                    self.path.pop();
                }
            }
        }
    }

    /// Calls `merge` for one field of `live`, unless a patch cannot change that field.
    fn field(&mut self, name: Cow<'a, str>, live: &mut Object, merge: impl FnOnce(&mut Self, &mut Slot)) {
        let unpatchable = match &self.path[..] {
            [] => UNPATCHABLE.contains(&&*name),
            [Segment::Field(parent)] if parent == "metadata" => {
                matches!(&*name, "name" | "namespace") || SERVER_METADATA.contains(&&*name)
            }
            _ => false,
        };
        if unpatchable {
            return;
        }
        let mut slot = live.get_mut(&*name).map(Value::take);
        self.path.push(Segment::Field(name.clone()));
        merge(self, &mut slot);
        self.path.pop();
        match (slot, live.get_mut(&*name)) {
            (Some(value), Some(place)) => *place = value,
            (Some(value), None) => drop(live.insert(name.into_owned(), value)),
            (None, _) => drop(live.remove(&*name)),
        }
    }

    fn value(&mut self, shape: &Shape, recorded: Option<&'a Value>, desired: &'a Value, slot: &mut Slot) {
        let live = slot.as_ref().unwrap_or(&Value::Null);
        match desired {
            Value::Null if shape.is_shared() => {
                recorded.into_iter().for_each(|old| self.dropped(shape, old, slot))
            }
            Value::Null => {
                // Rust serializes `None` as null. In a custom resource a null removes the field once, not on every
                // pass.
                let settled = if self.built_in { self.is_unset(live) } else { recorded == Some(desired) };
                if !settled && !live.is_null() {
                    self.set(recorded, Some(desired), slot);
                }
            }
            Value::Object(map)
                if shape.rule != MergeRule::Whole
                    && (live.is_object() || live.is_null() && (shape.is_shared() || !is_empty(desired))) =>
            {
                self.inside(slot, Value::Object(Object::new()), |merge, live| {
                    if let Value::Object(live) = live {
                        merge.map(shape, recorded.and_then(Value::as_object), map, live);
                    }
                });
            }
            Value::Array(items) if shape.can_merge(items) && (live.is_array() || live.is_null()) => {
                self.inside(slot, Value::Array(Vec::new()), |merge, live| {
                    merge.list(shape, recorded, items, live)
                });
            }
            _ => {
                let (parent, name) = self.names();
                if !equal::is_stored_as(self.built_in, parent, name, desired, live) {
                    self.set(recorded, Some(desired), slot);
                }
            }
        }
    }

    /// Merges into a map or list that may be missing. A missing one is created only if something is put in it.
    fn inside(&mut self, slot: &mut Slot, mut empty: Value, merge: impl FnOnce(&mut Self, &mut Value)) {
        if let Some(live) = slot.as_mut().filter(|live| !live.is_null()) {
            return merge(self, live);
        }
        let before = self.changed.len();
        merge(self, &mut empty);
        if self.changed.len() > before {
            *slot = Some(empty);
        }
    }

    /// Handles a field that is recorded and no longer desired.
    fn dropped(&mut self, shape: &Shape, recorded: &'a Value, slot: &mut Slot) {
        let Some(live) = slot else { return };
        let before = self.changed.len();
        match (recorded, &mut *live) {
            (Value::Null, _) | (_, Value::Null) => {}
            (Value::Object(record), Value::Object(live)) if shape.is_shared() => {
                self.map(shape, Some(record), &EMPTY, live);
            }
            (Value::Array(_), Value::Array(_)) if shape.is_shared() => {
                self.list(shape, Some(recorded), &[], live)
            }
            // Go's typed objects record empty structs and a zero `targetPort` for fields that were never set.
            (_, live) if is_empty(recorded) && (!is_empty(live) || self.is_unset(live)) => {}
            _ if self.built_in && self.names().1 == "targetPort" && *recorded == 0 => {}
            _ => return self.set(Some(recorded), None, slot),
        }
        if self.changed.len() > before && is_empty(live) {
            *slot = None;
        }
    }

    /// Whether `live` is the default that the server gives the current field.
    fn is_unset(&self, live: &Value) -> bool {
        self.built_in && equal::is_default(self.names().1, live)
    }

    fn set(&mut self, recorded: Option<&Value>, desired: Option<&Value>, slot: &mut Slot) {
        if self.differs(recorded, desired, slot.as_ref()) {
            *slot = desired.filter(|value| !value.is_null()).cloned();
        }
    }

    /// Asks `tolerate` about a difference at the current path. If it must be changed, keeps it and returns true.
    fn differs(&mut self, recorded: Option<&Value>, desired: Option<&Value>, live: Option<&Value>) -> bool {
        let difference = Difference {
            path: Path(self.path.iter().map(Segment::to_static).collect()),
            recorded: recorded.cloned(),
            desired: desired.cloned(),
            live: live.cloned(),
        };
        let change = !(self.tolerate)(&difference);
        if change {
            self.changed.push(difference);
        }
        change
    }

    /// The names of the enclosing field and the current one.
    fn names(&self) -> (&str, &str) {
        let mut names = self.path.iter().rev().filter_map(Segment::field);
        let name = names.next().unwrap_or_default();
        (names.next().unwrap_or_default(), name)
    }
}
