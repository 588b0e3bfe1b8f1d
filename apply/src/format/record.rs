//! The last-applied record: an annotation that holds the object that was last desired, in the format of Go's wrangler
//! (JSON, gzipped, in base64). Apply reads it to find the fields that are no longer desired.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::{gzip, secret};
use crate::{
    APPLIED_ANNOTATION, diff, json,
    kind::{GroupKind, SECRET},
    marks::truncate,
};

/// A record that decompresses to more than this is ignored. The server accepts no object of over 3 MiB.
const LARGEST_UNPACKED: usize = 8 << 20;
/// The fields of a list item that Go does not truncate: `apiVersion`, `kind`, and the built-in kinds' merge keys.
const SPARED_IN_ITEMS: [&str; 10] = [
    "apiVersion",
    "containerPort",
    "devicePath",
    "ip",
    "kind",
    "mountPath",
    "name",
    "port",
    "topologyKey",
    "type",
];

/// The record of `desired`, which must already have the set's label and annotations.
pub(crate) fn of(kind: GroupKind<'_>, desired: &Value) -> Value {
    // A `Value` has only string keys, so serializing it cannot fail.
    serde_json::to_value(Recorded(&without_secrets(kind, desired), RecordedAs::Object)).unwrap_or_default()
}

/// The record of `desired` as JSON text. Unlike [`of`], it does not copy the object.
fn json_of(kind: GroupKind<'_>, desired: &Value) -> Vec<u8> {
    json::to_bytes(&Recorded(&without_secrets(kind, desired), RecordedAs::Object)).unwrap_or_default()
}

fn without_secrets<'a>(kind: GroupKind<'_>, desired: &'a Value) -> Cow<'a, Value> {
    let mut desired = Cow::Borrowed(desired);
    if kind == SECRET {
        secret::blank(desired.to_mut());
    }
    desired
}

/// Serializes a value with its keys sorted and its long strings truncated.
struct Recorded<'a>(&'a Value, RecordedAs);

/// Where a value is in the object, which decides whether it is truncated.
#[derive(Clone, Copy)]
enum RecordedAs {
    Object,
    Metadata,
    Item,
    Field,
    /// A field that identifies an object or a list item, and so is never truncated.
    Name,
}

impl RecordedAs {
    fn of_field(self, key: &str) -> Self {
        match (self, key) {
            (Self::Object, "metadata") => Self::Metadata,
            (Self::Metadata, "name") => Self::Name,
            (Self::Item, _) if SPARED_IN_ITEMS.contains(&key) => Self::Name,
            _ => Self::Field,
        }
    }
}

impl Serialize for Recorded<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.0, self.1) {
            (Value::Array(items), _) => {
                serializer.collect_seq(items.iter().map(|item| Self(item, RecordedAs::Item)))
            }
            (Value::Object(map), position) => serializer.collect_map(
                json::sorted(map).map(|(key, value)| (key, Self(value, position.of_field(key)))),
            ),
            (Value::String(text), RecordedAs::Field) => serializer.serialize_str(&truncate(text)),
            (whole, _) => whole.serialize(serializer),
        }
    }
}

/// Whether `from_go` is the record that Go writes for a typed object, where Remuda writes `ours`. Go's record has no
/// kind, and has empty structs and a zero `targetPort` for fields that were never set.
pub(crate) fn is_typed_form_of(from_go: &Value, ours: &Value) -> bool {
    fn says_the_same(from_go: &Value, ours: &Value, ignored: &[&str]) -> bool {
        match (from_go, ours) {
            (Value::Object(left), Value::Object(right)) => {
                let names = left.keys().chain(right.keys());
                names.filter(|name| !ignored.contains(&name.as_str())).all(|name| match &ours[name] {
                    Value::Null => {
                        json::is_empty(&from_go[name]) || name == "targetPort" && from_go[name] == 0
                    }
                    ours => says_the_same(&from_go[name], ours, &[]),
                })
            }
            (Value::Array(left), Value::Array(right)) => {
                left.len() == right.len() && left.iter().zip(right).all(|(a, b)| says_the_same(a, b, &[]))
            }
            _ => from_go == ours,
        }
    }
    from_go["kind"].is_null() && says_the_same(from_go, ours, &["apiVersion", "kind", "status"])
}

/// The record on `live`, if it has one that can be read.
pub(crate) fn read(live: &Value) -> Option<Value> {
    decode(json::annotation(live, APPLIED_ANNOTATION)?)
}

