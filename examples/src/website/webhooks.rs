//! Defaults, validates and converts Websites.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    CustomResourceExt,
    core::crd::{MergeError, merge_crds},
};
use remuda_webhook::{Change, Refusal, Webhooks};

use super::{api::Website, v1alpha1};

/// The operator's webhooks.
pub fn webhooks() -> Webhooks {
    Webhooks::new("website")
        .defaults(async |change: &mut Change<Website>| {
            change.object.spec.replicas.get_or_insert(1);
            Ok(())
        })
        .validate(async |change: Change<Website>| {
            Refusal::all(change.object.spec.pages.keys().map(|name| check_page_name(name)))
        })
        .convert::<v1alpha1::Website, Website>()
}

/// The CRD with both versions, which needs the webhooks.
pub fn crd_with_versions() -> Result<CustomResourceDefinition, MergeError> {
    merge_crds(vec![Website::crd(), v1alpha1::Website::crd()], "v1")
}

/// Each page is an entry of a ConfigMap, so these are the server's rules for its keys.
fn check_page_name(name: &str) -> Result<(), Refusal> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let why = if name.is_empty() || !name.bytes().all(is_allowed) {
        "a valid config key must consist of alphanumeric characters, '-', '_' or '.'"
    } else if name.len() > 253 {
        "must be no more than 253 characters"
    } else if name == "." || name.starts_with("..") {
        "must not be '.' or start with '..'"
    } else {
        return Ok(());
    };
    Err(Refusal::invalid(format!("spec.pages[{name}]"), name, why))
}
