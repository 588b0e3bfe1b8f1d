//! Puts the rules of one schema into words.

use serde_json::Value;

use super::markdown::{code, prose};
use crate::crds::json::{
    CEL_RULES, EMBEDDED, INT_OR_STRING, LIST_KEYS, LIST_TYPE, fields, keeps_unknown, list, text_of,
};

/// The keywords that are shown as a label and a value.
const LABELS: [(&str, &str); 9] = [
    ("multipleOf", "Multiple of"),
    ("minLength", "Minimum length"),
    ("maxLength", "Maximum length"),
    ("minItems", "Minimum items"),
    ("maxItems", "Maximum items"),
    ("minProperties", "Minimum entries"),
    ("maxProperties", "Maximum entries"),
    ("format", "Format"),
    ("pattern", "Pattern"),
];

/// One line of Markdown for each rule of `schema` itself, without those of its fields and elements.
pub(super) fn rules_of(schema: &Value) -> Vec<String> {
    let mut rules = Vec::new();
    if schema["enum"].is_array() {
        let values = Vec::from_iter(list(&schema["enum"]).iter().map(|value| code(&text_of(value))));
        rules.push(format!("One of: {}", values.join(", ")));
    }
    let minimum = ("minimum", if schema["exclusiveMinimum"] == true { "Greater than" } else { "Minimum" });
    let maximum = ("maximum", if schema["exclusiveMaximum"] == true { "Less than" } else { "Maximum" });
    for (keyword, label) in [minimum, maximum].into_iter().chain(LABELS) {
        rules.extend(schema.get(keyword).map(|value| format!("{label}: {}", unquoted(value))));
    }
    for (keyword, amount) in [("oneOf", "exactly one"), ("anyOf", "at least one"), ("allOf", "all")] {
        // An integer-or-string repeats its two types in such a keyword.
        if schema[keyword].is_array() && schema[INT_OR_STRING] != true {
            let choices = Vec::from_iter(list(&schema[keyword]).iter().map(choice));
            rules.push(format!("Must have {amount} of: {}", choices.join("; ")));
        }
    }
    rules.extend(schema.get("not").map(|other| format!("Must not have: {}", choice(other))));
    for rule in list(&schema[CEL_RULES]) {
        let message = rule["message"].as_str().map(|message| format!(" ({})", prose(message)));
        rules.push(format!("Rule: {}{}", unquoted(&rule["rule"]), message.unwrap_or_default()));
    }
    if schema[LIST_TYPE] == "map" {
        rules.push(format!("Keyed by: {}", names(&schema[LIST_KEYS], ", ")));
    }
    let flags = [
        (schema[LIST_TYPE] == "set", "Items are unique"),
        (schema["nullable"] == true, "May be null"),
        (schema[EMBEDDED] == true, "A Kubernetes object"),
        (keeps_unknown(schema), "Unknown fields are kept"),
    ];
    rules.extend(flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, text)| text.to_owned()));
    rules
}

/// An alternative of `oneOf` or the like. Most only name the fields that must be set.
fn choice(schema: &Value) -> String {
    match schema["required"].is_array() && fields(schema).count() == 1 {
        true => names(&schema["required"], " and "),
        false => code(&schema.to_string()),
    }
}

pub(super) fn names(names: &Value, separator: &str) -> String {
    Vec::from_iter(list(names).iter().map(unquoted)).join(separator)
}

/// `value` as code, and without quotes if it is a string.
pub(super) fn unquoted(value: &Value) -> String {
    value.as_str().map_or_else(|| code(&text_of(value)), code)
}
