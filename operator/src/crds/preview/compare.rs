//! Lists the differences between two CRDs, and judges which can break stored objects or existing clients. No I/O.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::change::{
    CrdBreakage::{self, *},
    CrdDifference,
};
use crate::crds::json::{
    CEL_RULES, ELEMENTS, EMBEDDED, INT_OR_STRING, KEEPS_UNKNOWN, LIST_KEYS, LIST_TYPE, SCHEMA, covers,
    element_path, field_path, fields, find, is_in_use, keeps_unknown, list, storage, text_of, versions,
};

const NULL: &Value = &Value::Null;
/// The API server keeps these fields of an object, whatever the schema says.
const IMPLICIT_FIELDS: [&str; 3] = ["apiVersion", "kind", "metadata"];
/// The webhook server keeps its own records in annotations with this prefix.
const WEBHOOK_ANNOTATIONS: &str = "remuda-webhook/";

pub(super) fn differences(old: &Value, new: &Value) -> Vec<CrdDifference> {
    let mut comparison = Comparison::default();
    comparison.metadata(&old["metadata"], &new["metadata"]);
    comparison.spec(old, new);
    comparison.found
}

#[derive(Default)]
struct Comparison {
    /// The version that is being compared.
    version: Option<String>,
    found: Vec<CrdDifference>,
}

impl Comparison {
    /// Notes a difference, unless the two values are the same. An empty `field` stands for none.
    fn note(&mut self, field: &str, setting: &str, old: &Value, new: &Value, breakage: Option<CrdBreakage>) {
        // The API server does not store a false flag or an empty list, but such a default is a value.
        let text = |value: &Value| {
            let is_empty = *value == false || value.as_array().is_some_and(Vec::is_empty);
            let is_absent =
                value.is_null() || is_empty && !["default", "example", "served"].contains(&setting);
            (!is_absent).then(|| text_of(value))
        };
        let (old, new) = (text(old), text(new));
        if old != new {
            let (version, field) = (self.version.clone(), (!field.is_empty()).then(|| field.to_owned()));
            self.found.push(CrdDifference {
                version,
                field,
                setting: setting.to_owned(),
                old,
                new,
                breakage,
            });
        }
    }

    fn metadata(&mut self, old: &Value, new: &Value) {
        for map in ["labels", "annotations"] {
            for (key, old, new) in pairs(&old[map], &new[map]) {
                if !key.starts_with(WEBHOOK_ANNOTATIONS) {
                    self.note("", &field_path(map, key), old, new, None);
                }
            }
        }
        for key in ["finalizers", "ownerReferences"] {
            self.note("", key, &old[key], &new[key], None);
        }
    }

    fn spec(&mut self, old_crd: &Value, new_crd: &Value) {
        for (key, old, new) in pairs(&old_crd["spec"], &new_crd["spec"]) {
            match key {
                "versions" => self.versions(old_crd, new_crd),
                "names" => pairs(old, new).for_each(|(name, old, new)| {
                    let is_lost = old.is_string() || !covers(new, old);
                    self.note("", &field_path(key, name), old, new, is_lost.then_some(NameRemoved));
                }),
                "conversion" if old["strategy"] != new["strategy"] => {
                    let is_lost = old["strategy"] == "Webhook" && versions(new_crd).len() > 1;
                    let breakage = is_lost.then_some(ConversionRemoved);
                    self.note("", "conversion.strategy", &old["strategy"], &new["strategy"], breakage);
                }
                "scope" => self.note("", key, old, new, Some(ScopeChanged)),
                "preserveUnknownFields" => {
                    self.note("", key, old, new, (*old == true).then_some(UnknownFieldsPruned))
                }
                _ => self.nested(key, old, new),
            }
        }
    }

    /// Notes each value in a setting that differs, by its own path.
    fn nested(&mut self, setting: &str, old: &Value, new: &Value) {
        match old.is_object() && new.is_object() {
            true => {
                pairs(old, new).for_each(|(key, old, new)| self.nested(&field_path(setting, key), old, new))
            }
            false => self.note("", setting, old, new, None),
        }
    }

    fn versions(&mut self, old_crd: &Value, new_crd: &Value) {
        self.note("", "storage version", &json!(storage(old_crd)), &json!(storage(new_crd)), None);
        self.order("order of versions", versions(old_crd), versions(new_crd));
        for (name, old, new) in named_pairs(versions(old_crd), versions(new_crd)) {
            self.version = Some(name.to_owned());
            if old.is_null() || new.is_null() {
                let breakage = (new.is_null() && is_in_use(old, old_crd)).then_some(VersionRemoved);
                self.note("", "version", &old["name"], &new["name"], breakage);
            } else {
                self.version(old, new);
            }
        }
        self.version = None;
    }

