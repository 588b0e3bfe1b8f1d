//! Reads and patches the objects that register webhooks. `remuda-webhook` maintains them with this, and `withdraw`
//! deletes them.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::api::{Patch, PatchParams};
use remuda_rest::{Error as ClientError, Key, ResourceType, Rest};
use serde_json::{Value, json};

use super::role::decode;

/// The annotation with the digest of a release's webhook settings. It marks the objects that Remuda registered.
pub const REVISION: &str = "remuda-webhook/revision";

pub fn configurations_named(name: &str) -> Vec<(ResourceType, Key)> {
    vec![
        (ResourceType::of::<MutatingWebhookConfiguration>(), Key::cluster(name)),
        (ResourceType::of::<ValidatingWebhookConfiguration>(), Key::cluster(name)),
    ]
}

/// A webhook configuration or a CRD, as the API server returned it.
pub struct LiveObject {
    pub resource: ResourceType,
    pub key: Key,
    pub json: Value,
}

impl LiveObject {
    /// Reads those of `objects` that exist. It leaves out a configuration without a revision, which somebody else made
    /// and apply refuses to adopt, and a CRD with one version, which needs no conversion.
    pub async fn read_all(rest: &Rest, objects: Vec<(ResourceType, Key)>) -> Result<Vec<Self>, ClientError> {
        let mut found = Vec::new();
        for (resource, key) in objects {
            if let Some(raw) = rest.get_opt(&resource, &key).await? {
                found.push(Self { resource, key, json: decode(&raw)? });
            }
        }
        found.retain(|object| match object.is_crd() {
            true => !object.json["spec"]["versions"][1].is_null(),
            false => object.annotation(REVISION).is_some(),
        });
        Ok(found)
    }

    pub fn is_crd(&self) -> bool {
        self.resource.api().kind == "CustomResourceDefinition"
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.json["metadata"]["annotations"][name].as_str()
    }

    pub fn version(&self) -> Option<String> {
        self.json["metadata"]["resourceVersion"].as_str().map(str::to_owned)
    }

    /// Returns the patched object. Fails with a conflict if the object has changed since it was read.
    pub async fn patch(
        &self,
        rest: &Rest,
        mut patch: Value,
        manager: Option<&str>,
    ) -> Result<Value, ClientError> {
        patch["metadata"]["resourceVersion"] = json!(self.version());
        let patch = if self.is_crd() { Patch::Merge(patch) } else { Patch::Strategic(patch) };
        let params = PatchParams { field_manager: manager.map(str::to_owned), ..PatchParams::default() };
        decode(&rest.patch(&self.resource, &self.key, None, &patch, &params).await?)
    }
}
