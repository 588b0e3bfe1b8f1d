//! When apply adopts an object, reconstructs the manifest that the previous tool, such as Helm or kubectl, applied.
//! That manifest serves as the last-applied record, so fields that only the old manifest had are removed.

use kube::core::GroupVersionKind;
use serde_json::{Value, json};

use super::undesired::{Retain, filter_undesired};
use crate::{
    diff::{Managers, Path},
    format::record,
    json::{self, Object},
    kind::{GroupKind, STATEFUL_SET},
    other_tools::{
        keep_marks,
        managers::{MANIFEST_ANNOTATIONS, STORE_MANIFEST},
    },
};

/// `None` if no known tool has applied the object.
pub(crate) fn previous_record(kind: GroupKind<'_>, live: &Value) -> Option<Value> {
    let managers = Managers::of(live, "").adopting(kind);
    let (appliers, others): (Vec<_>, Vec<_>) = managers.0.iter().partition(|manager| manager.tool.is_some());
    // Prefer a manifest stored in an annotation, because `managedFields` also credits a tool with defaults.
    let is_current =
        appliers.is_empty() || appliers.iter().any(|manager| STORE_MANIFEST.contains(&manager.name));
    let mut manifest = is_current.then(|| stored_manifest(live)).flatten().or_else(|| {
        let [held, shared] =
            [appliers, others].map(|all| all.iter().map(|manager| manager.fields).collect::<Vec<_>>());
        held_part(live, &held, &shared)
    })?;
    if kind == STATEFUL_SET {
        // Removing `replicas` would scale down to the default of 1, which can delete PVCs.
        json::edit(&mut manifest, &["spec"], |spec| spec.remove("replicas"));
    }
    // Finalizers, owner references and keep marks must survive adoption even if the new manifest lacks them.
    json::edit(&mut manifest, &["metadata"], |meta| {
        meta.retain(|field, _| matches!(&**field, "labels" | "annotations"));
        for marks in meta.values_mut().filter_map(Value::as_object_mut) {
            marks.retain(|key, _| !keep_marks::is_key(key));
        }
    });
    Some(record::of(kind, &manifest))
}

fn stored_manifest(live: &Value) -> Option<Value> {
    let text = MANIFEST_ANNOTATIONS.iter().find_map(|key| json::annotation(live, key))?;
    // Controllers copy annotations to the objects that they make, so the manifest may describe another object.
    let is_its_own = |manifest: &Value| json::meta(manifest, "name") == json::meta(live, "name");
    serde_json::from_str(text).ok().filter(is_its_own)
}

/// The part of `live` that one of the field sets in `held` owns, and none in `shared`. The sets are `fieldsV1` values.
fn held_part(live: &Value, held: &[&Value], shared: &[&Value]) -> Option<Value> {
    let is_whole = |fields: &&Value| fields.as_object().is_some_and(Object::is_empty);
    if held.is_empty() || held.iter().all(is_whole) {
        return (!held.is_empty() && shared.is_empty()).then(|| live.clone());
    }
    match live {
        Value::Object(fields) => {
            let parts = fields.iter().filter_map(|(name, value)| {
                // After a server-side apply of a Secret, `managedFields` names `stringData` where the object has
                // `data`.
                let matches = |key: &str| {
                    key.strip_prefix("f:")
                        .is_some_and(|key| key == name || (key, &**name) == ("stringData", "data"))
                };
                Some((name.clone(), held_part(value, &inside(held, matches), &inside(shared, matches))?))
            });
            Some(Value::Object(parts.collect())).filter(|part| *part != json!({}))
        }
        Value::Array(items) => {
            let parts = items.iter().filter_map(|item| {
                let matches = |key: &str| item_key(key, item).is_some();
                let mut part = held_part(item, &inside(held, matches), &inside(shared, matches))?;
                // Add the item's key, which is left out above if another writer also owns it.
                let mut keys = held.iter().filter_map(|fields| fields.as_object()).flat_map(Object::keys);
                json_patch::merge(&mut part, &keys.find_map(|key| item_key(key, item))?);
                Some(part)
            });
            Some(parts.collect()).filter(|part| !json::is_empty(part))
        }
        _ => None,
    }
}

/// The parts of the field sets that describe the field or item whose key `matches`.
fn inside<'a>(sets: &[&'a Value], matches: impl Fn(&str) -> bool) -> Vec<&'a Value> {
    let entries = sets.iter().flat_map(|fields| json::fields(fields));
    entries.filter(|(key, _)| matches(key)).map(|(_, inner)| inner).collect()
}

/// Parses a `fieldsV1` key such as `k:{"name":"app"}`. `None` if it names another item than `item`.
fn item_key(key: &str, item: &Value) -> Option<Value> {
    let named: Value = serde_json::from_str(key.strip_prefix("k:").or(key.strip_prefix("v:"))?).ok()?;
    let fits = match &named {
        Value::Object(fields) => fields.iter().all(|(name, value)| item[name] == *value),
        value => value == item,
    };
    fits.then_some(named)
}

/// Adds an empty map to `desired` wherever a recorded map is no longer desired and another writer has a field in it.
/// The merge then removes only the previous tool's fields from that map, and not the whole map.
pub(crate) fn protect_shared_maps(
    gvk: &GroupVersionKind,
    record: &Value,
    desired: &Value,
    managers: &Managers<'_>,
) -> Value {
    let mut protected = desired.clone();
    filter_undesired(gvk, &Path::of(&[]), &mut record.clone(), desired, &mut |path, recorded| {
        if !recorded.is_object() || path.is_item() || !managers.is_foreign(path) {
            return Retain::Keep;
        }
        path.set(&mut protected, Some(json!({})));
        Retain::EachPart
    });
    protected
}
