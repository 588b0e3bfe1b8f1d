//! Removes a retired API version from an object's `managedFields`. No I/O.
//!
//! Whenever an object is written, the server converts it to the version of each entry. Once one of those versions is
//! gone, server-side apply fails, and any other write drops all entries.

use serde_json::{Value, json};

/// Returns the entries without the API version `retired`, or `None` if no entry has that version.
///
/// The entry of a server-side apply moves to the API version `kept`, so that the manager's next apply still removes the
/// fields that it leaves out. A field path that `kept` lacks matches nothing.
pub(super) fn without(entries: &[Value], retired: &str, kept: &str) -> Option<Vec<Value>> {
    let first = entries.iter().find(|entry| entry["apiVersion"] == retired)?;
    let mut cleaned = entries.to_vec();
    cleaned.retain(|entry| entry["apiVersion"] != retired || entry["operation"] == "Apply");
    for entry in cleaned.iter_mut().filter(|entry| entry["apiVersion"] == retired) {
        entry["apiVersion"] = kept.into();
    }
    // The server ignores an empty list. And without any entry, the next apply would invent a co-owner of every field.
    if cleaned.is_empty() {
        cleaned.push(json!({
            "manager": first["manager"], "operation": "Update", "apiVersion": kept, "time": first["time"],
            "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:name": {}}},
        }));
    }
    Some(cleaned)
}
