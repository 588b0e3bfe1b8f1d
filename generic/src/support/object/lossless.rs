//! Keeps the fields that a Rust type does not know when an object is updated through that type.
//!
//! There are three JSON documents. *Stored* is what the server has. *Known* is what remains after decoding that into
//! the Rust type. *Edited* is the user's changed copy. A field that is stored but not known is put back, unless the
//! edit removed its parent.

use std::{cmp::Reverse, collections::HashSet};

use serde_json::{Map, Value};

/// The fields that identify an item of a list. The first one that an item has is used.
const IDENTITIES: [&str; 8] =
    ["uid", "mountPath", "devicePath", "name", "id", "containerPort", "port", "type"];
/// List items that are neither equal nor have the same identity are compared pairwise, up to this many comparisons.
const MOST_COMPARISONS: usize = 250_000;

/// [`restore`] for a field that the Rust type omitted, because every part that the type knows was empty.
pub(super) fn restore_unknown(stored: Value, edited: Value) -> Value {
    restore(stored, &Map::new().into(), edited)
}

/// `edited`, with what is in `stored` and not in `known`.
pub fn restore(stored: Value, known: &Value, edited: Value) -> Value {
    if edited == *known {
        return stored;
    }
    match (stored, known, edited) {
        (Value::Object(stored), Value::Object(known), Value::Object(mut edited)) => {
            for (field, stored) in stored {
                match (known.get(&field), edited.get_mut(&field)) {
                    (Some(known), Some(edited)) => *edited = restore(stored, known, edited.take()),
                    (None, None) => drop(edited.insert(field, stored)),
                    (None, Some(edited)) => *edited = restore_unknown(stored, edited.take()),
                    (Some(_), None) => {}
                }
            }
            edited.into()
        }
        (Value::Array(mut stored), Value::Array(known), Value::Array(edited)) => {
            let (origins, sources) = (origins(known, &edited), sources(&stored, known));
            let items = edited.into_iter().zip(origins).map(|(item, origin)| {
                match origin.and_then(|at| Some((at, sources[at]?))) {
                    Some((origin, source)) => restore(stored[source].take(), &known[origin], item),
                    None => item,
                }
            });
            items.collect()
        }
        (_, _, edited) => edited,
    }
}

/// For each known item, the stored item that it was decoded from. A type that holds a set changes their order.
fn sources(stored: &[Value], known: &[Value]) -> Vec<Option<usize>> {
    let in_place = |at: usize| {
        stored.get(at).is_some_and(|stored| likeness(stored, &known[at]) == likeness(&known[at], &known[at]))
    };
    if (0..known.len()).all(in_place) || stored.len() * known.len() > MOST_COMPARISONS {
        let has_same_identity = |at: usize| {
            stored.get(at).and_then(identity).is_some_and(|found| Some(found) == identity(&known[at]))
        };
        return (0..known.len()).map(|at| (in_place(at) || has_same_identity(at)).then_some(at)).collect();
    }
    let pairs = (0..known.len()).flat_map(|at| (0..stored.len()).map(move |from| (at, from)));
    let scored = pairs.map(|(at, from)| (likeness(&stored[from], &known[at]), at, from));
    best_pairs(vec![None; known.len()], scored.collect())
}

/// Pairs items by best score first, and by nearest position among equal scores. Each item is used once.
fn best_pairs<S: Ord + Copy>(
    mut partners: Vec<Option<usize>>,
    mut pairs: Vec<(S, usize, usize)>,
) -> Vec<Option<usize>> {
    pairs.sort_unstable_by_key(|(score, at, from)| (Reverse(*score), at.abs_diff(*from), *at, *from));
    let mut taken = HashSet::new();
    for (_, at, from) in pairs {
        if partners[at].is_none() && taken.insert(from) {
            partners[at] = Some(from);
        }
    }
    partners
}

/// For each edited item, the known item that it came from.
fn origins(known: &[Value], edited: &[Value]) -> Vec<Option<usize>> {
    let mut origins = vec![None; edited.len()];
    let mut free: Vec<usize> =
        (0..known.len()).filter(|at| known[*at].is_object() || known[*at].is_array()).collect();
    for (origin, item) in origins.iter_mut().zip(edited) {
        *origin = free.iter().position(|from| known[*from] == *item).map(|found| free.remove(found));
    }

    // Pair the remaining items, the most similar first. Items with different identities are different items.
    let mut pairs = Vec::new();
    let open: Vec<usize> = (0..edited.len()).filter(|at| origins[*at].is_none()).collect();
    let exhaustive = open.len() * free.len() <= MOST_COMPARISONS;
    let identities: Vec<_> = known.iter().map(identity).collect();
    for at in open {
        let wanted = identity(&edited[at]);
        let in_place = |from: usize| from == at && known.len() == edited.len();
        let is_candidate =
            |from: usize| exhaustive || wanted.is_some() && identities[from] == wanted || in_place(from);
        for &from in free.iter().filter(|from| is_candidate(**from)) {
            let (shared, named_alike) = (likeness(&known[from], &edited[at]), identities[from] == wanted);
            let renamed = !named_alike && in_place(from) && only_identity_differs(&known[from], &edited[at]);
            if renamed || named_alike && (wanted.is_some() || shared > 0 || in_place(from)) {
                pairs.push(((named_alike, shared), at, from));
            }
        }
    }
    best_pairs(origins, pairs)
}

