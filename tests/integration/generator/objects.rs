//! Makes objects from a schema, and trims them until the API server accepts them.

use kube::core::Status;
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};
use serde_json::{Value, json};

pub struct Maker {
    rng: fastrand::Rng,
    /// The chance that an optional field is set.
    density: f64,
}

impl Maker {
    pub fn new(seed: u64, density: f64) -> Self {
        Self { rng: fastrand::Rng::with_seed(seed), density }
    }

    pub fn value(&mut self, schema: &Value) -> Value {
        if let Some(values) = schema["enum"].as_array().filter(|_| schema["type"] != "array") {
            return self
                .rng
                .choice(values.iter().filter(|value| !value.is_null()).collect::<Vec<_>>())
                .cloned()
                .unwrap_or_default();
        }
        if schema["x-kubernetes-int-or-string"] == true {
            return if schema["pattern"].is_null() && self.rng.bool() { json!(8) } else { json!("5") };
        }
        let lowest = schema["minimum"].as_f64().map_or(1, |minimum| minimum as i64 + 1);
        let number = schema["maximum"].as_f64().map_or(lowest, |maximum| lowest.min(maximum as i64));
        match schema["type"].as_str() {
            Some("boolean") => self.rng.bool().into(),
            Some("integer") => number.into(),
            Some("number") => (number as f64).into(),
            Some("string") => self.text(schema).into(),
            Some("array") => (0..schema["minItems"].as_u64().unwrap_or(1).max(1))
                .map(|_| self.value(&schema["items"]))
                .collect(),
            Some("object") => self.object(schema),
            _ => json!({"any": ["thing", 1]}),
        }
    }

    fn object(&mut self, schema: &Value) -> Value {
        let mut object = json!({});
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            if schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)))
                || self.rng.f64() < self.density
            {
                object[name] = self.value(field);
            }
        }
        if schema["additionalProperties"].is_object() {
            object["a"] = self.value(&schema["additionalProperties"]);
        } else if schema["x-kubernetes-preserve-unknown-fields"] == true {
            object["unnamed"] = json!({"kept": [true]});
        }
        if schema["x-kubernetes-embedded-resource"] == true {
            (object["apiVersion"], object["kind"], object["metadata"]) =
                (json!("v1"), json!("Pod"), json!({"name": "a"}));
        }
        object
    }

    fn text(&mut self, schema: &Value) -> String {
        let formats = [
            ("date-time", "2030-01-02T03:04:05Z"),
            ("byte", "AAEC"),
            ("cidr", "10.0.0.0/8"),
            ("ipv4", "10.0.0.1"),
            ("duration", "1m"),
            ("url", "https://example.com"),
        ];
        if let Some((_, text)) = formats.iter().find(|(format, _)| schema["format"] == *format) {
            return (*text).to_owned();
        }
        let shortest = schema["minLength"].as_u64().unwrap_or(1).max(1) as usize;
        let fits = |text: &String| {
            (shortest..=schema["maxLength"].as_u64().unwrap_or(200) as usize).contains(&text.len())
        };
        let matching = schema["pattern"].as_str().and_then(|pattern| {
            // The generator takes no anchors, and its classes would reach beyond ASCII.
            let plain = pattern.replace("[^", "[\0").replace(['^', '$'], "").replace("[\0", "[^");
            let strategy = proptest::string::string_regex(
                &plain.replace("\\d", "[0-9]").replace(".*", "a").replace(".+", "a"),
            )
            .ok()?;
            let seed = [self.rng.u128(..).to_le_bytes(); 2].concat();
            let mut runner =
                TestRunner::new_with_rng(Config::default(), TestRng::from_seed(RngAlgorithm::ChaCha, &seed));
            (0..30).filter_map(|_| Some(strategy.new_tree(&mut runner).ok()?.current())).find(fits)
        });
        matching.unwrap_or_else(|| (0..shortest).map(|_| self.rng.lowercase()).collect())
    }

    /// Removes a field at or near each one that the server has refused.
    pub fn trim(&mut self, object: &mut Value, refusal: &Status) {
        for cause in refusal.details.iter().flat_map(|details| &details.causes) {
            // A refusal by `oneOf` names its field only in the message.
            let field = if cause.field == "<nil>" {
                cause.message.split('"').nth(3).unwrap_or("")
            } else {
                &cause.field
            };
            let mut path: Vec<_> =
                field.split(['.', '[', ']']).filter(|step| !step.is_empty()).map(String::from).collect();
            let inside = object.pointer(&pointer(&path)).and_then(Value::as_object);
            path.extend(
                inside.and_then(|fields| self.rng.choice(fields.keys().collect::<Vec<_>>())).cloned(),
            );
            while let Some(last) = path
                .pop()
                .filter(|last| !matches!(&**last, "apiVersion" | "kind" | "metadata") || !path.is_empty())
            {
                let is_removed = match object.pointer_mut(&pointer(&path)) {
                    Some(Value::Object(fields)) => fields.remove(&last).is_some(),
                    Some(Value::Array(items)) => items.pop().is_some(),
                    _ => false,
                };
                // A missing field that is required takes its parent with it.
                if is_removed || cause.reason != "FieldValueRequired" {
                    break;
                }
            }
        }
    }
}

fn pointer(path: &[String]) -> String {
    path.iter().map(|step| format!("/{step}")).collect()
}

/// Adds to `lost` the path of each value of `before` that `after` lacks or has changed, and returns how many it compared.
pub fn compare(path: &str, before: &Value, after: &Value, lost: &mut Vec<String>) -> usize {
    match (before, after) {
        (Value::Object(fields), Value::Object(_)) => fields
            .iter()
            .map(|(name, value)| compare(&format!("{path}.{name}"), value, &after[name], lost))
            .sum(),
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => items
            .iter()
            .zip(others)
            .map(|(item, other)| compare(&format!("{path}[]"), item, other, lost))
            .sum(),
        _ => {
            // The server reads 1.0 as 1, and a quantity of "8" as one of 8.
            let number = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok());
            let is_same_number = before.is_number() && number(before) == number(after);
            lost.extend(
                (before != after && !is_same_number).then(|| format!("{path}: {before} became {after}")),
            );
            1
        }
    }
}
