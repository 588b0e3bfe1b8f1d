//! The JSON Patch for a defaulter's edit. It applies to the object as the server sent it, and holds only the edit.

use std::collections::BTreeMap;

use json_patch::Patch;
use remuda_rest::{DecodeError, decode};
use serde_json::{Map, Value, value::RawValue};

use crate::merge::carry_over;

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// `known` is what the type made of `sent`, and `edited` what the defaulter made of that.
pub(super) fn between(sent: &[u8], known: &[u8], edited: &[u8]) -> Result<Patch, DecodeError> {
    if known == edited {
        return Ok(Patch::default());
    }
    let known: Fields = decode(known)?;
    let edited: Fields = decode(edited)?;
    // Only the top-level fields that were edited are made trees.
    let is_edited = |field: &str| text(&known, field) != text(&edited, field);
    let tree = |fields: &Fields| {
        let chosen = fields.iter().filter(|(field, _)| is_edited(field));
        let parsed = chosen.map(|(field, json)| Ok((field.clone(), decode(json.get().as_bytes())?)));
        parsed.collect::<Result<Map<_, _>, DecodeError>>().map(Value::Object)
    };
    let sent = tree(&decode(sent)?)?;
    Ok(json_patch::diff(&sent, &carry_over(&sent, &tree(&known)?, tree(&edited)?)))
}

fn text<'a>(fields: &Fields<'a>, field: &str) -> Option<&'a str> {
    fields.get(field).map(|json| json.get())
}
