//! Reads the `caBundle`s of a live webhook configuration or CRD, and compares the object with its desired state. No I/O.

use std::collections::{BTreeSet, HashSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use remuda_operator::__private::LiveObject;
use serde_json::{Value, json};

use crate::certificates::Certificate;

fn webhooks(live: &LiveObject) -> &[Value] {
    match live.json.pointer("/spec/conversion/webhook") {
        Some(only) => std::slice::from_ref(only),
        None => live.json["webhooks"].as_array().map_or(&[], Vec::as_slice),
    }
}

/// The CAs in each `caBundle`.
pub(super) fn bundles(live: &LiveObject) -> impl Iterator<Item = BTreeSet<Certificate>> {
    webhooks(live).iter().map(|webhook| {
        let pem = BASE64_STANDARD.decode(webhook["clientConfig"]["caBundle"].as_str().unwrap_or_default());
        Certificate::all_in(&pem.unwrap_or_default()).into_iter().flatten().collect()
    })
}

/// The patch that changes each `caBundle`, and nothing else.
pub(super) fn bundle_patch(live: &LiveObject, pem: &[u8]) -> Value {
    let config = json!({"caBundle": BASE64_STANDARD.encode(pem)});
    if live.is_crd() {
        return json!({"spec": {"conversion": {"webhook": {"clientConfig": config}}}});
    }
    let each = webhooks(live).iter().map(|webhook| json!({"name": webhook["name"], "clientConfig": config}));
    json!({"webhooks": each.collect::<Value>()})
}

/// Whether `live` has every field of `desired`. It may have more, such as the API server's defaults.
pub(super) fn contains(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Object(fields)) => fields.iter().all(|(field, desired)| match &**field {
            "namespaceSelector" | "objectSelector" => has_terms(&live[field], desired),
            _ => contains(&live[field], desired),
        }),
        (Value::Array(live), Value::Array(desired)) => {
            live.len() == desired.len()
                && live.iter().zip(desired).all(|(live, desired)| contains(live, desired))
        }
        _ => live == desired,
    }
}

/// Whether a selector has exactly the desired terms for the desired label keys. Terms for other keys are ignored,
/// because platforms such as AKS add them. A key that a new release drops is still removed, because a replica
/// writes its whole configuration when it starts.
fn has_terms(live: &Value, desired: &Value) -> bool {
    let wanted: HashSet<_> = terms(desired).collect();
    let is_desired = |key: &str| wanted.iter().any(|(desired, _)| *desired == key);
    terms(live).filter(|(key, _)| is_desired(key)).collect::<HashSet<_>>() == wanted
}

/// The value of each label and each expression of a selector, with its key.
fn terms(selector: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let expressions = selector["matchExpressions"].as_array().into_iter().flatten();
    let expressions = expressions.map(|term| (term["key"].as_str().unwrap_or_default(), term));
    labels.map(|(key, value)| (key.as_str(), value)).chain(expressions)
}
