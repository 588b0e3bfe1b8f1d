//! Filters the fields that an object has and the desired object lacks. Adoption and replacement use it to decide which
//! of those fields to keep.

use kube::core::GroupVersionKind;
use serde_json::Value;

use crate::{
    diff::{Path, list_rule},
    json,
};

/// What to do with a field, or an item of a keyed list, that is not desired.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Retain {
    Keep,
    Drop,
    /// Decide separately for each entry of the map or keyed list, and drop it if no entry is left.
    EachPart,
}

/// Calls `choose` for each outermost part of `object` that is absent or zero in `desired`, and applies the answer.
pub(super) fn filter_undesired(
    gvk: &GroupVersionKind,
    path: &Path,
    object: &mut Value,
    desired: &Value,
    choose: &mut dyn FnMut(&Path, &Value) -> Retain,
) {
    let mut stays = |path: Path, value: &mut Value, desired: &Value| {
        let is_desired = !json::is_zero(desired) || desired == value || desired.is_object();
        let choice = if is_desired { Retain::EachPart } else { choose(&path, value) };
        let was_empty = json::is_empty(value);
        if choice == Retain::EachPart {
            filter_undesired(gvk, &path, value, desired, choose);
        }
        is_desired || choice != Retain::Drop && (was_empty || !json::is_empty(value))
    };
    match object {
        Value::Object(fields) => fields.retain(|name, value| stays(path.field(name), value, &desired[name])),
        Value::Array(items) => {
            let rule = list_rule(gvk, &path.fields());
            items.retain_mut(|item| {
                let Some(at) = path.item(rule, item) else { return true };
                let same =
                    json::items(desired).iter().find(|other| path.item(rule, other).as_ref() == Some(&at));
                stays(at, item, same.unwrap_or(&Value::Null))
            });
        }
        _ => {}
    }
}
