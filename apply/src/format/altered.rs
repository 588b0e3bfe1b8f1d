//! The `altered` annotation, which lists the fields that the server stored with another value than apply sent, as after
//! a mutating webhook. It keeps apply from sending the same patch on every pass.

use std::collections::BTreeMap;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{ALTERED_ANNOTATION, diff::Difference, json, marks};

/// The annotation's size limit. Fields that do not fit are sent once more after each restart.
pub(crate) const LONGEST_ANNOTATION: usize = 8 << 10;

#[derive(Debug, Default)]
pub(crate) struct AlteredFields {
    /// For each field's path, the digests of the desired value and of the stored value.
    fields: BTreeMap<String, (String, String)>,
    length: usize,
}

impl AlteredFields {
    pub fn read(live: &Value) -> Self {
        let text = json::annotation(live, ALTERED_ANNOTATION).unwrap_or_default();
        Self { fields: serde_json::from_str(text).unwrap_or_default(), length: text.len() }
    }

    pub fn insert(&mut self, difference: &Difference) {
        let path = difference.path.to_string();
        // Two digests and the punctuation, and room for escaping the path.
        self.length += 48 + Value::from(&*path).to_string().len();
        if self.length <= LONGEST_ANNOTATION {
            self.fields.insert(path, digests(difference));
        }
    }

    pub fn text(&self) -> Option<String> {
        serde_json::to_string(&self.fields).ok().filter(|_| !self.fields.is_empty())
    }

    pub fn paths(&self) -> Vec<&str> {
        self.fields.keys().map(String::as_str).collect()
    }

    pub fn includes(&self, other: &Self) -> bool {
        other.fields.iter().all(|(path, digests)| self.fields.get(path) == Some(digests))
    }

    /// Whether the live value is what the server stored for exactly this desired value.
    pub fn explains(&self, difference: &Difference) -> bool {
        self.entry(difference).is_some_and(|known| *known == digests(difference))
    }

    /// Whether the live value is what the server stored for some desired value, perhaps an earlier one.
    pub fn has_stored(&self, difference: &Difference) -> bool {
        self.entry(difference).is_some_and(|(_, stored)| *stored == digest(difference.live.as_ref()))
    }

    /// Whether the desired value is the same as at the last write. In an immutable field, a difference then comes from
    /// the server, even if the annotation does not list the field.
    pub fn was_asked_before(&self, difference: &Difference) -> bool {
        match (self.entry(difference), &difference.recorded, &difference.desired) {
            (Some((desired, _)), ..) => *desired == digest(difference.desired.as_ref()),
            (None, Some(recorded), Some(desired)) => {
                is_record_of(recorded, desired, difference.live.as_ref().unwrap_or(&Value::Null))
            }
            _ => false,
        }
    }

    fn entry(&self, difference: &Difference) -> Option<&(String, String)> {
        (!self.fields.is_empty()).then(|| self.fields.get(&difference.path.to_string())).flatten()
    }
}

fn is_record_of(recorded: &Value, desired: &Value, live: &Value) -> bool {
    match (recorded, desired) {
        (Value::String(recorded), Value::String(desired)) => {
            // The record may be truncated. If it also matches a different live value, the change is in the lost part.
            let changed_past_cut =
                live.as_str().is_some_and(|live| live != desired && marks::is_recorded_as(recorded, live));
            marks::is_recorded_as(recorded, desired) && !changed_past_cut
        }
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && (0..old.len()).all(|at| is_record_of(&old[at], &new[at], &live[at]))
        }
        (Value::Object(old), Value::Object(new)) => {
            new.iter().all(|(key, value)| is_record_of(&recorded[key], value, &live[key]))
                && old.iter().all(|(key, value)| new.contains_key(key) || json::is_empty(value))
        }
        _ => recorded == desired,
    }
}

fn digests(difference: &Difference) -> (String, String) {
    (digest(difference.desired.as_ref()), digest(difference.live.as_ref()))
}

fn digest(value: Option<&Value>) -> String {
    value.map(|value| hex::encode(&Sha256::digest(json::canonical(value))[..8])).unwrap_or_default()
}
