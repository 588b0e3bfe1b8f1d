//! Decodes an object that lacks required fields, by giving those a blank value.
//!
//! A server-side apply has the object converted *without* the applier's fields, to learn what other managers own.
//! Refusing that would fail each apply to an object that has managers in two versions.

use remuda_rest::{DecodeError, decode_object};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use serde_path_to_error::Segment;

/// Each try decodes the object once.
const MOST_TRIES: usize = 2000;

pub(super) fn decode<K: DeserializeOwned>(mut object: Value) -> Result<K, DecodeError> {
    let first = match decode_json(&object) {
        Ok(whole) => return Ok(whole),
        Err(error) => error,
    };
    // The pointer of the field that was added last, and the blanks that it has not had yet.
    let mut added = (String::new(), Vec::new());
    for _ in 0..MOST_TRIES {
        let Err(error) = serde_path_to_error::deserialize::<_, K>(&object) else {
            return decode_json(&object);
        };
        let at = error.path().iter().map(step).collect::<String>();
        let problem = error.inner().to_string();
        if let Some(field) = problem.strip_prefix("missing field ").and_then(quoted) {
            let Some(Value::Object(holder)) = object.pointer_mut(&at) else { break };
            if holder.insert(field.to_owned(), json!({})).is_some() {
                break;
            }
            let blanks =
                vec![json!("1970-01-01T00:00:00Z"), json!(1), json!([]), json!(false), json!(0), json!("")];
            added = (format!("{at}/{}", escaped(field)), blanks);
            continue;
        }
        let variant =
            problem.strip_prefix("unknown variant ").and_then(|rest| quoted(rest.split_once("expected")?.1));
        match (object.pointer_mut(&at), added.1.pop()) {
            (Some(field), Some(blank)) if at == added.0 => *field = variant.map_or(blank, Value::from),
            _ => break,
        }
    }
    Err(first)
}

fn decode_json<K: DeserializeOwned>(object: &Value) -> Result<K, DecodeError> {
    decode_object(object.to_string().as_bytes())
}

fn quoted(text: &str) -> Option<&str> {
    text.split('`').nth(1)
}

fn step(segment: &Segment) -> String {
    match segment {
        Segment::Seq { index } => format!("/{index}"),
        Segment::Map { key } | Segment::Enum { variant: key } => format!("/{}", escaped(key)),
        Segment::Unknown => "/?".to_owned(),
    }
}

fn escaped(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}
