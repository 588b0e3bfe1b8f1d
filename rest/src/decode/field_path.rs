//! Finds the path of the field at which decoding failed, by scanning the JSON up to the error's position.
//!
//! Tracking the path while decoding would be slower, and would compile each type's deserializer once more.

/// One level of nesting that is still open.
enum Level<'a> {
    /// An object, and the quoted key of the current field.
    Field(Option<&'a [u8]>),
    /// An array, and the index of the current item.
    Item(usize),
}

/// The path of the value that caused `error`. `is_refused` says whether decoding a prefix of `text` already fails on
/// its data.
pub(crate) fn path_of<'a>(
    text: &'a str,
    error: &serde_json::Error,
    is_refused: &dyn Fn(&'a str) -> bool,
) -> String {
    let read = text[..text.floor_char_boundary(offset_of(text.as_bytes(), error))].trim_ascii_end();
    // When a type refuses a value after reading it, as `try_from` does, serde reports the position one delimiter late.
    let late = read.strip_suffix([',', '}', ']']).filter(|earlier| is_refused(earlier));
    let read = late.unwrap_or(read);
    // When a type refuses an array before its first item, the path is the array's and not the item's.
    let before_array = read.strip_suffix('[').filter(|_| is_refused(read));
    path_at_end(before_array.unwrap_or(read).as_bytes())
}

/// How much of `json` had been read at `error`. An error in the document as a whole has no position, and gives 0.
pub(crate) fn offset_of(json: &[u8], error: &serde_json::Error) -> usize {
    let lines_before = json.split_inclusive(|byte| *byte == b'\n').take(error.line().saturating_sub(1));
    // The position of a syntax error includes the byte that was refused.
    let column = error.column().saturating_sub(error.is_syntax().into());
    (lines_before.map(<[u8]>::len).sum::<usize>() + column).min(json.len())
}

/// The path of the last value that has begun in `start`, which is a prefix of a JSON text.
pub(crate) fn path_at_end(start: &[u8]) -> String {
    let mut levels = Vec::new();
    let mut rest = start;
    while let Some(byte) = rest.first() {
        let (token, after) = rest.split_at(if *byte == b'"' { string_length(rest) } else { 1 });
        match (byte, levels.last_mut()) {
            (b'{', _) => levels.push(Level::Field(None)),
            (b'[', _) => levels.push(Level::Item(0)),
            (b'}' | b']', _) => drop(levels.pop()),
            (b',', Some(Level::Field(key))) => *key = None,
            (b',', Some(Level::Item(index))) => *index += 1,
            (b'"', Some(Level::Field(key @ None))) => *key = Some(token),
            _ => {}
        }
        rest = after;
    }
    format_path(&levels)
}

/// The length of the string that `json` starts with, quotes included.
fn string_length(json: &[u8]) -> usize {
    let mut at = 1;
    while let Some(byte) = json.get(at) {
        match byte {
            b'"' => return at + 1,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    json.len()
}

fn format_path(levels: &[Level<'_>]) -> String {
    let mut path = String::new();
    for level in levels {
        match level {
            Level::Item(index) => path += &format!("[{index}]"),
            Level::Field(None) => {}
            Level::Field(Some(key)) => {
                path += if path.is_empty() { "" } else { "." };
                path += serde_json::from_slice::<String>(key).as_deref().unwrap_or("?");
            }
        }
    }
    if path.is_empty() { ".".to_owned() } else { path }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::{BTreeMap, BTreeSet},
        num::TryFromIntError,
    };

    use k8s_openapi::api::apps::v1::Deployment;
    use serde::{Deserialize, de::DeserializeOwned};
    use serde_json::{Value, json};

    use crate::decode_object;

    fn pointers(value: &Value, at: &str) -> Vec<String> {
        let below: Vec<_> = match value {
            Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), value)).collect(),
            Value::Array(items) => {
                items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect()
            }
            _ => Vec::new(),
        };
        let below = below.into_iter().flat_map(|(step, value)| pointers(value, &format!("{at}/{step}")));
        below.chain([at.to_owned()]).collect()
    }

    /// Spoils each value of `good` in each way, and returns the paths that differ, each as "tracked -> ours".
    fn compare_with_tracking<K: DeserializeOwned>(good: &Value) -> Vec<String> {
        assert!(K::deserialize(good).is_ok());
        let spoilers = json!([null, true, -1, 1.5, "é\"}],", [], [[1]], {}, {"other": {}}]);
        let mut refused = 0;
        let mut differences = BTreeSet::new();
        for pointer in pointers(good, "") {
            for spoiler in spoilers.as_array().unwrap() {
                let mut bad = good.clone();
                *bad.pointer_mut(&pointer).unwrap() = spoiler.clone();
                for text in [format!("{bad}"), format!("{bad:#}")] {
                    let mut deserializer = serde_json::Deserializer::from_str(&text);
                    let tracked = serde_path_to_error::deserialize::<_, K>(&mut deserializer).err();
                    let found = decode_object::<K>(text.as_bytes()).err();
                    assert_eq!(found.is_some(), tracked.is_some(), "{text}");
                    let Some((found, tracked)) = found.zip(tracked) else { continue };
                    refused += 1;
                    if found.path() != tracked.path().to_string() {
                        differences.insert(format!("{} -> {}", tracked.path(), found.path()));
                    }
                }
            }
        }
        assert!(refused > 200, "{refused}");
        differences.into_iter().collect()
    }

    #[test]
    fn the_path_in_a_built_in_kind_is_the_one_that_tracking_finds() {
        let container = json!({"name": "a", "args": ["\\", "{["], "ports": [{"containerPort": 1}]});
        let good = json!({
            "apiVersion": "apps/v1", "kind": "Deployment",
            "metadata": {"creationTimestamp": "2020-01-01T00:00:00Z", "labels": {"a\"b": "c", "é": "d"}},
            "spec": {
                "replicas": 1, "selector": {}, "strategy": {"rollingUpdate": {"maxSurge": "1%"}},
                "template": {"spec": {"containers": [container, container]}},
            },
        });
        // These two are checked after they are read, when tracking has left them.
        assert_eq!(compare_with_tracking::<Deployment>(&good), [". -> apiVersion", ". -> kind"]);
    }

    #[test]
    #[allow(dead_code, reason = "the types are only decoded")]
    fn the_path_in_a_derived_type_is_the_one_that_tracking_finds() {
        #[derive(Deserialize)]
        #[serde(try_from = "i64")]
        struct Port(u16);
        impl TryFrom<i64> for Port {
            type Error = TryFromIntError;
            fn try_from(number: i64) -> Result<Self, Self::Error> {
                number.try_into().map(Self)
            }
        }
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Either {
            Number(u8),
            Named { name: String },
        }
        #[derive(Deserialize)]
        enum Mode {
            Off,
            On { level: u8 },
        }
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Spec {
            eithers: Vec<Either>,
            modes: BTreeMap<String, Mode>,
            port: Port,
            ports: Vec<Port>,
            trailing: Either,
        }
        let spec = json!({
            "eithers": [1, {"name": "a"}], "modes": {"a": "Off", "b": {"On": {"level": 1}}},
            "port": 1, "ports": [1, 2], "trailing": {"name": "a"},
        });
        // Tracking leaves out the key that names an unknown variant.
        assert_eq!(
            compare_with_tracking::<Spec>(&spec),
            ["modes.a -> modes.a.other", "modes.b -> modes.b.other"]
        );
    }
}