/// Whether the record on `live` holds nothing but metadata, as that of a child which is created once.
pub fn is_only_identity(live: &Value) -> bool {
    let is_identity = |name: &String| diff::IDENTIFYING.contains(&name.as_str());
    read(live).as_ref().and_then(Value::as_object).is_some_and(|record| record.keys().all(is_identity))
}

/// Whether the annotation value `text` holds exactly the JSON that Remuda records for `desired`.
///
/// Gzip ends with the checksum and the length of the uncompressed data. Comparing those needs no decompression, and
/// gives the same answer whichever compressor wrote the record.
pub(crate) fn is_of(kind: GroupKind<'_>, desired: &Value, text: &str) -> bool {
    // Base64 can be decoded from any multiple of four, and twelve characters hold the whole trailer.
    let end = text.as_bytes().split_at(text.len().saturating_sub(12) / 4 * 4).1;
    STANDARD_NO_PAD.decode(end).is_ok_and(|end| end.ends_with(&gzip::trailer(&json_of(kind, desired))))
}

fn decode(text: &str) -> Option<Value> {
    serde_json::from_slice(&unpack(text)?).ok().filter(Value::is_object)
}

fn unpack(text: &str) -> Option<Cow<'_, [u8]>> {
    if text.starts_with('{') {
        return (text.len() <= LARGEST_UNPACKED).then_some(text.as_bytes().into());
    }
    gzip::unpack(&STANDARD_NO_PAD.decode(text).ok()?, LARGEST_UNPACKED).map(Cow::Owned)
}

/// The annotation value for `desired`, reduced as by [`fit`] if it would exceed `max_len` bytes.
pub(crate) fn text_of(kind: GroupKind<'_>, desired: &Value, max_len: usize) -> String {
    Some(pack(&json_of(kind, desired)))
        .filter(|text| text.len() <= max_len)
        .unwrap_or_else(|| fit(kind, of(kind, desired), max_len).1)
}

/// Reduces `record` until it encodes to at most `max_len` bytes: first to field names and list keys, and then to its
/// metadata. Returns the reduced record and its annotation value.
pub(crate) fn fit(kind: GroupKind<'_>, record: Value, max_len: usize) -> (Value, String) {
    let text = encode(&record);
    if text.len() <= max_len {
        return (record, text);
    }
    let outline = diff::outline(kind, &record);
    let text = encode(&outline);
    if text.len() <= max_len {
        return (outline, text);
    }
    let name = json::meta(&record, "name");
    tracing::warn!(
        kind = kind.1,
        name,
        "too many fields to record, so apply cannot remove any of them later"
    );
    let mut least = outline;
    json::edit(&mut least, &[], |fields| fields.retain(|key, _| diff::IDENTIFYING.contains(&&**key)));
    let text = encode(&least);
    (least, text)
}

fn encode(record: &Value) -> String {
    pack(json::canonical(record).as_bytes())
}

