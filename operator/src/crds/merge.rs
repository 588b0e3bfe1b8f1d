//! Combines a program's CRD with the cluster's, which may come from an older or a newer program.
//!
//! A version that lacks nothing of the cluster's is installed as it is. One that lacks something may be the older, so
//! it only adds and widens: both programs' objects must stay valid.

use kube::core::Version;
use serde_json::{Map, Value};

use super::conversion::has_webhook;

const SCHEMA: &str = "openAPIV3Schema";
const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
/// The keywords whose value is the schema of each element.
const ELEMENTS: [&str; 2] = ["items", "additionalProperties"];

/// The versions, subresources, fields and enum values that the CRD `theirs` has and `ours` lacks.
pub(super) fn lacking(ours: &Value, theirs: &Value) -> Vec<String> {
    let in_use = versions(theirs).iter().filter(|version| is_in_use(version, theirs));
    in_use.flat_map(|version| lacking_in_version(find(versions(ours), version), version)).collect()
}

/// Adds to the CRD `desired` what it would drop from `live`, and names those things.
pub(super) fn keep(desired: &mut Value, live: &Value) -> Vec<String> {
    let mut kept = lacking(desired, live);
    let mut merged = versions(desired).to_vec();
    for (at, theirs) in versions(live).iter().enumerate().filter(|(_, version)| is_in_use(version, live)) {
        match merged.iter_mut().find(|ours| ours["name"] == theirs["name"]) {
            Some(ours) if lacking_in_version(Some(ours), theirs).is_empty() => {}
            Some(ours) => widen_version(ours, theirs),
            None => merged.insert(at.min(merged.len()), theirs.clone()),
        }
    }
    // Objects are pruned to the storage version's schema, so going back to an earlier one would drop fields.
    if let (Some(ours), Some(theirs)) = (storage(desired), storage(live)) {
        let goes_back = Version::parse(ours).generation() < Version::parse(theirs).generation();
        let chosen = if goes_back { theirs } else { ours };
        merged.iter_mut().for_each(|version| version["storage"] = (version["name"] == chosen).into());
        kept.extend(goes_back.then(|| format!("the storage version {theirs}")));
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

fn lacking_in_version(ours: Option<&Value>, theirs: &Value) -> Vec<String> {
    let name = theirs["name"].as_str().unwrap_or_default();
    let Some(ours) = ours else { return vec![format!("version {name}")] };
    let mut lacking = Vec::new();
    if theirs["served"] == true && ours["served"] != true {
        lacking.push(format!("serving {name}"));
    }
    for (subresource, _) in fields(&theirs["subresources"]) {
        if ours["subresources"][subresource].is_null() {
            lacking.push(format!("{name}/{subresource}"));
        }
    }
    lacking_in_schema(&ours["schema"][SCHEMA], &theirs["schema"][SCHEMA], name, &mut lacking);
    lacking
}

fn lacking_in_schema(ours: &Value, theirs: &Value, path: &str, lacking: &mut Vec<String>) {
    if !ours.is_object() {
        lacking.push(path.to_owned());
        return;
    }
    if keeps_unknown(theirs) && !keeps_unknown(ours) {
        lacking.push(format!("{path}.*"));
    }
    if let Some(values) = ours["enum"].as_array() {
        let missing = list(&theirs["enum"]).iter().filter(|value| !values.contains(value));
        lacking.extend(missing.map(|value| format!("{path}={value}")));
    }
    for (name, field) in fields(&theirs["properties"]) {
        lacking_in_schema(&ours["properties"][name], field, &format!("{path}.{name}"), lacking);
    }
    for keyword in ELEMENTS.into_iter().filter(|keyword| theirs[keyword].is_object()) {
        lacking_in_schema(&ours[keyword], &theirs[keyword], &format!("{path}[]"), lacking);
    }
}

fn widen_version(ours: &mut Value, theirs: &Value) {
    if theirs["served"] == true {
        ours["served"] = true.into();
    }
    widen_schema(&mut ours["schema"][SCHEMA], &theirs["schema"][SCHEMA]);
    fill(&mut ours["subresources"], &theirs["subresources"]);
    for keyword in ["additionalPrinterColumns", "selectableFields"] {
        if covers(&theirs[keyword], &ours[keyword]) {
            ours[keyword] = theirs[keyword].clone();
        }
    }
    if let Value::Object(ours) = ours {
        ours.retain(|_, value| !value.is_null());
    }
}

fn widen_schema(ours: &mut Value, theirs: &Value) {
    if ours.is_null() || !have_one_shape(ours, theirs) {
        if ours.is_null() || holds_more(theirs) {
            *ours = theirs.clone();
        }
        return;
    }
    // A program does not write a field that it lacks, or that is optional to it.
    let is_optional_there = |name: &Value| {
        name.as_str().is_some_and(|name| theirs["properties"][name].is_object())
            && !list(&theirs["required"]).contains(name)
    };
    let Value::Object(ours) = ours else { return };
    if let Some(Value::Array(required)) = ours.get_mut("required") {
        required.retain(|name| !is_optional_there(name));
    }
    for (keyword, their_value) in fields(theirs) {
        match (keyword.as_str(), ours.get_mut(keyword)) {
            ("required" | "enum", None) | ("required", Some(_)) => {}
            (_, None) => drop(ours.insert(keyword.clone(), their_value.clone())),
            ("properties", Some(properties)) => {
                fields(their_value).for_each(|(name, field)| widen_schema(&mut properties[name], field));
            }
            ("items" | "additionalProperties", Some(element)) => widen_schema(element, their_value),
            (_, Some(our_value)) => widen_keyword(keyword, our_value, their_value),
        }
    }
    if theirs["enum"].is_null() {
        ours.remove("enum");
    }
    ours.retain(|keyword, value| keyword != "required" || !list(value).is_empty());
}

/// Where neither value is the wider, ours stays.
fn widen_keyword(keyword: &str, ours: &mut Value, theirs: &Value) {
    let theirs_is_wider = match keyword {
        "maximum" | "maxLength" | "maxItems" | "maxProperties" => theirs.as_f64() > ours.as_f64(),
        "minimum" | "minLength" | "minItems" | "minProperties" => theirs.as_f64() < ours.as_f64(),
        "nullable" | KEEPS_UNKNOWN => *theirs == true,
        "enum" | "oneOf" | "anyOf" if !covers(theirs, ours) => {
            // Each is a list of alternatives.
            let missing = list(theirs).iter().filter(|alternative| !list(ours).contains(alternative));
            *ours = list(ours).iter().chain(missing).cloned().collect();
            false
        }
        "enum" | "oneOf" | "anyOf" | "allOf" | "x-kubernetes-validations" | "x-kubernetes-list-map-keys" => {
            covers(theirs, ours)
        }
        _ => false,
    };
    if theirs_is_wider {
        *ours = theirs.clone();
    }
}

/// Whether one schema can describe the values of both. A map and a struct are both objects, but cannot be mixed.
fn have_one_shape(ours: &Value, theirs: &Value) -> bool {
    let clash = |map: &Value, other: &Value| {
        map["additionalProperties"].is_object() && other["properties"].is_object()
    };
    ours.is_object() && ours["type"] == theirs["type"] && !clash(ours, theirs) && !clash(theirs, ours)
}

/// Whether values of this schema have fields or elements, or may be of several types.
fn holds_more(schema: &Value) -> bool {
    !matches!(schema["type"].as_str(), Some("string" | "integer" | "number" | "boolean"))
}

fn keeps_unknown(schema: &Value) -> bool {
    schema[KEEPS_UNKNOWN] == true || schema["additionalProperties"] == true
}

/// Gives `ours` each field of `theirs` that it has no value for, or only a part of the list.
fn fill(ours: &mut Value, theirs: &Value) {
    for (name, value) in fields(theirs) {
        if ours[name].is_null() || value.is_array() && covers(value, &ours[name]) {
            ours[name] = value.clone();
        }
    }
}

fn covers(whole: &Value, part: &Value) -> bool {
    list(part).iter().all(|item| list(whole).contains(item))
}

fn is_in_use(version: &Value, crd: &Value) -> bool {
    version["served"] == true
        || version["storage"] == true
        || list(&crd["status"]["storedVersions"]).contains(&version["name"])
}

/// The storage version, if there is exactly one, as the server demands.
fn storage(crd: &Value) -> Option<&str> {
    let mut marked = versions(crd).iter().filter(|version| version["storage"] == true);
    marked.next().filter(|_| marked.next().is_none())?["name"].as_str()
}

fn find<'a>(versions: &'a [Value], like: &Value) -> Option<&'a Value> {
    versions.iter().find(|version| version["name"] == like["name"])
}

fn versions(crd: &Value) -> &[Value] {
    list(&crd["spec"]["versions"])
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flat_map(Map::iter)
}
