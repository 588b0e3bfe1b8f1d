//! What a conversion drops or alters, kept in an annotation of the converted object until it is converted back.
//!
//! The annotation `remuda-webhook/<version>-via-<other>` is JSON, or for a long one the base64 of its zstd.

use std::io::Read;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::merge::carry_over;

/// The server's limit on the keys and values of all of an object's annotations.
const ANNOTATIONS_LIMIT: usize = 256 * 1024;
const LONGEST_PLAIN: usize = 4096;
const LONGEST_UNPACKED: u64 = 16 << 20;

/// The fields in which a body differs from what a round trip makes of it. A list that differs is there whole.
#[derive(Serialize, Deserialize)]
pub(super) struct Remainder {
    original: Map<String, Value>,
    returned: Map<String, Value>,
}

impl Remainder {
    pub fn between(original: Value, returned: Value) -> Self {
        let fields = |body| if let Value::Object(fields) = body { fields } else { Map::new() };
        let mut remainder = Self { original: fields(original), returned: fields(returned) };
        drop_common(&mut remainder.original, &mut remainder.returned);
        remainder
    }

    /// The paths of the fields that differ.
    #[cfg(feature = "proptest")]
    pub fn paths(self) -> Vec<String> {
        let changes = json_patch::diff(&self.original.into(), &self.returned.into());
        changes.iter().map(|change| change.path().as_str()[1..].replace('/', ".")).collect()
    }

    /// Puts the original values into `body`, except where it has been edited since.
    pub fn restore(self, body: Value) -> Value {
        carry_over(&self.original.into(), &self.returned.into(), body)
    }

    /// Takes the remainder of `version` out of the metadata of an object in the version `via`.
    pub fn take(metadata: &mut Value, version: &str, via: &str) -> Option<Self> {
        let annotations = metadata.get_mut("annotations")?.as_object_mut()?;
        let text = annotations.remove(&key(version, via))?;
        if annotations.is_empty() {
            metadata.as_object_mut()?.remove("annotations");
        }
        let text = text.as_str()?;
        if text.starts_with('{') {
            return serde_json::from_str(text).ok();
        }
        let packed = BASE64_STANDARD.decode(text).ok()?;
        let mut json = Vec::new();
        zstd::Decoder::new(&*packed).ok()?.take(LONGEST_UNPACKED).read_to_end(&mut json).ok()?;
        serde_json::from_slice(&json).ok()
    }

    /// Fails rather than lose anything.
    pub fn put(self, metadata: &mut Value, version: &str, via: &str) -> Result<(), String> {
        let key = key(version, via);
        let mut annotations = metadata["annotations"].as_object().cloned().unwrap_or_default();
        // One that was copied from the other version is out of date.
        let was_there = annotations.remove(&key).is_some();
        if !self.original.is_empty() || !self.returned.is_empty() {
            let sizes = annotations.iter().map(|(key, value)| key.len() + value.as_str().map_or(0, str::len));
            let room = ANNOTATIONS_LIMIT.saturating_sub(sizes.sum::<usize>() + key.len());
            annotations.insert(key, self.encode(room)?.into());
        } else if !was_there {
            return Ok(());
        }
        metadata["annotations"] = annotations.into();
        Ok(())
    }

    fn encode(&self, room: usize) -> Result<String, String> {
        let json = serde_json::to_string(self).map_err(|error| error.to_string())?;
        if json.len() <= room.min(LONGEST_PLAIN) {
            return Ok(json);
        }
        let packed = zstd::encode_all(json.as_bytes(), 0).map_err(|error| error.to_string())?;
        let text = BASE64_STANDARD.encode(packed);
        if text.len() > room || json.len() as u64 > LONGEST_UNPACKED {
            return Err(format!(
                "the fields that this version lacks take {} bytes, and only {room} of the annotations' 256 KiB are \
                 free; use the object's own version",
                text.len()
            ));
        }
        Ok(text)
    }
}

fn key(version: &str, via: &str) -> String {
    format!("remuda-webhook/{version}-via-{via}")
}

fn drop_common(original: &mut Map<String, Value>, returned: &mut Map<String, Value>) {
    original.retain(|field, value| {
        let is_common = returned.get(field) == Some(value);
        if is_common {
            returned.remove(field);
        } else if let (Value::Object(original), Some(Value::Object(returned))) =
            (value, returned.get_mut(field))
        {
            drop_common(original, returned);
        }
        !is_common
    });
}
