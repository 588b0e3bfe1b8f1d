//! Makes up values that fit a schema. A field's name hints at what an operator expects, such as a quantity. No I/O.

use regex::bytes::RegexBuilder;
use serde_json::{Map, Value, json};

use crate::admin::{items, text};

/// The values for a text field whose name or format contains one of these words. The first match counts.
const TEXTS: &[(&[&str], &[&str])] = &[
    (&["date-time"], &["2030-01-01T00:00:00Z", "2031-01-01T00:00:00Z"]),
    (&["byte"], &["YWxwaGE=", "YmV0YQ=="]),
    (&["policy", "name", "class"], WORDS),
    (&["image"], &["example.com/app:1", "example.com/app:2"]),
    (&["memory", "storage", "size", "capacity"], &["1Gi", "2Gi"]),
    (&["cpu", "limits", "requests", "int-or-string"], &["1", "2"]),
    (&["schedule", "cron"], &["0 1 1 1 *", "0 2 1 1 *"]),
    (&["timeout", "interval", "duration", "period", "ttl"], &["30m", "2h"]),
    (&["url", "uri", "endpoint"], &["https://alpha.invalid", "https://beta.invalid"]),
    (&["email"], &["alpha@example.invalid", "beta@example.invalid"]),
    (&["host", "domain"], &["alpha.invalid", "beta.invalid"]),
    (&["cidr"], &["192.0.2.0/24", "198.51.100.0/24"]),
    (&["ipv4"], &["192.0.2.1", "192.0.2.2"]),
    (&["path"], &["/alpha", "/beta"]),
    (&["version"], &["1.2.3", "1.2.4", "v1.2.3", "v1.2.4"]),
    (&["uuid"], &["00000000-0000-4000-8000-000000000001", "00000000-0000-4000-8000-000000000002"]),
    (&[""], WORDS),
    // These are tried only against a pattern.
    (&[], &["ALPHA", "BETA", "1.2", "1.3", "2030-01-01", "2031-01-01"]),
];
pub(super) const WORDS: &[&str] = &["alpha", "beta", "gamma", "delta", "epsilon", "zeta"];
/// A schema that nests deeper is not followed.
pub(super) const DEEPEST: usize = 12;
/// No text or list is made longer than this.
pub(super) const LONGEST: usize = 253;

/// The schema of one field, and the field's name. An item of a list or a map has the name of that list or map.
#[derive(Clone, Copy)]
pub(super) struct Schema<'s> {
    pub name: &'s str,
    pub json: &'s Value,
}