fn pack(json: &[u8]) -> String {
    STANDARD_NO_PAD.encode(gzip::pack(json))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::diff::tests::seeded;

    #[test]
    fn long_map_values_are_cut_as_go_cuts_them() {
        let (long, short) = ("x".repeat(70), "x".repeat(64));
        let split = "x".repeat(62) + "設定";
        let desired = json!({
            "metadata": {"name": long}, "a": long, "b": split,
            "list": [long, {"name": long, "value": long, "inner": {"name": long}}],
        });
        let expected = json!({
            "metadata": {"name": long}, "a": short, "b": "x".repeat(62) + "\u{fffd}\u{fffd}",
            "list": [long, {"name": long, "value": short, "inner": {"name": short}}],
        });
        assert_eq!(of(("", "ConfigMap"), &desired), expected);
    }

    #[test]
    fn a_secret_is_recorded_without_values() {
        let applied = "kubectl.kubernetes.io/last-applied-configuration";
        let secret = |value: &str| {
            json!({
                "metadata": {"name": "s", "annotations": {applied: value}},
                "type": "Opaque", "data": {"k": value}, "stringdata": {"k": value},
            })
        };
        assert_eq!(of(SECRET, &secret("hunter2")), secret(""));
    }

    #[test]
    fn a_record_is_recognised_by_what_it_keeps() {
        let desired = |value: &str| json!({"metadata": {"name": "s"}, "data": {"k": value}});
        for kind in [("", "ConfigMap"), SECRET] {
            let text = text_of(kind, &desired("a"), usize::MAX);
            assert_eq!(decode(&text), Some(of(kind, &desired("a"))));
            assert!(is_of(kind, &desired("a"), &text));
            assert_eq!(is_of(kind, &desired("b"), &text), kind == SECRET);
        }
    }

    #[test]
    fn a_record_from_another_compressor_is_read_and_recognised() {
        let desired = json!({"data": {"k": "again and again and again"}, "metadata": {"name": "s"}});
        // One block with deflate's fixed codes, as earlier releases stored it.
        let released =
            "H4sIAAAAAAAA/6tWSkksSVSyqlbKVrJSSkxPzMxTSMxLUUBjKdXqKOWmliTCFOcl5qYqWSkVK9XWAgCajKO7QgAAAA";
        // From zlib, with its strategy `Z_HUFFMAN_ONLY`.
        let foreign = "H4sIAAAAAAACAwXBsQnAMAxFwVXErzOBtnkgI0ywmqgT3j13o6CRj165SHYZFUayy6gwkl26j85qgkY+Ks6S69O9P5qMo7tCAAAA";
        assert_ne!(text_of(("", "ConfigMap"), &desired, usize::MAX), foreign);
        for stored in [released, foreign] {
            assert!(is_of(("", "ConfigMap"), &desired, stored));
            assert_eq!(decode(stored).as_ref(), Some(&desired));
        }
    }

    #[test]
    fn a_record_is_recognised_wherever_its_base64_ends() {
        let kind = ("", "ConfigMap");
        let desired = |size| json!({"metadata": {"name": "s"}, "data": (0..size).collect::<Vec<u32>>()});
        for size in 0..40 {
            let text = text_of(kind, &desired(size), usize::MAX);
            assert!(is_of(kind, &desired(size), &text));
            assert!(!is_of(kind, &desired(size + 1), &text));
            assert!(!is_of(kind, &desired(size), &text[..text.len() - 4]));
        }
        assert!(["", "A", "ééééééééé"].iter().all(|text| !is_of(kind, &desired(0), text)));
    }

    #[test]
    fn plain_json_is_a_record_and_rubbish_is_none() {
        assert_eq!(decode(r#"{"a":1}"#), Some(json!({"a": 1})));
        for text in ["", "{", "!", "AAAA", &encode(&json!([1])), &"{\"a\":".repeat(100_000)] {
            assert_eq!(decode(text), None);
        }
    }

    #[test]
    fn a_record_that_unpacks_past_the_limit_is_refused() {
        assert!(decode(&encode(&json!({"a": " ".repeat(LARGEST_UNPACKED)}))).is_none());
        assert!(decode(&encode(&json!({"a": " ".repeat(LARGEST_UNPACKED / 8)}))).is_some());
    }

    #[test]
    fn a_record_that_does_not_fit_loses_values_first_and_then_fields() {
        let noise = |n: usize| crate::name::hex(&n.to_string(), 32);
        let data: json::Object = (0..500).map(|n| (format!("k{n}"), noise(n).into())).collect();
        let record = json!({"metadata": {"name": "c"}, "data": data});
        let fitted = |max_len| {
            let (record, text) = fit(("", "ConfigMap"), record.clone(), max_len);
            assert!(text.len() <= max_len && decode(&text).as_ref() == Some(&record));
            record
        };
        assert_eq!(fitted(100_000), record);
        assert_eq!(fitted(5_000)["data"]["k499"], "");
        assert_eq!(fitted(200), json!({"metadata": {"name": "c"}}));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_is_encoded_is_decoded(text in ".{0,3000}") {
            let record = json!({"a": text});
            prop_assert_eq!(decode(&encode(&record)), Some(record));
        }

        #[test]
        fn any_bytes_give_an_object_or_nothing(bytes: Vec<u8>, at: prop::sample::Index) {
            let mut damaged = STANDARD_NO_PAD.decode(encode(&json!({"a": "some text"}))).unwrap();
            let at = at.index(damaged.len());
            damaged.splice(at..at, bytes.clone());
            let texts = [STANDARD_NO_PAD.encode(damaged), format!("{{{}", String::from_utf8_lossy(&bytes))];
            for text in texts.into_iter().chain([STANDARD_NO_PAD.encode(bytes)]) {
                prop_assert!(decode(&text).is_none_or(|record| record.is_object()));
            }
        }
    }
}
