//! Decodes an object that lacks required fields, by filling them with blank values.
//!
//! During a server-side apply, the API server converts the object *without* the applier's fields, to learn what other
//! managers own. Refusing such an object would fail every apply to an object that has managers in two versions.

use remuda_rest::{DecodeError, decode_object};
use serde::de::DeserializeOwned;
use serde_json::Deserializer;
use serde_path_to_error::Segment;

use crate::json;

/// Each try decodes the object once.
const MOST_TRIES: usize = 2000;
/// The values that a missing field is given after `{}`, until one fits its type.
const BLANKS: [&str; 6] = [r#""""#, "0", "false", "[]", "1", r#""1970-01-01T00:00:00Z""#];

pub(super) fn decode<K: DeserializeOwned>(mut object: String) -> Result<K, DecodeError> {
    let first = match decode_object(object.as_bytes()) {
        Ok(whole) => return Ok(whole),
        Err(error) => error,
    };
    // The offset of the value that was added last, and the blanks that have not been tried for it.
    let mut added = (usize::MAX, BLANKS.iter());
    for _ in 0..MOST_TRIES {
        let tried = serde_path_to_error::deserialize::<_, K>(&mut Deserializer::from_str(&object));
        let Some(error) = tried.err() else { return decode_object(object.as_bytes()) };
        let Some(value) = error.path().iter().try_fold(object.as_str(), child) else { break };
        let start = value.as_ptr().addr() - object.as_ptr().addr();
        let end = start + value.len();
        let problem = error.inner().to_string();
        if let Some(field) = problem.strip_prefix("missing field ").and_then(in_backticks).map(json::escaped)
        {
            if !json::is_object(value) || json::fields(value).any(|(name, _)| name == field) {
                break;
            }
            let name = format!("{}\"{field}\":", json::separator(&value[..value.len() - 1]));
            object.insert_str(end - 1, &format!("{name}{{}}"));
            added = (end - 1 + name.len(), BLANKS.iter());
            continue;
        }
        let variant = problem
            .strip_prefix("unknown variant ")
            .and_then(|rest| in_backticks(rest.split_once("expected")?.1));
        let Some(blank) = added.1.next().filter(|_| start == added.0) else { break };
        object.replace_range(start..end, variant.map(json::quoted).as_deref().unwrap_or(blank));
    }
    Err(first)
}

/// The first name that serde's message quotes.
fn in_backticks(text: &str) -> Option<&str> {
    text.split('`').nth(1)
}

/// Follows one segment of an error's path.
fn child<'a>(value: &'a str, segment: &Segment) -> Option<&'a str> {
    match segment {
        Segment::Seq { index } => json::items(value).nth(*index),
        Segment::Map { key } | Segment::Enum { variant: key } => {
            json::lookup(&json::sorted_fields(value), &json::escaped(key))
        }
        // Decoding failed on a field's name, as it does for an enum that is given `{}`.
        Segment::Unknown => Some(value),
    }
}
