//! What a conversion drops or alters, kept in annotations of the converted object until it is converted back.
//!
//! Each is named `remuda-webhook/<version>-via-<other>.<share>`, and is JSON or the base64 of its zstd. A field's path
//! alone picks its share. A server-side apply prunes in each manager's version, and keeps an annotation whole or not at
//! all, so fields that shared one could not be removed singly.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::merge::carry_over;

/// The server's limit on the keys and values of all of an object's annotations.
const ANNOTATIONS_LIMIT: usize = 256 * 1024;
const LONGEST_PLAIN: usize = 256;
/// For all shares together.
const LONGEST_UNPACKED: usize = 16 << 20;

type Fields = Map<String, Value>;

/// The fields in which a body differs from what a round trip makes of it. A list that differs is there whole.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Remainder {
    original: Fields,
    returned: Fields,
}

impl Remainder {
    pub fn between(original: Value, returned: Value) -> Self {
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
        let mut budget = LONGEST_UNPACKED;
        let texts = remove_annotations(metadata, &prefix(version, via));
        let shares = texts.iter().filter_map(|text| Self::decode(text.as_str()?, &mut budget));
        shares.reduce(|mut whole, share| {
            join(&mut whole.original, share.original);
            join(&mut whole.returned, share.returned);
            whole
        })
    }

    /// Fails rather than lose anything.
    pub fn put(self, metadata: &mut Value, version: &str, via: &str) -> Result<(), String> {
        let prefix = prefix(version, via);
        // Any that were copied from the other version are out of date.
        remove_annotations(metadata, &prefix);
        let shares = self.split("");
        if shares.is_empty() {
            return Ok(());
        }
        let mut annotations = fields(metadata["annotations"].take());
        let mut unpacked = 0;
        for (number, share) in shares {
            let json = serde_json::to_string(&share).map_err(|error| error.to_string())?;
            unpacked += json.len();
            annotations.insert(format!("{prefix}{number:02x}"), packed(json).into());
        }
        let size: usize =
            annotations.iter().map(|(key, text)| key.len() + text.as_str().map_or(0, str::len)).sum();
        if size > ANNOTATIONS_LIMIT || unpacked > LONGEST_UNPACKED {
            return Err(format!(
                "with the fields that {via} lacks, its annotations would take {size} bytes, and the limit is 256 KiB; \
                 use {version}"
            ));
        }
        metadata["annotations"] = annotations.into();
        Ok(())
    }

    /// The shares of the fields below `path`.
    fn split(mut self, path: &str) -> BTreeMap<u8, Self> {
        let mut shares = BTreeMap::<u8, Self>::new();
        let names: BTreeSet<_> = self.original.keys().chain(self.returned.keys()).cloned().collect();
        for name in names {
            let path = format!("{path}/{name}");
            match (self.original.remove(&name), self.returned.remove(&name)) {
                (Some(Value::Object(original)), returned @ (None | Some(Value::Object(_))))
                    if !original.is_empty() || returned.is_some() =>
                {
                    let has_returned = returned.is_some();
                    let inner = Self { original, returned: returned.map(fields).unwrap_or_default() };
                    for (number, part) in inner.split(&path) {
                        let share = shares.entry(number).or_default();
                        share.original.insert(name.clone(), part.original.into());
                        share.returned.extend(has_returned.then(|| (name.clone(), part.returned.into())));
                    }
                }
                (original, returned) => {
                    let share = shares.entry(Sha256::digest(path)[0]).or_default();
                    share.original.extend(original.map(|value| (name.clone(), value)));
                    share.returned.extend(returned.map(|value| (name, value)));
                }
            }
        }
        shares
    }

    fn decode(text: &str, budget: &mut usize) -> Option<Self> {
        if text.starts_with('{') {
            return serde_json::from_str(text).ok();
        }
        let packed = BASE64_STANDARD.decode(text).ok()?;
        let mut json = Vec::new();
        let unpacking = zstd::Decoder::new(&*packed).ok()?.take(*budget as u64).read_to_end(&mut json);
        *budget -= json.len();
        unpacking.ok().and_then(|_| serde_json::from_slice(&json).ok())
    }
}

fn prefix(version: &str, via: &str) -> String {
    format!("remuda-webhook/{version}-via-{via}.")
}

fn fields(value: Value) -> Fields {
    if let Value::Object(fields) = value { fields } else { Fields::new() }
}

fn packed(json: String) -> String {
    let compressed =
        (json.len() > LONGEST_PLAIN).then(|| zstd::bulk::compress(json.as_bytes(), 0).ok()).flatten();
    compressed
        .map(|bytes| BASE64_STANDARD.encode(bytes))
        .filter(|text| text.len() < json.len())
        .unwrap_or(json)
}

fn remove_annotations(metadata: &mut Value, prefix: &str) -> Vec<Value> {
    let Some(metadata) = metadata.as_object_mut() else { return Vec::new() };
    let all = metadata.remove("annotations").map(fields).unwrap_or_default();
    let (ours, others): (Fields, Fields) = all.into_iter().partition(|(key, _)| key.starts_with(prefix));
    if !others.is_empty() {
        metadata.insert("annotations".to_owned(), others.into());
    }
    ours.into_values().collect()
}

fn join(whole: &mut Fields, share: Fields) {
    for (name, value) in share {
        match (whole.get_mut(&name), value) {
            (Some(Value::Object(whole)), Value::Object(share)) => join(whole, share),
            (_, value) => drop(whole.insert(name, value)),
        }
    }
}

fn drop_common(original: &mut Fields, returned: &mut Fields) {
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
