//! A webhook configuration, or a CRD with conversion, as the cluster has it.

use std::collections::{BTreeSet, HashSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::api::{Patch, PatchParams};
use remuda_rest::{Error as ClientError, Key, ResourceType, Rest};
use serde_json::{Value, json};

use crate::{Error, certificates::Certificate};

pub(super) struct Live {
    pub resource: ResourceType,
    pub key: Key,
    pub object: Value,
}

impl Live {
    pub async fn read(rest: &Rest, resource: ResourceType, key: Key) -> Result<Option<Self>, Error> {
        let Some(raw) = rest.get_opt(&resource, &key).await? else { return Ok(None) };
        let undecodable =
            |error: remuda_rest::DecodeError| ClientError::new(format_args!("read {key}"), error.into());
        let object = raw.decode().map_err(undecodable)?;
        Ok(Some(Self { resource, key, object }))
    }

    pub fn is_crd(&self) -> bool {
        self.resource.api().kind == "CustomResourceDefinition"
    }

    pub fn needs_conversion(&self) -> bool {
        !self.object["spec"]["versions"][1].is_null()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.object["metadata"]["annotations"][name].as_str()
    }

    pub fn version(&self) -> &Value {
        &self.object["metadata"]["resourceVersion"]
    }

    fn webhooks(&self) -> &[Value] {
        match self.object.pointer("/spec/conversion/webhook") {
            Some(only) => std::slice::from_ref(only),
            None => self.object["webhooks"].as_array().map_or(&[], Vec::as_slice),
        }
    }

    /// The CAs in each `caBundle`.
    pub fn bundles(&self) -> impl Iterator<Item = BTreeSet<Certificate>> {
        self.webhooks().iter().map(|webhook| {
            let pem =
                BASE64_STANDARD.decode(webhook["clientConfig"]["caBundle"].as_str().unwrap_or_default());
            Certificate::all_in(&pem.unwrap_or_default()).into_iter().flatten().collect()
        })
    }

    /// Changes each `caBundle`, and nothing else.
    pub async fn set_bundle(&self, rest: &Rest, bundle: &str) -> Result<(), Error> {
        let config = json!({"caBundle": bundle});
        if self.is_crd() {
            return self
                .patch(rest, json!({"spec": {"conversion": {"webhook": {"clientConfig": config}}}}))
                .await;
        }
        let each =
            self.webhooks().iter().map(|webhook| json!({"name": webhook["name"], "clientConfig": config}));
        self.patch(rest, json!({"webhooks": each.collect::<Value>()})).await
    }

    pub async fn annotate(&self, rest: &Rest, name: &str, value: Option<&str>) -> Result<(), Error> {
        self.patch(rest, json!({"metadata": {"annotations": {name: value}}})).await
    }

    /// Conflicts if the object has changed since it was read.
    pub async fn patch(&self, rest: &Rest, mut patch: Value) -> Result<(), Error> {
        patch["metadata"]["resourceVersion"] = self.version().clone();
        let patch = if self.is_crd() { Patch::Merge(patch) } else { Patch::Strategic(patch) };
        let params =
            PatchParams { field_manager: Some("remuda-webhook".to_owned()), ..PatchParams::default() };
        rest.patch(&self.resource, &self.key, None, &patch, &params).await?;
        Ok(())
    }

    /// Whether it has all that `desired` says.
    pub fn has(&self, desired: &Value) -> bool {
        has(&self.object, desired)
    }
}

fn has(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Object(fields)) => fields.iter().all(|(field, desired)| match &**field {
            "namespaceSelector" | "objectSelector" => has_terms(&live[field], desired),
            _ => has(&live[field], desired),
        }),
        (Value::Array(live), Value::Array(desired)) => {
            live.len() == desired.len() && live.iter().zip(desired).all(|(live, desired)| has(live, desired))
        }
        _ => live == desired,
    }
}

/// Whether a selector has exactly the desired terms for the keys that those name. Apply leaves the terms for other keys, which
/// platforms such as AKS add. A key that we no longer desire comes with another revision, so apply gets to remove it.
fn has_terms(live: &Value, desired: &Value) -> bool {
    let wanted: HashSet<_> = terms(desired).collect();
    let is_ours = |key: &str| wanted.iter().any(|(ours, _)| *ours == key);
    terms(live).filter(|(key, _)| is_ours(key)).collect::<HashSet<_>>() == wanted
}

/// The value of each label and each expression of a selector, with its key.
fn terms(selector: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let expressions = selector["matchExpressions"].as_array().into_iter().flatten();
    let expressions = expressions.map(|term| (term["key"].as_str().unwrap_or_default(), term));
    labels.map(|(key, value)| (key.as_str(), value)).chain(expressions)
}
