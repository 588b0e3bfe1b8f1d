//! Whether a write would change anything.

use serde::Serialize;
use serde_json::Value;

/// Whether two values encode alike, taking a missing field, null, an empty list and an empty map to be the same.
pub(crate) fn equivalent<T: Serialize>(a: &T, b: &T) -> bool {
    // Text is far cheaper to make than a tree, and usually settles it.
    if serde_json::to_vec(a).is_ok_and(|a| serde_json::to_vec(b).is_ok_and(|b| a == b)) {
        return true;
    }
    match (serde_json::to_value(a), serde_json::to_value(b)) {
        (Ok(a), Ok(b)) => alike(&a, &b),
        _ => false,
    }
}

/// Whether an edit left an object as it was. Outside the metadata an empty value differs from a missing one, as
/// `emptyDir: {}` and an empty selector do.
pub(crate) fn unchanged<K: Serialize>(before: &K, after: &K) -> bool {
    let (Ok(Value::Object(mut a)), Ok(Value::Object(mut b))) =
        (serde_json::to_value(before), serde_json::to_value(after))
    else {
        return false;
    };
    alike(&a.remove("metadata").unwrap_or_default(), &b.remove("metadata").unwrap_or_default()) && a == b
}

fn alike(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Object(a), Value::Object(b)) => {
            a.iter().all(|(field, a)| alike(a, b.get(field).unwrap_or(&Value::Null)))
                && b.iter().all(|(field, b)| a.contains_key(field) || is_empty(b))
        }
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| alike(a, b)),
        _ => a == b || (is_empty(a) && is_empty(b)),
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn empty_and_missing_collections_are_equal_but_zero_is_a_value() {
        assert!(equivalent(&json!({"a": [], "b": {"c": null}}), &json!({"b": {}, "d": {}})));
        for other in [json!({"a": 0}), json!({"a": ""}), json!({"a": [[]]}), json!({"a": {"b": {}}})] {
            assert!(!equivalent(&json!({}), &other) && !equivalent(&other, &json!({})), "{other}");
        }
    }
}