    fn version(&mut self, old_version: &Value, new_version: &Value) {
        for (key, old, new) in pairs(old_version, new_version) {
            match key {
                "storage" => {}
                "schema" => self.schema("", &old[SCHEMA], &new[SCHEMA]),
                "served" => self.note("", key, old, new, (*old == true).then_some(VersionRemoved)),
                "selectableFields" => {
                    self.note("", key, old, new, (!covers(new, old)).then_some(SelectableFieldRemoved))
                }
                "subresources" => pairs(old, new).for_each(|(name, old, new)| {
                    // Once the status is a subresource, a write to the object no longer changes it.
                    let root = &old_version["schema"][SCHEMA];
                    let had_status = root["properties"]["status"].is_object() || keeps_unknown(root);
                    let is_changed = fields(old).any(|(path, value)| new[path] != *value) || new.is_null();
                    let breakage =
                        (is_changed || name == "status" && had_status).then_some(SubresourceChanged);
                    self.note("", &field_path(key, name), old, new, breakage);
                }),
                "additionalPrinterColumns" => {
                    self.order("order of columns", list(old), list(new));
                    for (name, old, new) in named_pairs(list(old), list(new)) {
                        self.nested(&field_path("columns", name), old, new);
                    }
                }
                _ => self.nested(key, old, new),
            }
        }
    }

    /// Notes it if the entries that both lists have are in another order.
    fn order(&mut self, setting: &str, old: &[Value], new: &[Value]) {
        let shared = |own: &[Value], other: &[Value]| -> Value {
            own.iter()
                .filter(|entry| find(other, entry).is_some())
                .map(|entry| entry["name"].clone())
                .collect()
        };
        self.note("", setting, &shared(old, new), &shared(new, old), None);
    }

    fn schema(&mut self, path: &str, old_schema: &Value, new_schema: &Value) {
        let (old_type, new_type) = (type_of(old_schema), type_of(new_schema));
        if old_type != new_type {
            // The other keywords of two types cannot be compared.
            return self.note(path, "type", &old_type, &new_type, Some(TypeChanged));
        }
        for (keyword, old, new) in pairs(old_schema, new_schema) {
            match keyword {
                "properties" => pairs(old, new).for_each(|(name, old, new)| {
                    let is_whole_object = path.is_empty() || new_schema[EMBEDDED] == true;
                    let is_implicit = is_whole_object && IMPLICIT_FIELDS.contains(&name);
                    let breakage =
                        added_or_removed(old.is_null(), old_schema, new_schema).filter(|_| !is_implicit);
                    self.field(&field_path(path, name), old, new, breakage);
                }),
                _ if ELEMENTS.contains(&keyword) && (old.is_object() || new.is_object()) => {
                    let breakage = added_or_removed(!old.is_object(), old_schema, new_schema);
                    self.field(&element_path(path, keyword), old, new, breakage);
                }
                "required" => self.required(path, old, new_schema),
                CEL_RULES => self.cel_rules(path, list(old), list(new)),
                _ => self.note(path, keyword, old, new, keyword_breakage(keyword, old_schema, new_schema)),
            }
        }
    }

    /// `breakage` applies if only one of the two schemas exists.
    fn field(&mut self, path: &str, old: &Value, new: &Value, breakage: Option<CrdBreakage>) {
        match old.is_object() && new.is_object() {
            true => self.schema(path, old, new),
            false => self.note(path, "field", &type_of(old), &type_of(new), breakage),
        }
    }

    fn required(&mut self, path: &str, old: &Value, new_schema: &Value) {
        let new = &new_schema["required"];
        if covers(old, new) && covers(new, old) {
            return self.note(path, "order of required fields", old, new, None);
        }
        for name in BTreeSet::from_iter(list(old).iter().chain(list(new)).filter_map(Value::as_str)) {
            let [was, is] = [old, new].map(|names| list(names).iter().any(|listed| listed == name));
            let field = &new_schema["properties"][name];
            // The API server fills in a default before it validates. The removal of a field is noted by itself.
            let breakage = (is && field["default"].is_null()).then_some(NewlyRequired);
            if is || field.is_object() {
                self.note(&field_path(path, name), "required", &was.into(), &is.into(), breakage);
            }
        }
    }

    fn cel_rules(&mut self, path: &str, old: &[Value], new: &[Value]) {
        let is_same = |one: &Value, other: &Value| {
            one["rule"] == other["rule"]
                && (one["optionalOldSelf"] == true) == (other["optionalOldSelf"] == true)
        };
        let before = self.found.len();
        for rule in old.iter().filter(|rule| !new.iter().any(|other| is_same(rule, other))) {
            self.note(path, "CEL rule", &rule["rule"], NULL, None);
        }
        for rule in new.iter().filter(|rule| !old.contains(rule)) {
            match old.iter().find(|other| is_same(rule, other)) {
                Some(earlier) => self.note(path, "CEL rule", earlier, rule, None),
                None => self.note(path, "CEL rule", NULL, &rule["rule"], Some(RuleChanged)),
            }
        }
        if self.found.len() == before {
            self.note(path, "order of CEL rules", &json!(old), &json!(new), None);
        }
    }
}

