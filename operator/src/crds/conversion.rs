//! Keeps a CRD's conversion webhook working through an install. No I/O.
//!
//! The webhook, or only its `caBundle`, is often written by another program than the installer.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

const CLIENT: &str = "/spec/conversion/webhook/clientConfig";

pub(super) fn has_webhook(crd: &Value) -> bool {
    crd["spec"]["conversion"]["strategy"] == "Webhook"
}

/// The `spec.conversion` of a CRD without a webhook, as a merge patch.
pub(super) fn none() -> Value {
    json!({"strategy": "None", "webhook": null})
}

/// Copies the live CRD's `caBundle` into `desired`, unless `desired` has certificates of its own.
pub(super) fn keep_ca_bundle(desired: &mut Value, live: &Value) {
    let Some(bundle) = live.pointer(CLIENT).and_then(|client| client.get("caBundle")) else { return };
    if let Some(client) =
        desired.pointer_mut(CLIENT).filter(|client| !holds_certificates(&client["caBundle"]))
    {
        client["caBundle"] = bundle.clone();
    }
}

fn holds_certificates(bundle: &Value) -> bool {
    let pem = BASE64_STANDARD.decode(bundle.as_str().unwrap_or_default()).unwrap_or_default();
    String::from_utf8_lossy(&pem).contains("-----BEGIN CERTIFICATE-----")
}

/// For an install that may drop things: copies the live CRD's webhook into `desired` if that has none, and returns
/// whether the webhook must be removed afterwards. An apply cannot remove it, since the server refuses a leftover
/// `caBundle`.
///
/// A CRD with several versions keeps its webhook, unless `desired` names another strategy.
pub(super) fn carry_over(desired: &mut Value, live: &Value) -> bool {
    if !has_webhook(live) || has_webhook(desired) {
        return false;
    }
    let has_several = desired["spec"]["versions"].as_array().is_some_and(|versions| versions.len() > 1);
    let is_unwanted = !has_several || !desired["spec"]["conversion"].is_null();
    desired["spec"]["conversion"] = live["spec"]["conversion"].clone();
    is_unwanted
}
