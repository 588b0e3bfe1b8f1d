//! Carries an edit of a typed object over to the JSON that it was decoded from.

use remuda_generic::__private::restore;
use serde_json::Value;

/// `stored`, changed as `known` was changed into `edited`. `known` is what a type makes of `stored`.
pub(crate) fn carry_over(stored: &Value, known: &Value, edited: Value) -> Value {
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
