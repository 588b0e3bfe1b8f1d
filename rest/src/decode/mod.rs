//! Holds the API server's JSON, and decodes it with errors that name the field and never quote a value, which could be
//! a Secret's.

mod field_path;

use std::{
    borrow::Cow,
    fmt,
    panic::{UnwindSafe, catch_unwind},
};

use bytes::Bytes;
use serde::{Deserialize, de::DeserializeOwned};

use self::field_path::{offset_of, path_at_end, path_of};

/// The server's JSON for an object or a list. `Debug` shows only the size.
#[derive(Clone, PartialEq, Eq)]
pub struct RawObject {
    json: Bytes,
    warnings: Vec<String>,
}

impl RawObject {
    pub(crate) fn with_warnings(json: Bytes, warnings: Vec<String>) -> Self {
        Self { json, warnings }
    }

    /// The JSON text.
    pub fn as_bytes(&self) -> &[u8] {
        &self.json
    }

    /// The `Warning` headers of the response that brought this JSON. None of them quotes a Secret's value.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Decodes the JSON, as [`decode`] does.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T, DecodeError> {
        decode(&self.json)
    }
}

impl<B: Into<Bytes>> From<B> for RawObject {
    fn from(json: B) -> Self {
        Self { json: json.into(), warnings: Vec::new() }
    }
}

impl fmt::Debug for RawObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawObject({} bytes)", self.json.len())
    }
}

/// JSON that does not fit a Rust type. It names the field, and never quotes a value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot decode field {path}: {problem}")]
pub struct DecodeError {
    path: String,
    problem: String,
}

impl DecodeError {
    /// The path of the field, such as `spec.replicas`; `.` for the whole document.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Describes a failure that serde reported for the field at `path`.
    pub fn new(path: impl fmt::Display, cause: &serde_json::Error) -> Self {
        Self { path: path.to_string(), problem: without_values(cause) }
    }
}

/// Decodes JSON nested up to 128 levels deep. A panic in the type's own code is an error.
///
/// `T` may borrow from `json`. Its deserializer is compiled twice, so for a large type use [`decode_object`].
pub fn decode<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, DecodeError> {
    match str::from_utf8(json) {
        Ok(text) => decode_text(text),
        // Bytes that are not UTF-8 do no harm in a field that `T` skips.
        Err(_) => catching_panics(|| {
            serde_json::from_slice(json)
                .map_err(|cause| DecodeError::new(path_at_end(&json[..offset_of(json, &cause)]), &cause))
        }),
    }
}

/// Like [`decode`], with one copy of the type's deserializer in the program.
///
/// Bytes that are not UTF-8 read as U+FFFD, as they do in Go.
pub fn decode_object<K: DeserializeOwned>(json: &[u8]) -> Result<K, DecodeError> {
    // `from_utf8_lossy` is slow on text that needs no repair.
    decode_text(&str::from_utf8(json).map_or_else(|_| String::from_utf8_lossy(json), Cow::Borrowed))
}

/// Takes text, since one UTF-8 check of the whole is faster than one for each string in it.
fn decode_text<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, DecodeError> {
    catching_panics(|| {
        serde_json::from_str(text).map_err(|cause| {
            let is_refused = |start| serde_json::from_str::<T>(start).is_err_and(|error| error.is_data());
            DecodeError::new(path_of(text, &cause, &is_refused), &cause)
        })
    })
}

fn catching_panics<T>(
    decode: impl FnOnce() -> Result<T, DecodeError> + UnwindSafe,
) -> Result<T, DecodeError> {
    let panicked =
        |_| Err(DecodeError { path: ".".to_owned(), problem: "the type's Deserialize panicked".to_owned() });
    catch_unwind(decode).unwrap_or_else(panicked)
}

/// serde's message, cut down to the parts that come from the type and not from the data.
fn without_values(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let text =
        text.rsplit_once(" at line ").filter(|_| error.line() > 0).map_or(&*text, |(message, _)| message);
    if !error.is_data() || text.starts_with("missing field") || text.starts_with("duplicate field") {
        return text.to_owned();
    }
    let problem = ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"]
        .into_iter()
        .find(|problem| text.starts_with(problem));
    match (problem, text.rsplit_once(", expected ")) {
        (Some(problem), Some((_, expected))) => format!("{problem}, expected {expected}"),
        _ => problem.unwrap_or("invalid value").to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn an_error_names_the_field_and_not_the_value() {
        let error = decode::<BTreeMap<String, u8>>(br#"{"size":"hunter2, expected x"}"#).unwrap_err();
        assert_eq!(error.to_string(), "cannot decode field size: invalid type, expected u8");
    }

    #[test]
    fn bytes_that_are_not_utf8_spoil_no_other_field() {
        #[derive(Debug, Deserialize)]
        struct Named {
            name: String,
        }
        let elsewhere = b"{\"data\":\"\xff\",\"name\":\"a\"}";
        assert_eq!(decode::<Named>(elsewhere).unwrap().name, "a");
        assert_eq!(decode_object::<Named>(elsewhere).unwrap().name, "a");

        let in_the_name = b"{\"name\":\"a\xff\"}";
        assert_eq!(decode::<Named>(in_the_name).unwrap_err().path(), "name");
        assert_eq!(decode_object::<Named>(in_the_name).unwrap().name, "a\u{fffd}");
    }
}
