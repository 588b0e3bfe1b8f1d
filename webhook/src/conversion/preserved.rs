//! What a conversion drops or alters, kept in annotations of the converted object until it is converted back.
//!
//! Each is named `remuda-webhook/<version>-via-<other>.<share>`, and is JSON or the base64 of its zstd. A field's path
//! alone picks its share. A server-side apply prunes in each manager's version, and keeps an annotation whole or not at
//! all, so fields that shared one could not be removed singly.

use std::{borrow::Cow, collections::BTreeMap, io::Read};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::{json, merge::carry_over};

/// The server's limit on the keys and values of all of an object's annotations.
const ANNOTATIONS_LIMIT: usize = 256 * 1024;
const LONGEST_PLAIN: usize = 256;
/// For all shares together.
const LONGEST_UNPACKED: usize = 16 << 20;

/// The fields in which a body differs from what a round trip makes of it, as two canonical JSON objects. A list that
/// differs is there whole.
pub(super) struct Remainder {
    original: String,
    returned: String,
}

impl Remainder {
    pub fn between(original: &str, returned: &str) -> Self {
        Self { original: differing(original, returned), returned: differing(returned, original) }
    }

    /// The paths of the fields that differ.
    #[cfg(feature = "proptest")]
    pub fn paths(self) -> Vec<String> {
        let tree = |json| serde_json::from_str(json).unwrap_or_default();
        let changes = json_patch::diff(&tree(&self.original), &tree(&self.returned));
        changes.iter().map(|change| change.path().as_str()[1..].replace('/', ".")).collect()
    }

    /// Puts the original values into `body`, except where it has been edited since.
    pub fn restore(self, body: &str) -> String {
        carry_over(&self.original, &self.returned, body)
    }

    /// Takes the remainder of `version` out of the annotations of an object in the version `via`.
    pub fn take(annotations: &mut String, version: &str, via: &str) -> Option<Self> {
        let prefix = prefix(version, via);
        let mut budget = LONGEST_UNPACKED;
        let texts = json::fields(annotations).filter(|(key, _)| key.starts_with(&prefix));
        let shares = texts.filter_map(|(_, text)| Self::decode(json::text(text), &mut budget)).collect();
        remove(annotations, &prefix);
        Self::join(shares)
    }

    /// Fails rather than lose anything.
    pub fn put(self, annotations: &mut String, version: &str, via: &str) -> Result<(), String> {
        let prefix = prefix(version, via);
        // Any that were copied from the other version are out of date.
        remove(annotations, &prefix);
        let shares = split(&self.original, &self.returned, "");
        drop(self);
        if shares.is_empty() {
            return Ok(());
        }
        let mut unpacked = 0;
        for (number, Self { original, returned }) in shares {
            let share = format!(r#"{{"original":{original},"returned":{returned}}}"#);
            unpacked += share.len();
            json::push(annotations, &format!("{prefix}{number:02x}"), &json::quoted(&packed(share)));
        }
        let size: usize =
            json::fields(annotations).map(|(key, text)| key.len() + json::text(text).len()).sum();
        if size > ANNOTATIONS_LIMIT {
            return Err(format!(
                "with the fields that {via} lacks, its annotations would take {size} bytes, and the limit is 256 KiB"
            ));
        }
        if unpacked > LONGEST_UNPACKED {
            return Err(format!(
                "the fields that {via} lacks take {unpacked} bytes, and the limit is 16 MiB"
            ));
        }
        Ok(())
    }

    /// Joins by halves, so that no share is copied once for each of the others.
    fn join(mut shares: Vec<Self>) -> Option<Self> {
        if shares.len() < 2 {
            return shares.pop();
        }
        let later = Self::join(shares.split_off(shares.len() / 2))?;
        let earlier = Self::join(shares)?;
        Some(Self {
            original: json::join(&earlier.original, &later.original),
            returned: json::join(&earlier.returned, &later.returned),
        })
    }

    fn decode(mut text: String, budget: &mut usize) -> Option<Self> {
        if !text.starts_with('{') {
            let packed = BASE64_STANDARD.decode(text).ok()?;
            let mut bytes = Vec::new();
            let unpacking = zstd::Decoder::new(&*packed).ok()?.take(*budget as u64).read_to_end(&mut bytes);
            *budget -= bytes.len();
            text = unpacking.ok().and_then(|_| String::from_utf8(bytes).ok())?;
        }
        let share = serde_json::from_str::<&RawValue>(&text).ok()?.get();
        let part = |name| json::canonical(json::get(share, name)).ok().filter(|part| json::is_object(part));
        Some(Self { original: part("original")?, returned: part("returned")? })
    }
}

impl Default for Remainder {
    fn default() -> Self {
        Self { original: "{}".to_owned(), returned: "{}".to_owned() }
    }
}

/// The fields of `own` that `other` lacks, or has with another value.
fn differing(own: &str, other: &str) -> String {
    json::object(json::zip([own, other]).filter_map(|(name, [own, other])| match (own?, other) {
        (own, Some(other)) if own == other => None,
        (own, Some(other)) if json::is_object(own) && json::is_object(other) => {
            Some((name, Cow::from(differing(own, other))))
        }
        (own, _) => Some((name, own.into())),
    }))
}

/// The shares of the fields below `path`.
fn split(original: &str, returned: &str, path: &str) -> BTreeMap<u8, Remainder> {
    let mut shares = BTreeMap::<u8, Remainder>::new();
    for (name, [original, returned]) in json::zip([original, returned]) {
        let path = format!("{path}/{}", json::unescaped(name));
        let mut add = |number, original: Option<&str>, returned: Option<&str>| {
            let share = shares.entry(number).or_default();
            original.inspect(|value| json::push(&mut share.original, name, value));
            returned.inspect(|value| json::push(&mut share.returned, name, value));
        };
        match original.filter(|original| json::is_object(original)) {
            Some(original) if returned.map_or(original != "{}", json::is_object) => {
                for (number, part) in split(original, returned.unwrap_or("{}"), &path) {
                    add(number, Some(&part.original), returned.and(Some(&part.returned)));
                }
            }
            _ => add(Sha256::digest(path)[0], original, returned),
        }
    }
    shares
}

/// Whether the annotation `key` holds fields of `version`.
pub(super) fn is_of(version: &str, key: &str) -> bool {
    let rest = key.strip_prefix("remuda-webhook/").and_then(|rest| rest.strip_prefix(version));
    rest.is_some_and(|rest| rest.starts_with("-via-"))
}

fn prefix(version: &str, via: &str) -> String {
    format!("remuda-webhook/{version}-via-{via}.")
}

fn packed(json: String) -> String {
    let compressed =
        (json.len() > LONGEST_PLAIN).then(|| zstd::bulk::compress(json.as_bytes(), 0).ok()).flatten();
    compressed
        .map(|bytes| BASE64_STANDARD.encode(bytes))
        .filter(|text| text.len() < json.len())
        .unwrap_or(json)
}

fn remove(annotations: &mut String, prefix: &str) {
    *annotations = json::object(json::fields(annotations).filter(|(key, _)| !key.starts_with(prefix)));
}
