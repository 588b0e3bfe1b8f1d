//! Merges the CRD that a program wants with the live CRD, which may come from an older or a newer program. No I/O.
//!
//! A desired version that has all that the live version has is installed as it is. If it lacks something, the program
//! may be the older one, so the merge only adds and widens: the objects of both programs must stay valid.

use kube::core::Version;
use serde_json::Value;

use super::{
    conversion::has_webhook,
    json::{
        ELEMENTS, KEEPS_UNKNOWN, LIST_KEYS, LIST_TYPE, SCHEMA, covers, fields, find, is_in_use,
        keeps_unknown, list, storage, versions,
    },
};

/// The versions, subresources, fields and enum values that the CRD `other` has and `crd` lacks.
pub(super) fn lacking(crd: &Value, other: &Value) -> Vec<String> {
    let in_use = versions(other).iter().filter(|version| is_in_use(version, other));
    in_use.flat_map(|version| lacking_in_version(find(versions(crd), version), version)).collect()
}

/// Adds to the CRD `desired` what it would drop from `live`, and returns the names of those things.
pub(super) fn keep(desired: &mut Value, live: &Value) -> Vec<String> {
    let mut kept = lacking(desired, live);
    let mut merged = versions(desired).to_vec();
    for (at, live_version) in
        versions(live).iter().enumerate().filter(|(_, version)| is_in_use(version, live))
    {
        match merged.iter_mut().find(|wanted| wanted["name"] == live_version["name"]) {
            Some(wanted) if lacking_in_version(Some(wanted), live_version).is_empty() => {}
            Some(wanted) => widen_version(wanted, live_version),
            None => merged.insert(at.min(merged.len()), live_version.clone()),
        }
    }
    // Objects are pruned to the storage version's schema, so going back to an earlier one would drop fields.
    if let (Some(wanted), Some(stored)) = (storage(desired), storage(live)) {
        let goes_back = Version::parse(wanted).generation() < Version::parse(stored).generation();
        let chosen = if goes_back { stored } else { wanted };
        merged.iter_mut().for_each(|version| version["storage"] = (version["name"] == chosen).into());
        kept.extend(goes_back.then(|| format!("the storage version {stored}")));
    }
    if merged.len() > 1 && has_webhook(live) && !has_webhook(desired) {
        desired["spec"]["conversion"] = live["spec"]["conversion"].clone();
        kept.push("the conversion webhook".to_owned());
    }
    if !kept.is_empty() {
        fill(&mut desired["spec"]["names"], &live["spec"]["names"]);
    }
    desired["spec"]["versions"] = merged.into();
    kept
}

/// A version that `desired` lacks, although objects of `live` may be stored in it.
pub(super) fn dropped_while_stored<'a>(desired: &Value, live: &'a Value) -> Option<&'a str> {
    let is_dropped = |name: &&Value| versions(desired).iter().all(|version| version["name"] != **name);
    list(&live["status"]["storedVersions"]).iter().find(is_dropped)?.as_str()
}

fn lacking_in_version(own: Option<&Value>, other: &Value) -> Vec<String> {
    let name = other["name"].as_str().unwrap_or_default();
    let Some(own) = own else { return vec![format!("version {name}")] };
    let mut lacking = Vec::new();
    if other["served"] == true && own["served"] != true {
        lacking.push(format!("serving {name}"));
    }
    for (subresource, _) in fields(&other["subresources"]) {
        if own["subresources"][subresource].is_null() {
            lacking.push(format!("{name}/{subresource}"));
        }
    }
    lacking_in_schema(&own["schema"][SCHEMA], &other["schema"][SCHEMA], name, &mut lacking);
    lacking
}

fn lacking_in_schema(own: &Value, other: &Value, path: &str, lacking: &mut Vec<String>) {
    if !own.is_object() {
        lacking.push(path.to_owned());
        return;
    }
    if keeps_unknown(other) && !keeps_unknown(own) {
        lacking.push(format!("{path}.*"));
    }
    if let Some(values) = own["enum"].as_array() {
        let missing = list(&other["enum"]).iter().filter(|value| !values.contains(value));
        lacking.extend(missing.map(|value| format!("{path}={value}")));
    }
    for (name, field) in fields(&other["properties"]) {
        lacking_in_schema(&own["properties"][name], field, &format!("{path}.{name}"), lacking);
    }
    for keyword in ELEMENTS.into_iter().filter(|keyword| other[keyword].is_object()) {
        lacking_in_schema(&own[keyword], &other[keyword], &format!("{path}[]"), lacking);
    }
}

