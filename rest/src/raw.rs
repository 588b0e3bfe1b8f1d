use std::fmt;

use bytes::Bytes;
use serde::Deserialize;

use crate::redact;

/// The server's JSON for an object or a list. `Debug` shows only the size.
#[derive(Clone, PartialEq, Eq)]
pub struct RawObject {
    json: Bytes,
    warnings: Vec<String>,
}

impl RawObject {
    pub(crate) fn answer(json: Bytes, warnings: Vec<String>) -> Self {
        Self { json, warnings }
    }

    /// The JSON text.
    pub fn as_bytes(&self) -> &[u8] {
        &self.json
    }

    /// The `Warning` headers of the answer that brought it. None quotes a Secret's value.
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
        Self { path: path.to_string(), problem: redact::serde_message(cause) }
    }
}

/// Decodes JSON nested up to 128 levels deep. A panic in the type's own code is an error.
pub fn decode<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, DecodeError> {
    let panicked =
        |_| Err(DecodeError { path: ".".to_owned(), problem: "its Deserialize panicked".to_owned() });
    std::panic::catch_unwind(|| decode_unguarded(json)).unwrap_or_else(panicked)
}

fn decode_unguarded<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, DecodeError> {
    // One UTF-8 check of the whole text is faster than one for each string in it.
    let decoded =
        std::str::from_utf8(json).map_or_else(|_| serde_json::from_slice(json), serde_json::from_str);
    decoded.map_err(|cause| {
        // Tracking the path is slow, so it is done only once there is an error to explain.
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(json)) {
            Err(located) => DecodeError::new(located.path(), &cause),
            Ok(_) => DecodeError::new(".", &cause),
        }
    })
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
}
