//! Preserves the fields that a conversion drops or alters, in annotations of the converted object, until it is
//! converted back.
//!
//! An object's *body* is all of it but `apiVersion`, `kind` and `metadata`. The fields of `v2` that `v1` cannot hold are
//! kept on the `v1` object, under `v2-via-v1`.
//!
//! An annotation is named `remuda-webhook/<version>-via-<other>.<bucket>`, and holds JSON, or base64 of that JSON's
//! zstd. The hash of a field's path picks one of 256 buckets. Fields are spread out because a server-side apply keeps
//! or prunes an annotation as a whole, so fields in one annotation cannot be removed singly.

use std::{borrow::Cow, collections::BTreeMap, io::Read};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::{json, merge::carry_over};

/// The API server's limit on the keys and values of all of an object's annotations.
const ANNOTATIONS_LIMIT: usize = 256 * 1024;
/// Longer JSON is compressed.
const LONGEST_PLAIN: usize = 256;
/// The limit on the decompressed size of all buckets together.
const LONGEST_DECOMPRESSED: usize = 16 << 20;

/// The fields in which a body differs from the result of its round trip, as two canonical JSON objects. A list that
/// differs is included whole.
pub(super) struct PreservedFields {
    original: String,
    returned: String,
}

impl PreservedFields {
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

    /// Removes the preserved fields of `version` from the annotations of an object in the version `via`, and returns
    /// them.
    pub fn take(annotations: &mut String, version: &str, via: &str) -> Option<Self> {
        let prefix = prefix(version, via);
        let mut budget = LONGEST_DECOMPRESSED;
        let texts = json::fields(annotations).filter(|(key, _)| key.starts_with(&prefix));
        let buckets = texts.filter_map(|(_, text)| Self::decode(json::text(text), &mut budget)).collect();
        remove(annotations, &prefix);
        Self::join(buckets)
    }

    /// Writes the fields into `annotations`. If they are too large, it fails rather than lose any.
    pub fn put(self, annotations: &mut String, version: &str, via: &str) -> Result<(), String> {
        let prefix = prefix(version, via);
        // Annotations that a client copied from the other version are out of date.
        remove(annotations, &prefix);
        let buckets = split(&self.original, &self.returned, "");
        drop(self);
        if buckets.is_empty() {
            return Ok(());
        }
        let mut decompressed = 0;
        for (number, Self { original, returned }) in buckets {
            let bucket = format!(r#"{{"original":{original},"returned":{returned}}}"#);
            decompressed += bucket.len();
            json::push(annotations, &format!("{prefix}{number:02x}"), &json::quoted(&encode(bucket)));
        }
        let size: usize =
            json::fields(annotations).map(|(key, text)| key.len() + json::text(text).len()).sum();
        if size > ANNOTATIONS_LIMIT {
            return Err(format!(
                "with the fields that {via} lacks, the object's annotations would take {size} bytes, and the limit is 256 KiB"
            ));
        }
        if decompressed > LONGEST_DECOMPRESSED {
            return Err(format!(
                "the fields that {via} lacks take {decompressed} bytes, and the limit is 16 MiB"
            ));
        }
        Ok(())
    }

    /// Merges by halves, so that no bucket is copied once for each of the others.
    fn join(mut buckets: Vec<Self>) -> Option<Self> {
        if buckets.len() < 2 {
            return buckets.pop();
        }
        let later = Self::join(buckets.split_off(buckets.len() / 2))?;
        let earlier = Self::join(buckets)?;
        Some(Self {
            original: json::join(&earlier.original, &later.original),
            returned: json::join(&earlier.returned, &later.returned),
        })
    }

    /// `None` if the annotation is damaged. `budget` is how many more bytes may be decompressed.
    fn decode(mut text: String, budget: &mut usize) -> Option<Self> {
        if !text.starts_with('{') {
            let compressed = BASE64_STANDARD.decode(text).ok()?;
            let mut bytes = Vec::new();
            let read = zstd::Decoder::new(&*compressed).ok()?.take(*budget as u64).read_to_end(&mut bytes);
            *budget -= bytes.len();
            text = read.ok().and_then(|_| String::from_utf8(bytes).ok())?;
        }
        let bucket = serde_json::from_str::<&RawValue>(&text).ok()?.get();
        let part = |name| json::canonical(json::get(bucket, name)).ok().filter(|part| json::is_object(part));
        Some(Self { original: part("original")?, returned: part("returned")? })
    }
}

impl Default for PreservedFields {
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

/// Sorts the fields below `path` into their buckets.
fn split(original: &str, returned: &str, path: &str) -> BTreeMap<u8, PreservedFields> {
    let mut buckets = BTreeMap::<u8, PreservedFields>::new();
    for (name, [original, returned]) in json::zip([original, returned]) {
        let path = format!("{path}/{}", json::unescaped(name));
        let mut add = |number, original: Option<&str>, returned: Option<&str>| {
            let bucket = buckets.entry(number).or_default();
            original.inspect(|value| json::push(&mut bucket.original, name, value));
            returned.inspect(|value| json::push(&mut bucket.returned, name, value));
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
    buckets
}

/// Whether the annotation `key` holds fields of `version`.
pub(super) fn is_for(version: &str, key: &str) -> bool {
    let rest = key.strip_prefix("remuda-webhook/").and_then(|rest| rest.strip_prefix(version));
    rest.is_some_and(|rest| rest.starts_with("-via-"))
}

fn prefix(version: &str, via: &str) -> String {
    format!("remuda-webhook/{version}-via-{via}.")
}

/// The value of an annotation: the JSON, or its compressed form if that is shorter.
fn encode(json: String) -> String {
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