fn widen_version(desired: &mut Value, live: &Value) {
    if live["served"] == true {
        desired["served"] = true.into();
    }
    widen_schema(&mut desired["schema"][SCHEMA], &live["schema"][SCHEMA]);
    fill(&mut desired["subresources"], &live["subresources"]);
    for keyword in ["additionalPrinterColumns", "selectableFields"] {
        if covers(&live[keyword], &desired[keyword]) {
            desired[keyword] = live[keyword].clone();
        }
    }
    if let Value::Object(desired) = desired {
        desired.retain(|_, value| !value.is_null());
    }
}

fn widen_schema(desired: &mut Value, live: &Value) {
    if desired.is_null() || !have_one_shape(desired, live) {
        if desired.is_null() || holds_more(live) {
            *desired = live.clone();
        }
        return;
    }
    let has_optional_key = list(&desired[LIST_KEYS]).iter().any(|key| {
        is_optional(key, &live["items"])
            && desired["items"]["properties"][key.as_str().unwrap_or_default()]["default"].is_null()
    });
    let Value::Object(desired) = desired else { return };
    // A field cannot be required if the other program treats it as optional, since that program may not write it.
    if let Some(Value::Array(required)) = desired.get_mut("required") {
        required.retain(|name| !is_optional(name, live));
    }
    // Nor can it be the key of a list, since the server demands that a key is required or has a default.
    if has_optional_key {
        desired.retain(|keyword, _| keyword != LIST_TYPE && keyword != LIST_KEYS);
    }
    for (keyword, live_value) in fields(live) {
        match (keyword.as_str(), desired.get_mut(keyword)) {
            ("required" | "enum", None) | ("required", Some(_)) => {}
            (_, None) => drop(desired.insert(keyword.clone(), live_value.clone())),
            ("properties", Some(properties)) => {
                fields(live_value).for_each(|(name, field)| widen_schema(&mut properties[name], field));
            }
            ("items" | "additionalProperties", Some(element)) => widen_schema(element, live_value),
            (_, Some(desired_value)) => widen_keyword(keyword, desired_value, live_value),
        }
    }
    if live["enum"].is_null() {
        desired.remove("enum");
    }
    desired.retain(|keyword, value| keyword != "required" || !list(value).is_empty());
}

fn is_optional(name: &Value, object: &Value) -> bool {
    name.as_str().is_some_and(|name| object["properties"][name].is_object())
        && !list(&object["required"]).contains(name)
}

/// If neither value is wider, the desired value stays.
fn widen_keyword(keyword: &str, desired: &mut Value, live: &Value) {
    let is_live_wider = match keyword {
        "maximum" | "maxLength" | "maxItems" | "maxProperties" => live.as_f64() > desired.as_f64(),
        "minimum" | "minLength" | "minItems" | "minProperties" => live.as_f64() < desired.as_f64(),
        "nullable" | KEEPS_UNKNOWN => *live == true,
        "enum" | "oneOf" | "anyOf" if !covers(live, desired) => {
            // These keywords list alternatives, so the union is wider than both.
            let missing = list(live).iter().filter(|alternative| !list(desired).contains(alternative));
            *desired = list(desired).iter().chain(missing).cloned().collect();
            false
        }
        "enum" | "oneOf" | "anyOf" | "allOf" | "x-kubernetes-validations" | "x-kubernetes-list-map-keys" => {
            covers(live, desired)
        }
        _ => false,
    };
    if is_live_wider {
        *desired = live.clone();
    }
}

/// Whether one schema can describe the values of both. A map and a struct are both objects, but cannot be mixed.
fn have_one_shape(desired: &Value, live: &Value) -> bool {
    let clash = |map: &Value, other: &Value| {
        map["additionalProperties"].is_object() && other["properties"].is_object()
    };
    desired.is_object() && desired["type"] == live["type"] && !clash(desired, live) && !clash(live, desired)
}

/// Whether values of this schema have fields or elements, or may be of several types.
fn holds_more(schema: &Value) -> bool {
    !matches!(schema["type"].as_str(), Some("string" | "integer" | "number" | "boolean"))
}

/// Copies each field of `live` that `desired` lacks, and each list of which `desired` has only a part.
fn fill(desired: &mut Value, live: &Value) {
    for (name, value) in fields(live) {
        if desired[name].is_null() || value.is_array() && covers(value, &desired[name]) {
            desired[name] = value.clone();
        }
    }
}