/// What breaks if a field is added to an object's schema, or else removed from it.
fn added_or_removed(is_added: bool, old_parent: &Value, new_parent: &Value) -> Option<CrdBreakage> {
    match is_added {
        // Objects may have had any value under that name.
        true => keeps_unknown(old_parent).then_some(TypeChanged),
        false => (!keeps_unknown(new_parent)).then_some(FieldRemoved),
    }
}

/// What breaks if the two schemas differ in `keyword`.
fn keyword_breakage(keyword: &str, old_schema: &Value, new_schema: &Value) -> Option<CrdBreakage> {
    let (old, new) = (&old_schema[keyword], &new_schema[keyword]);
    let limits = |keyword: &str, absent: f64| {
        [old_schema, new_schema].map(|it| it[keyword].as_f64().unwrap_or(absent))
    };
    let differ_from = |usual: &str| old.as_str().unwrap_or(usual) != new.as_str().unwrap_or(usual);
    let is_set = !new.is_null();
    let (breakage, applies) = match keyword {
        "enum" => (EnumNarrowed, is_set && (old.is_null() || !covers(new, old))),
        "maximum" | "maxLength" | "maxItems" | "maxProperties" => {
            (BoundNarrowed, matches!(limits(keyword, f64::INFINITY), [old, new] if new < old))
        }
        "minimum" => (BoundNarrowed, matches!(limits(keyword, f64::NEG_INFINITY), [old, new] if new > old)),
        "minLength" | "minItems" | "minProperties" => {
            (BoundNarrowed, matches!(limits(keyword, 0.0), [old, new] if new > old))
        }
        // If the limit moves too, that alone decides.
        "exclusiveMaximum" | "exclusiveMinimum" => {
            let limit = if keyword == "exclusiveMaximum" { "maximum" } else { "minimum" };
            (BoundNarrowed, *new == true && old_schema[limit].as_f64() == new_schema[limit].as_f64())
        }
        "multipleOf" => {
            (BoundNarrowed, is_set && !matches!(limits(keyword, f64::NAN), [old, new] if old % new == 0.0))
        }
        "pattern" | "format" | "not" => (RuleChanged, is_set),
        "oneOf" | "anyOf" => (RuleChanged, is_set && (old.is_null() || !covers(new, old))),
        "allOf" => (RuleChanged, !covers(old, new)),
        EMBEDDED if *new == true => (RuleChanged, true),
        EMBEDDED | KEEPS_UNKNOWN | "additionalProperties" => {
            (UnknownFieldsPruned, *old == true && !keeps_unknown(new_schema))
        }
        "nullable" => (NullabilityChanged, true),
        "default" => (DefaultChanged, true),
        LIST_TYPE => (ListTypeChanged, differ_from("atomic")),
        "x-kubernetes-map-type" => (ListTypeChanged, differ_from("granular")),
        // Keys that come or go do so with the list's type, which is flagged by itself.
        LIST_KEYS => (ListTypeChanged, is_set && !old.is_null() && !(covers(old, new) && covers(new, old))),
        _ => return None,
    };
    applies.then_some(breakage)
}

/// Null if there is no schema.
fn type_of(schema: &Value) -> Value {
    match schema["type"].as_str() {
        _ if !schema.is_object() => Value::Null,
        _ if schema[INT_OR_STRING] == true => "integer or string".into(),
        name => name.unwrap_or("any").into(),
    }
}

/// Each key of either object whose values differ, with both values.
fn pairs<'a>(old: &'a Value, new: &'a Value) -> impl Iterator<Item = (&'a str, &'a Value, &'a Value)> {
    let keys: BTreeSet<_> = fields(old).chain(fields(new)).map(|(key, _)| key.as_str()).collect();
    keys.into_iter().map(|key| (key, &old[key], &new[key])).filter(|(_, old, new)| old != new)
}

/// Each name in either list, with its entry in both.
fn named_pairs<'a>(
    old: &'a [Value],
    new: &'a [Value],
) -> impl Iterator<Item = (&'a str, &'a Value, &'a Value)> {
    let name = |entry: &'a Value| entry["name"].as_str().unwrap_or_default();
    let added =
        new.iter().filter(|entry| find(old, entry).is_none()).map(move |entry| (name(entry), NULL, entry));
    old.iter().map(move |entry| (name(entry), entry, find(new, entry).unwrap_or(NULL))).chain(added)
}