fn identity(item: &Value) -> Option<(&'static str, &Value)> {
    IDENTITIES.into_iter().find_map(|field| Some((field, item.get(field).filter(|value| !value.is_null())?)))
}

/// A number or a type that changes in place is an edit. A new name or UID is a new item.
fn only_identity_differs(known: &Value, edited: &Value) -> bool {
    let Some((field, _)) = identity(known).filter(|(field, _)| !matches!(*field, "uid" | "name" | "id"))
    else {
        return false;
    };
    let others =
        |item: &Value| item.as_object().cloned().map(|mut fields| (fields.remove(field).is_some(), fields));
    others(known) == others(edited) && known.as_object().is_some_and(|fields| fields.len() > 1)
}

/// How many leaves the two have in common.
fn likeness(a: &Value, b: &Value) -> usize {
    match (a, b) {
        (Value::Object(a), Value::Object(b)) => {
            a.iter().filter_map(|(field, a)| Some(likeness(a, b.get(field)?))).sum()
        }
        (Value::Array(a), Value::Array(b)) => a.iter().zip(b).map(|(a, b)| likeness(a, b)).sum(),
        _ => usize::from(a == b && !a.is_null()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Edits `stored` through a type that does not know any field named `x`.
    fn edit(stored: Value, edited: Value) -> Value {
        fn strip(value: &Value) -> Value {
            match value {
                Value::Object(fields) => {
                    fields.iter().filter(|(k, _)| *k != "x").map(|(k, v)| (k.clone(), strip(v))).collect()
                }
                Value::Array(items) => items.iter().map(strip).collect(),
                other => other.clone(),
            }
        }
        restore(stored.clone(), &strip(&stored), edited)
    }

    #[test]
    fn unknown_fields_stay_unless_their_holder_goes() {
        let stored = json!({"x": 1, "a": {"x": 2, "n": 1}, "b": {"x": 3}, "c": 1});
        assert_eq!(edit(stored, json!({"a": {"n": 2}})), json!({"x": 1, "a": {"x": 2, "n": 2}}));
    }

    #[test]
    fn they_follow_named_items_that_move_and_change() {
        let stored = json!([{"name": "a", "n": 1, "x": "a"}, {"name": "b", "n": 1, "x": "b"}, {"name": "c", "n": 1, "x": "c"}]);
        let edited = json!([{"name": "new", "n": 1}, {"name": "c", "n": 2}, {"name": "b", "n": 1}]);
        let expected = json!([{"name": "new", "n": 1}, {"name": "c", "n": 2, "x": "c"}, {"name": "b", "n": 1, "x": "b"}]);
        assert_eq!(edit(stored, edited), expected);
    }

    #[test]
    fn they_follow_nameless_items_by_likeness() {
        let stored = json!([{"host": "a", "n": 1, "x": "a"}, {"host": "b", "n": 2, "x": "b"}]);
        let edited = json!([{"host": "c", "n": 0}, {"host": "b", "n": 3}, {"host": "a", "n": 1}]);
        let expected =
            json!([{"host": "c", "n": 0}, {"host": "b", "n": 3, "x": "b"}, {"host": "a", "n": 1, "x": "a"}]);
        assert_eq!(edit(stored, edited), expected);
    }

    #[test]
    fn a_type_that_sorts_its_items_loses_the_one_that_was_removed() {
        let stored = json!([{"n": "b", "x": "b"}, {"n": "a", "x": "a"}, {"n": "a", "x": "a"}]);
        let known = json!([{"n": "a", "default": 0}, {"n": "b", "default": 0}]);
        assert_eq!(restore(stored, &known, json!([known[0]])), json!([{"n": "a", "x": "a"}]));
    }

    #[test]
    fn an_item_edited_in_place_keeps_them() {
        assert_eq!(edit(json!([{"n": 1, "x": 1}]), json!([{"n": 2}])), json!([{"n": 2, "x": 1}]));
        let stored = json!([{"port": 80, "protocol": "TCP", "x": 1}]);
        assert_eq!(
            edit(stored, json!([{"port": 81, "protocol": "TCP"}])),
            json!([{"port": 81, "protocol": "TCP", "x": 1}])
        );
    }

    #[test]
    fn items_with_one_name_are_told_apart_by_the_rest() {
        let stored =
            json!([{"port": 53, "protocol": "TCP", "x": "t"}, {"port": 53, "protocol": "UDP", "x": "u"}]);
        let edited = json!([{"port": 53, "protocol": "UDP", "n": 1}]);
        assert_eq!(edit(stored, edited), json!([{"port": 53, "protocol": "UDP", "n": 1, "x": "u"}]));
    }
}
