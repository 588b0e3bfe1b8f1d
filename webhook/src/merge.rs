//! Carries an edit of a typed object over to the JSON that it was decoded from.

use std::{borrow::Cow, iter};

use remuda_generic::__private::restore;
use serde_json::Value;

use crate::json;

/// `stored`, changed as `known` was changed into `edited`. `known` is what a type makes of `stored`.
///
/// All three are canonical JSON, and so is the result. Large values are taken apart until their parts are small.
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

/// An edited item comes from the known item with its name or, if it has none, with its text or else its place.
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

/// Takes out what only the type put there: its defaults, and its nulls for fields that are not set.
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
        // Only items that kept their place are known to have come from that place.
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
