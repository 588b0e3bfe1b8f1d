//! The record of the last desired object, as Go's wrangler stores it.

use std::{borrow::Cow, cell::RefCell, io::Read};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use flate2::{Compress, Compression, Crc, FlushCompress, Status, bufread::GzDecoder};
use serde_json::Value;

use crate::{
    json,
    kind::{GroupKind, SECRET},
    merge, secret,
};

/// The annotation that records what was last desired, so that a field which leaves it can be removed.
#[doc(alias = "LabelApplied")]
pub const APPLIED_ANNOTATION: &str = "objectset.rio.cattle.io/applied";

/// A record that unpacks to more is not read. The server takes no object of over 3 MiB.
const LARGEST_UNPACKED: usize = 8 << 20;
const LONGEST_VALUE: usize = 64;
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

/// The record of a stamped object.
pub(crate) fn of(kind: GroupKind<'_>, desired: &Value) -> Value {
    let mut record = desired.clone();
    if kind == SECRET {
        secret::blank(&mut record);
    }
    shorten(&mut record, false);
    // The whole name tells a member from a copy of it.
    json::edit(&mut record, &["metadata"], |meta| {
        meta.insert("name".into(), desired["metadata"]["name"].clone())
    });
    record
}

fn shorten(value: &mut Value, is_item: bool) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| shorten(item, true)),
        Value::Object(map) => {
            for (key, value) in map {
                match value {
                    Value::String(text) if !(is_item && SPARED_IN_ITEMS.contains(&key.as_str())) => {
                        if let Cow::Owned(short) = cut(text) {
                            *text = short;
                        }
                    }
                    other => shorten(other, false),
                }
            }
        }
        _ => {}
    }
}

/// Cuts as Go does: each byte of a split character becomes a replacement character.
fn cut(text: &str) -> Cow<'_, str> {
    if text.len() <= LONGEST_VALUE {
        return text.into();
    }
    let whole = text.floor_char_boundary(LONGEST_VALUE);
    (text[..whole].to_owned() + &"\u{fffd}".repeat(LONGEST_VALUE - whole)).into()
}

/// Whether `recorded` may be the record of `text`.
pub(crate) fn agrees(recorded: &str, text: &str) -> bool {
    recorded == text || recorded == cut(text)
}

/// The record on `live`, if it has one that can be read.
pub(crate) fn read(live: &Value) -> Option<Value> {
    decode(json::annotation(live, APPLIED_ANNOTATION)?)
}

fn decode(text: &str) -> Option<Value> {
    let json = if text.starts_with('{') {
        Cow::Borrowed(text.as_bytes())
    } else {
        let packed = STANDARD_NO_PAD.decode(text).ok()?;
        let mut json = Vec::new();
        GzDecoder::new(&packed[..]).take(LARGEST_UNPACKED as u64 + 1).read_to_end(&mut json).ok()?;
        Cow::Owned(json)
    };
    (json.len() <= LARGEST_UNPACKED)
        .then(|| serde_json::from_slice(&json).ok())
        .flatten()
        .filter(Value::is_object)
}

/// The fullest form of `record` that takes at most `room` bytes, and its text.
pub(crate) fn fit(kind: GroupKind<'_>, record: Value, room: usize) -> (Value, String) {
    let text = encode(&record);
    if text.len() <= room {
        return (record, text);
    }
    let outline = merge::outline(kind, &record);
    let text = encode(&outline);
    if text.len() <= room {
        return (outline, text);
    }
    let name = json::meta(&record, "name");
    tracing::warn!(kind = kind.1, name, "too many fields to record; those that are dropped later will stay");
    let mut least = outline;
    json::edit(&mut least, &[], |fields| {
        fields.retain(|key, _| matches!(&**key, "apiVersion" | "kind" | "metadata"))
    });
    let text = encode(&least);
    (least, text)
}

fn encode(record: &Value) -> String {
    thread_local! {
        // Making a compressor costs more than compressing a usual record.
        static DEFLATE: RefCell<Compress> = RefCell::new(Compress::new(Compression::default(), false));
    }
    const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

    let json = json::canonical(record).into_bytes();
    let mut packed = GZIP_HEADER.to_vec();
    DEFLATE.with_borrow_mut(|deflate| {
        deflate.reset();
        loop {
            packed.reserve(json.len() / 2 + 128);
            let rest = &json[deflate.total_in() as usize..];
            if !matches!(deflate.compress_vec(rest, &mut packed, FlushCompress::Finish), Ok(Status::Ok)) {
                break;
            }
        }
    });
    let mut crc = Crc::new();
    crc.update(&json);
    packed.extend(crc.sum().to_le_bytes());
    packed.extend(crc.amount().to_le_bytes());
    STANDARD_NO_PAD.encode(packed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::merge::tests::seeded;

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
        let fitted = |room| {
            let (record, text) = fit(("", "ConfigMap"), record.clone(), room);
            assert!(text.len() <= room && decode(&text).as_ref() == Some(&record));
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
