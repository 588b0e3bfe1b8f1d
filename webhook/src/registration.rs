//! What the cluster must hold for the webhooks, derived from the handlers with no I/O.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::admissionregistration::v1::{
        MatchCondition, MutatingWebhook, MutatingWebhookConfiguration, RuleWithOperations, ValidatingWebhook,
        ValidatingWebhookConfiguration,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1 as crd,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement, ObjectMeta},
};
use remuda_generic::{ResourceType, Selector};
use remuda_rest::{__private::is_dns_subdomain, is_built_in_group};

use crate::{
    Certificates, Endpoint, Error, Webhooks,
    admission::{Hook, Phase},
};

/// The name and the path of the conversion webhook.
pub(crate) const CONVERT: &str = "convert";
/// No pod starts without the network and the nodes that these keep up.
const SYSTEM_NAMESPACES: [&str; 2] = ["kube-node-lease", "kube-system"];

/// What a [`WebhookServer`](crate::WebhookServer) needs and keeps in the cluster, without the `caBundle`s.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Registration {
    /// The name of both configurations.
    pub name: String,
    /// The defaulters and those that conversions need, if there are any.
    pub mutating: Option<MutatingWebhookConfiguration>,
    /// The validators and those that conversions need, if there are any.
    pub validating: Option<ValidatingWebhookConfiguration>,
    /// The names of the CRDs whose objects are converted.
    pub converted: BTreeSet<String>,
    /// The `spec.conversion` of those CRDs.
    pub conversion: crd::CustomResourceConversion,
    /// Where the API server finds the webhooks.
    pub endpoint: Endpoint,
    /// Where the certificate comes from.
    pub certificates: Certificates,
}

/// What the operator needs in order to start, and so must be able to write while no replica answers.
#[derive(Clone, Default)]
pub(crate) struct Exempt {
    pub namespaces: BTreeSet<String>,
    pub crds: BTreeSet<String>,
}

impl Registration {
    pub(crate) fn new(
        webhooks: &Webhooks,
        endpoint: &Endpoint,
        certificates: &Certificates,
        mut exempt: Exempt,
    ) -> Result<Self, Error> {
        let name = webhooks.name.clone();
        let hooks = webhooks.all_hooks(None);
        if let Some(bad) =
            hooks.iter().map(|hook| &hook.name).chain([&name]).find(|name| !is_dns_subdomain(name))
        {
            let advice = "use lower-case letters, digits, '-' and '.'";
            return Err(Error::Invalid(format!("{bad:?} cannot name a webhook; {advice}")));
        }
        let converted = webhooks.conversions.crds();
        let own = endpoint.namespace().into_iter().chain(certificates.key().and_then(|key| key.namespace()));
        exempt.namespaces.extend(own.chain(SYSTEM_NAMESPACES).map(str::to_owned));
        exempt.crds.extend(converted.iter().cloned());

        let metadata = ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() };
        let of = |phase| hooks.iter().filter(move |hook| hook.phase == phase);
        let defaulters =
            of(Phase::Default).map(|hook| Ok(mutating(hook, validating(hook, endpoint, &exempt)?)));
        let defaulters = defaulters.collect::<Result<Vec<_>, Error>>()?;
        let validators = of(Phase::Validate).map(|hook| validating(hook, endpoint, &exempt));
        let validators = validators.collect::<Result<Vec<_>, Error>>()?;
        Ok(Self {
            mutating: (!defaulters.is_empty()).then(|| MutatingWebhookConfiguration {
                metadata: metadata.clone(),
                webhooks: Some(defaulters),
            }),
            validating: (!validators.is_empty())
                .then_some(ValidatingWebhookConfiguration { metadata, webhooks: Some(validators) }),
            name,
            converted,
            conversion: conversion(endpoint),
            endpoint: endpoint.clone(),
            certificates: certificates.clone(),
        })
    }
}

