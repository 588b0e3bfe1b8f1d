//! The reviews that an API server sends for a write, and the answers that are right.

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use kube::core::ApiResource;
use remuda_benches::protocol::MOST_REPLICAS;
use serde_json::{Value, json};

/// The replicas before each update, so that some updates scale down.
const EARLIER_REPLICAS: i64 = 4;

/// A create or an update.
pub struct Write {
    /// For the defaulter, and for the validator.
    pub reviews: [Bytes; 2],
    uid: String,
    object: Value,
    defaulted: Value,
    is_update: bool,
}

impl Write {
    /// Every other `number` is an update. `default` is a merge patch with what the defaulter must add.
    pub fn new(number: usize, api: &ApiResource, stored: &str, default: &Value) -> Result<Self> {
        let mut object: Value = serde_json::from_str(stored)?;
        object["apiVersion"] = api.api_version.as_str().into();
        object["kind"] = api.kind.as_str().into();
        let mut defaulted = object.clone();
        json_patch::merge(&mut defaulted, default);
        let is_update = number % 2 == 1;
        let old = is_update.then(|| {
            let mut old = defaulted.clone();
            old["spec"]["replicas"] = EARLIER_REPLICAS.into();
            old
        });
        let uid = format!("00000000-0000-4000-8000-{number:012}");
        let kind = json!({ "group": api.group, "version": api.version, "kind": api.kind });
        let resource = json!({ "group": api.group, "version": api.version, "resource": api.plural });
        let options = if is_update { "UpdateOptions" } else { "CreateOptions" };
        let reviews = [&object, &defaulted].map(|object| {
            let request = json!({
                "uid": uid, "kind": kind, "resource": resource, "requestKind": kind, "requestResource": resource,
                "name": object["metadata"]["name"], "namespace": object["metadata"]["namespace"],
                "operation": if is_update { "UPDATE" } else { "CREATE" },
                "userInfo": { "username": "deployer", "groups": ["deployers", "system:authenticated"] },
                "object": object, "oldObject": old, "dryRun": false,
                "options": { "apiVersion": "meta.k8s.io/v1", "kind": options },
            });
            let review =
                json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request });
            review.to_string().into()
        });
        Ok(Self { reviews, uid, object, defaulted, is_update })
    }

    pub fn check(&self, [defaulter, validator]: &[Bytes; 2]) -> Result<()> {
        let answer = self.response(defaulter)?;
        let patch = BASE64_STANDARD.decode(answer["patch"].as_str().unwrap_or_default())?;
        let patch: json_patch::Patch =
            serde_json::from_slice(&patch).with_context(|| format!("no patch in {answer}"))?;
        let mut patched = self.object.clone();
        json_patch::patch(&mut patched, &patch)?;
        ensure!(answer["allowed"] == true && patched == self.defaulted, "a wrong default: {patch}");

        let answer = self.response(validator)?;
        let replicas = self.object["spec"]["replicas"].as_i64().context("no replicas")?;
        let is_refused = replicas > MOST_REPLICAS;
        let names_the_field = answer["status"]["details"]["causes"][0]["field"] == "spec.replicas";
        let warns = answer["warnings"] == json!(["it scales down"]);
        ensure!(
            answer["allowed"] == !is_refused
                && names_the_field == is_refused
                && warns == (self.is_update && replicas < EARLIER_REPLICAS),
            "a wrong verdict on {replicas} replicas: {answer}"
        );
        Ok(())
    }

    fn response(&self, review: &[u8]) -> Result<Value> {
        let response = serde_json::from_slice::<Value>(review)?["response"].take();
        ensure!(response["uid"] == self.uid, "an answer to another request: {response}");
        Ok(response)
    }
}