impl<'s> Schema<'s> {
    pub fn kind(self) -> &'s str {
        if self.json["x-kubernetes-int-or-string"] == true {
            "int-or-string"
        } else {
            text(&self.json["type"])
        }
    }

    pub fn is_named(self, words: &[&str]) -> bool {
        words.iter().any(|word| self.name.to_lowercase().contains(word))
    }

    pub fn properties(self) -> impl Iterator<Item = Self> {
        self.json["properties"].as_object().into_iter().flatten().map(|(name, json)| Self { name, json })
    }

    pub fn requires(self, name: &str) -> bool {
        items(&self.json["required"]).any(|required| required == name)
    }

    /// The schema of a list's items or of a map's values.
    pub fn item(self) -> Option<Self> {
        let json = [&self.json["items"], &self.json["additionalProperties"]]
            .into_iter()
            .find(|json| json.is_object())?;
        Some(Self { json, ..self })
    }

    pub fn choices(self) -> Vec<Value> {
        items(&self.json["enum"]).filter(|choice| !choice.is_null()).cloned().collect()
    }

    /// The lowest and the highest whole number that the schema allows, where it says.
    pub fn bounds(self) -> (Option<i64>, Option<i64>) {
        let is_exclusive = |name: &str| i64::from(self.json[name] == true);
        let lowest = self.json["minimum"]
            .as_f64()
            .map(|it| (it.ceil() as i64).saturating_add(is_exclusive("exclusiveMinimum")));
        let highest = self.json["maximum"]
            .as_f64()
            .map(|it| (it.floor() as i64).saturating_sub(is_exclusive("exclusiveMaximum")));
        (lowest, highest)
    }

    /// The number that is `steps` away from `start`, or from an ordinary value, within the bounds.
    pub fn number(self, start: Option<i64>, steps: i64) -> i64 {
        let (lowest, highest) = self.bounds();
        let step = self.json["multipleOf"].as_f64().map_or(1, |step| (step as i64).max(1));
        let usual = if self.name.to_lowercase().ends_with("port") { 8080 } else { step };
        let within = |number: i64| number.max(lowest.unwrap_or(i64::MIN)).min(highest.unwrap_or(i64::MAX));
        within(start.unwrap_or(within(usual)).saturating_add(steps.saturating_mul(step)))
    }

    /// Texts that the schema allows, the likeliest first.
    pub fn texts(self) -> Vec<String> {
        let hint = format!("{} {} {}", self.name.to_lowercase(), text(&self.json["format"]), self.kind());
        let likely = TEXTS.iter().find(|(words, _)| words.iter().any(|word| hint.contains(word)));
        let others = TEXTS.iter().filter(|_| self.json["pattern"].is_string());
        let length = |name: &str| self.json[name].as_u64().map(|length| (length as usize).min(LONGEST));
        let (shortest, longest) = (length("minLength").unwrap_or(0), length("maxLength").unwrap_or(LONGEST));
        let fitted = |text: &&str| format!("{text:x<shortest$.longest$}");
        let mut texts = Vec::new();
        let is_allowed = self.pattern();
        for text in likely.into_iter().chain(others).flat_map(|(_, texts)| *texts).map(fitted) {
            if is_allowed(&text) && !texts.contains(&text) {
                texts.push(text);
            }
        }
        texts
    }

    /// Tests a text against the schema's pattern. A pattern that cannot be compiled is left to the server.
    pub fn pattern(self) -> impl Fn(&str) -> bool + use<> {
        let pattern =
            self.json["pattern"].as_str().and_then(|it| RegexBuilder::new(it).unicode(false).build().ok());
        move |text| pattern.as_ref().is_none_or(|pattern| pattern.is_match(text.as_bytes()))
    }

    /// A small value that fits the schema. Different variants differ, as far as the schema allows.
    pub fn sample(self, variant: usize) -> Value {
        self.sample_within(variant, DEEPEST)
    }

    fn sample_within(self, variant: usize, depth: usize) -> Value {
        let pick = |values: Vec<Value>| values.get(variant % values.len().max(1)).cloned();
        if let Some(choice) = pick(self.choices()) {
            return choice;
        }
        let Some(depth) = depth.checked_sub(1) else { return Value::Null };
        match self.kind() {
            "boolean" => json!(variant.is_multiple_of(2)),
            "integer" | "number" => json!(self.number(None, variant as i64)),
            "string" | "int-or-string" => {
                pick(self.texts().into_iter().map(Value::from).collect()).unwrap_or_default()
            }
            "array" => {
                // Longer lists of lists would multiply.
                let count = self.json["minItems"]
                    .as_u64()
                    .unwrap_or(1)
                    .clamp(1, if depth > DEEPEST / 2 { 3 } else { 1 });
                let item = |index| Some(self.item()?.sample_within(variant + index, depth));
                (0..count as usize).filter_map(item).collect()
            }
            _ => {
                // A name is seldom required by the schema, but tells the items of a list apart.
                let needed =
                    self.properties().filter(|field| self.requires(field.name) || field.name == "name");
                Value::Object(
                    needed
                        .map(|field| (field.name.to_owned(), field.sample_within(variant, depth)))
                        .collect::<Map<_, _>>(),
                )
            }
        }
    }
}
