//! Finds a field of an object's metadata without parsing it. `managedFields` alone are half the work of decoding one.
//!
//! JSON with spaces between its fields, which no server sends us, is taken to have no such field.

use std::{borrow::Cow, ops::Range};

use super::brackets::{BLOCK, Brackets};

/// The object without `metadata.managedFields`.
pub fn without_managed_fields(json: &[u8]) -> Cow<'_, [u8]> {
    let Some(Range { start, end }) = find(json, b"\"managedFields\":") else { return Cow::Borrowed(json) };
    let (before, after) = (&json[..start], &json[end..]);
    Cow::Owned(match before.strip_suffix(b",") {
        Some(before) => [before, after].concat(),
        None => [before, after.strip_prefix(b",").unwrap_or(after)].concat(),
    })
}

/// An object with just the annotations of this one, or else all of it.
pub fn only_annotations(json: &[u8]) -> Cow<'_, [u8]> {
    match find(json, b"\"annotations\":") {
        Some(field) => Cow::Owned([b"{\"metadata\":{", &json[field], b"}}"].concat()),
        None => Cow::Borrowed(json),
    }
}

/// From the field's name to the end of its list or map.
fn find(json: &[u8], field: &[u8]) -> Option<Range<usize>> {
    let is_value_of = |name: &[u8], at: usize| {
        json[..at].strip_suffix(name).is_some_and(|before| matches!(before.last(), Some(b'{' | b',')))
    };
    let mut brackets = Brackets::default();
    let mut depth = 0_usize;
    let mut in_metadata = false;
    let mut start = None;
    for (block, offset) in json.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
        let mut found = brackets.find(block);
        while found != 0 {
            let at = offset + found.trailing_zeros() as usize;
            found &= found - 1;
            let opens = matches!(json[at], b'{' | b'[');
            depth = (depth + 2 * usize::from(opens)).saturating_sub(1);
            if depth > 3 {
                continue;
            }
            match (opens, depth, start) {
                (false, 2, Some(start)) => return Some(start..at + 1),
                (false, 1, _) if in_metadata => return None,
                (true, 2, _) => in_metadata = is_value_of(b"\"metadata\":", at),
                (true, 3, _) if in_metadata && is_value_of(field, at) => start = Some(at - field.len()),
                _ => {}
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_the_field_of_the_objects_own_metadata_goes() {
        let managed = json!([{"manager": "a]\"", "fieldsV1": {"f:metadata": {"k:{\"a\":[1]}": {}}}}]);
        let lookalike = json!({"metadata": {"managedFields": [1]}, "managedFields": [2]});
        for others in [vec![], vec!["labels"], vec!["uid"], vec!["annotations", "ownerReferences"]] {
            let mut object =
                json!({"a": lookalike, "b,\"metadata": lookalike, "metadata": {}, "spec": lookalike});
            others.into_iter().for_each(|other| object["metadata"][other] = lookalike.clone());
            let bare = object.clone();
            object["metadata"]["managedFields"] = managed.clone();
            for given in [&bare, &object] {
                let cut =
                    serde_json::from_slice::<Value>(&without_managed_fields(given.to_string().as_bytes()));
                assert_eq!(cut.unwrap(), bare);
            }
        }
    }

    #[test]
    fn annotations_are_found_among_the_other_fields() {
        let object =
            json!({"a": {"annotations": {}}, "metadata": {"a": [], "annotations": {"a": "}"}, "b": {}}});
        assert_eq!(
            *only_annotations(object.to_string().as_bytes()),
            *br#"{"metadata":{"annotations":{"a":"}"}}}"#
        );
    }

    #[test]
    fn broken_json_stays_as_it_is() {
        for text in ["", "]]]", r#"{"metadata":{"managedFields":[{"#] {
            assert_eq!(without_managed_fields(text.as_bytes()), text.as_bytes());
        }
    }
}
