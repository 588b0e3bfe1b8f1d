//! Finds the ClusterRole that the printed manifests have for an operator's webhook configurations.
//!
//! That role is separate from the operator's other roles for two reasons:
//!
//! - It owns the configurations, so the garbage collector deletes them when the operator is uninstalled.
//! - Applying the manifests of a release without webhooks leaves it in place. It then tells that release the name of the
//!   configurations, and allows it to delete them. An operator that never had webhooks has no right on any.

use k8s_openapi::{
    api::{
        authorization::v1::{SelfSubjectRulesReview, SelfSubjectRulesReviewSpec},
        rbac::v1::ClusterRole,
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Resource, api::PostParams};
use remuda_rest::{Error as ClientError, Key, RawObject, ResourceType, Rest};
use serde::de::DeserializeOwned;

/// The suffix of the role's name. Later releases look for it, so it must never change.
pub(crate) const ROLE_SUFFIX: &str = ":webhooks";

/// For each webhook role that is bound to the caller, the name of its configurations and a reference to the role. By
/// default any user may ask for their own rules.
pub async fn webhook_roles(rest: &Rest) -> Result<Vec<(String, OwnerReference)>, ClientError> {
    // The API server requires a namespace, and its response includes the cluster-wide rules.
    let spec = SelfSubjectRulesReviewSpec { namespace: Some("default".to_owned()) };
    let review = SelfSubjectRulesReview { spec, ..SelfSubjectRulesReview::default() };
    let reviews = ResourceType::of::<SelfSubjectRulesReview>();
    let review: SelfSubjectRulesReview =
        match rest.create(&reviews, &Key::cluster(""), &review, &PostParams::default()).await {
            Err(error) if error.is_forbidden() || error.is_not_served() => return Ok(Vec::new()),
            answer => decode(&answer?)?,
        };
    let rules = review.status.into_iter().flat_map(|status| status.resource_rules);
    let on_roles =
        rules.filter(|rule| is_on(rule.resources.as_deref(), "clusterroles") && rule.verbs == ["get"]);
    let names = on_roles.flat_map(|rule| rule.resource_names).flatten();

    let mut roles = Vec::new();
    for name in names.filter(|name| name.ends_with(ROLE_SUFFIX)).collect::<Vec<_>>() {
        let role: ClusterRole = match rest.get(&ResourceType::of::<ClusterRole>(), &Key::cluster(&name)).await
        {
            Err(error) if error.is_not_found() || error.is_forbidden() => continue,
            answer => decode(&answer?)?,
        };
        let mut rules = role.rules.iter().flatten();
        let rule = rules.find(|rule| is_on(rule.resources.as_deref(), "validatingwebhookconfigurations"));
        let webhooks = rule.and_then(|rule| rule.resource_names.as_ref()?.first().cloned());
        roles.extend(webhooks.zip(role.owner_ref(&())));
    }
    Ok(roles)
}

fn is_on(resources: Option<&[String]>, plural: &str) -> bool {
    resources.into_iter().flatten().any(|resource| resource == plural)
}

pub(super) fn decode<T: DeserializeOwned>(answer: &RawObject) -> Result<T, ClientError> {
    answer.decode().map_err(|error| ClientError::new("read the API server's answer", error.into()))
}
