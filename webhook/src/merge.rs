//! A three-way merge that applies an edit of a typed object to the JSON that the object was decoded from, so that
//! fields which the Rust type lacks survive. Defaulting and conversion both use it.
//!
//! Small values are merged as `Value` trees, which is faster and pairs up list items better. Large ones would take too
//! much memory as trees, so they are split as text until the parts are small.

use std::{borrow::Cow, iter};

use remuda_generic::__private::restore;
use serde_json::Value;

use crate::json;

/// Applies to `stored` the edit that turned `known` into `edited`. `known` is `stored` decoded and encoded again.
///
/// All three are canonical JSON, and so is the result.
pub(crate) fn carry_over(stored: &str, known: &str, edited: &str) -> String {
    if known == edited {
        stored.to_owned()
    } else if let Some([stored, known, edited]) = json::trees([stored, known, edited]) {
        let merged = carry_over_tree(&stored, &known, edited).to_string();
        json::canonical(&merged).unwrap_or(merged)
    } else if json::is_object(known) && json::is_object(edited) {
        let fields = json::zip([stored, known, edited]);
        json::object(fields.filter_map(|(name, values)| Some((name, carry_over_field(values)?))))
    } else if [stored, known, edited].iter().all(|json| json.starts_with('[')) {
        carry_over_items(stored, known, edited)
    } else {
        edited.to_owned()
    }
}

/// Merges one field, given as `[stored, known, edited]`. `None` leaves the field out.
fn carry_over_field(values: [Option<&str>; 3]) -> Option<Cow<'_, str>> {
    match values {
        [Some(stored), Some(known), Some(edited)] if known == edited => Some(stored.into()),
        [Some(stored), Some(known), Some(edited)] if edited != "null" => {
            Some(carry_over(stored, known, edited).into())
        }
        [None, Some(known), Some(edited)] if known != edited && edited != "null" => Some(edited.into()),
        [_, Some(_), _] => None,
        [Some(stored), None, Some(edited)] => Some(json::join(stored, edited).into()),
        [stored, None, edited] => stored.or(edited).map(Cow::from),
    }
}

/// Merges a large list. An edited item is paired with the known item that has the same `name`. An item without a name
/// is paired by equal text, or else by position.
fn carry_over_items(stored: &str, known: &str, edited: &str) -> String {
    fn key(item: &str) -> &str {
        Some(json::get(item, "name")).filter(|name| *name != "null").unwrap_or(item)
    }
    let is_nameless = |item| json::get(item, "name") == "null";
    let keeps_length = json::items(known).count() == json::items(edited).count();
    let originals = || {
        json::items(stored).zip(json::items(known)).map(|(stored, known)| {
            let is_its_source = is_nameless(stored) || is_nameless(known) || key(stored) == key(known);
            (if is_its_source { stored } else { known }, known)
        })
    };
    let successors = json::items(edited).map(Some).chain(iter::repeat(None));
    let displaced = originals().zip(successors).filter(|((_, known), now)| now.map(key) != Some(key(known)));
    let mut displaced: Vec<_> = displaced.map(|(original, _)| (key(original.1), Some(original))).collect();
    displaced.sort_unstable_by_key(|(key, _)| (*key, key.as_ptr()));

    let mut merged = "[".to_owned();
    for (item, in_place) in json::items(edited).zip(originals().map(Some).chain(iter::repeat(None))) {
        let wanted = key(item);
        let original = in_place.filter(|(_, known)| key(known) == wanted).or_else(|| {
            let at = displaced.partition_point(|(key, free)| (*key, free.is_some()) < (wanted, true));
            let moved =
                displaced.get_mut(at).filter(|(key, _)| *key == wanted).and_then(|(_, free)| free.take());
            moved.or(in_place.filter(|(_, known)| keeps_length && is_nameless(known) && is_nameless(item)))
        });
        let item = original.map_or(Cow::from(item), |(stored, known)| carry_over(stored, known, item).into());
        merged.extend([json::separator(&merged), &item]);
    }
    merged + "]"
}

/// [`carry_over`] for values that are small enough to be trees.
pub(crate) fn carry_over_tree(stored: &Value, known: &Value, edited: Value) -> Value {
    let mut merged = restore(stored.clone(), known, edited);
    drop_invented(&mut merged, stored, known);
    merged
}

/// Removes what only the Rust type added: its defaults, and its nulls for fields that are not set.
fn drop_invented(merged: &mut Value, stored: &Value, known: &Value) {
    match merged {
        Value::Object(fields) => fields.retain(|field, value| match (stored.get(field), known.get(field)) {
            (None, Some(known)) => known != value && !value.is_null(),
            (Some(stored), Some(known)) if stored != value => {
                drop_invented(value, stored, known);
                !value.is_null()
            }
            _ => true,
        }),
        // An item can be compared with the stored one only if it has kept its position.
        Value::Array(items) if [stored, known].iter().all(|list| length(list) == Some(items.len())) => {
            for (at, item) in items.iter_mut().enumerate() {
                if item.get("name") == known[at].get("name") {
                    drop_invented(item, &stored[at], &known[at]);
                }
            }
        }
        _ => {}
    }
}

fn length(list: &Value) -> Option<usize> {
    list.as_array().map(Vec::len)
}