fn validating(hook: &Hook, endpoint: &Endpoint, exempt: &Exempt) -> Result<ValidatingWebhook, Error> {
    let settings = &hook.settings;
    let api = settings.resource.api();
    let subresource = settings.subresource.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
    let rule = RuleWithOperations {
        api_groups: Some(vec![api.group.clone()]),
        api_versions: Some(vec![api.version.clone()]),
        resources: Some(vec![format!("{}{subresource}", api.plural)]),
        operations: Some(settings.operations.iter().map(|one| format!("{one:?}").to_uppercase()).collect()),
        scope: Some("*".to_owned()),
    };
    let mut namespaces = label_selector(&settings.namespaces)?;
    if may_lock_out(&settings.resource) {
        namespaces.match_expressions.get_or_insert_default().push(LabelSelectorRequirement {
            key: "kubernetes.io/metadata.name".to_owned(),
            operator: "NotIn".to_owned(),
            values: Some(exempt.namespaces.iter().cloned().collect()),
        });
    }
    let spares_crds = api.group == "apiextensions.k8s.io" && !exempt.crds.is_empty();
    let other_crds = MatchCondition {
        name: "not-the-operators-own".to_owned(),
        expression: format!("!(request.name in {})", serde_json::json!(exempt.crds)),
    };
    let own_condition = settings
        .condition
        .map(|expression| MatchCondition { name: "is-needed".to_owned(), expression: expression.to_owned() });
    Ok(ValidatingWebhook {
        name: hook.name.clone(),
        admission_review_versions: vec!["v1".to_owned()],
        client_config: endpoint.client_config(&hook.name),
        rules: Some(vec![rule]),
        namespace_selector: Some(namespaces),
        object_selector: Some(label_selector(&settings.objects)?),
        match_conditions: spares_crds.then_some(other_crds).or(own_condition).map(|only| vec![only]),
        match_policy: Some(if settings.is_exact { "Exact" } else { "Equivalent" }.to_owned()),
        failure_policy: Some(if settings.fails_open { "Ignore" } else { "Fail" }.to_owned()),
        side_effects: if settings.has_side_effects { "NoneOnDryRun" } else { "None" }.to_owned(),
        timeout_seconds: settings.timeout.as_secs().try_into().ok(),
    })
}

fn mutating(hook: &Hook, like: ValidatingWebhook) -> MutatingWebhook {
    MutatingWebhook {
        name: like.name,
        admission_review_versions: like.admission_review_versions,
        client_config: like.client_config,
        rules: like.rules,
        namespace_selector: like.namespace_selector,
        object_selector: like.object_selector,
        match_conditions: like.match_conditions,
        match_policy: like.match_policy,
        failure_policy: like.failure_policy,
        side_effects: like.side_effects,
        timeout_seconds: like.timeout_seconds,
        reinvocation_policy: Some(if hook.settings.is_reinvoked { "IfNeeded" } else { "Never" }.to_owned()),
    }
}

/// Whether starting a pod, or reaching it, may take a write of this kind in the pod's namespace.
fn may_lock_out(resource: &ResourceType) -> bool {
    is_built_in_group(&resource.api().group) && resource.is_namespaced() || resource.is_core("Namespace")
}

fn label_selector(selector: &Selector) -> Result<LabelSelector, Error> {
    let selector =
        kube::core::Selector::try_from(selector).map_err(|error| Error::Invalid(error.to_string()))?;
    let mut selector = LabelSelector::from(selector);
    selector.match_labels.take_if(|labels| labels.is_empty());
    selector.match_expressions.take_if(|expressions| expressions.is_empty());
    Ok(selector)
}

fn conversion(endpoint: &Endpoint) -> crd::CustomResourceConversion {
    let config = endpoint.client_config(CONVERT);
    let service = config.service.map(|service| crd::ServiceReference {
        namespace: service.namespace,
        name: service.name,
        port: service.port,
        path: service.path,
    });
    let webhook = crd::WebhookConversion {
        client_config: Some(crd::WebhookClientConfig { ca_bundle: None, service, url: config.url }),
        conversion_review_versions: vec!["v1".to_owned()],
    };
    crd::CustomResourceConversion { strategy: "Webhook".to_owned(), webhook: Some(webhook) }
}
