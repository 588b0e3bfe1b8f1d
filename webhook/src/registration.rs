//! Builds the webhook configurations and the CRDs' conversion settings from the handlers. No I/O: `registrar` writes
//! them.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceConversion, CustomResourceDefinition,
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement},
};
use remuda_generic::{
    Permission, ResourceType, Selector,
    Verb::{Create, Get, List, Patch, Watch},
};
use remuda_rest::{__private::is_dns_subdomain, is_built_in_group};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    Certificates, Endpoint, Error, Webhooks,
    admission::{AdmissionHook, Phase},
};

/// The name and the path of the conversion webhook.
pub(crate) const CONVERT: &str = "convert";
/// A webhook must not block writes here, because no pod can start without the nodes and the network that depend on
/// them.
const SYSTEM_NAMESPACES: [&str; 2] = ["kube-node-lease", "kube-system"];

/// What a [`WebhookServer`](crate::WebhookServer) needs and keeps in the cluster, without the `caBundle`s.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Registration {
    /// The name of both configurations.
    pub name: String,
    /// The configuration for the defaulters and for the conversions' mutating webhooks, if there are any.
    pub mutating: Option<MutatingWebhookConfiguration>,
    /// The configuration for the validators and for the conversions' validating webhooks, if there are any.
    pub validating: Option<ValidatingWebhookConfiguration>,
    /// The names of the CRDs whose objects are converted.
    pub converted: BTreeSet<String>,
    /// The `spec.conversion` of those CRDs.
    pub conversion: CustomResourceConversion,
    /// Where the API server finds the webhooks.
    pub endpoint: Endpoint,
    /// Where the certificate comes from.
    pub certificates: Certificates,
}

/// The namespaces and CRDs that webhooks must skip, because the operator cannot start unless they can be written while
/// no replica answers.
#[derive(Clone, Default)]
pub(crate) struct Exemptions {
    pub namespaces: BTreeSet<String>,
    pub crds: BTreeSet<String>,
}

impl Registration {
    pub(crate) fn new(
        webhooks: &Webhooks,
        endpoint: &Endpoint,
        certificates: &Certificates,
        mut exempt: Exemptions,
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
        let service = endpoint.service_port().map(|(key, _)| key);
        let own = service.into_iter().chain(certificates.key()).filter_map(|key| key.namespace());
        exempt.namespaces.extend(own.chain(SYSTEM_NAMESPACES).map(str::to_owned));
        exempt.crds.extend(converted.iter().cloned());

        let configuration = |phase| {
            let hooks = hooks.iter().filter(|hook| hook.phase == phase);
            let entries = hooks.map(|hook| entry(hook, endpoint, &exempt)).collect::<Result<Vec<_>, _>>()?;
            Ok::<_, Error>(
                (!entries.is_empty()).then(|| json!({"metadata": {"name": name}, "webhooks": entries})),
            )
        };
        let converter =
            json!({"clientConfig": endpoint.client_config(CONVERT), "conversionReviewVersions": ["v1"]});
        Ok(Self {
            mutating: configuration(Phase::Mutating)?.map(typed).transpose()?,
            validating: configuration(Phase::Validating)?.map(typed).transpose()?,
            name,
            converted,
            conversion: typed(json!({"strategy": "Webhook", "webhook": converter}))?,
            endpoint: endpoint.clone(),
            certificates: certificates.clone(),
        })
    }

    /// The permissions that the server needs, except those on its two configurations, which have a separate role.
    pub(crate) fn permissions(&self) -> Vec<Permission> {
        let mut all = vec![
            // RBAC cannot limit a list by label, or a create, to one name.
            Permission::on::<MutatingWebhookConfiguration>([List]),
            Permission::on::<ValidatingWebhookConfiguration>([List]),
            Permission::on::<MutatingWebhookConfiguration>(self.mutating.as_ref().map(|_| Create)),
            Permission::on::<ValidatingWebhookConfiguration>(self.validating.as_ref().map(|_| Create)),
        ];
        for name in &self.converted {
            all.push(Permission::on::<CustomResourceDefinition>([Get, List, Watch, Patch]).named(name));
            // For the dry run that checks the fields which a new object brings in its annotations.
            let (plural, group) = name.split_once('.').unwrap_or_default();
            all.push(Permission::on_resource(group, plural, [Create]).in_all_namespaces());
        }
        if let Some(key) = self.certificates.key() {
            let secret = Permission::on::<Secret>([Get, List, Watch, Create, Patch]).named(key.name());
            all.push(secret.in_namespace(key.namespace().unwrap_or_default()));
        }
        all
    }
}

fn typed<T: DeserializeOwned>(json: Value) -> Result<T, Error> {
    serde_json::from_value(json).map_err(|error| Error::Invalid(error.to_string()))
}

/// One item of a configuration's `webhooks`. A validating configuration drops `reinvocationPolicy` when it is decoded.
fn entry(hook: &AdmissionHook, endpoint: &Endpoint, exempt: &Exemptions) -> Result<Value, Error> {
    let settings = &hook.settings;
    let api = settings.resource.api();
    let subresource = settings.subresource.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
    let operations: Vec<_> =
        settings.operations.iter().map(|name| format!("{name:?}").to_uppercase()).collect();
    let mut namespaces = label_selector(&settings.namespaces)?;
    if may_lock_out(&settings.resource) {
        namespaces.match_expressions.get_or_insert_default().push(LabelSelectorRequirement {
            key: "kubernetes.io/metadata.name".to_owned(),
            operator: "NotIn".to_owned(),
            values: Some(exempt.namespaces.iter().cloned().collect()),
        });
    }
    let condition = if api.group == "apiextensions.k8s.io" && !exempt.crds.is_empty() {
        Some(("not-the-operators-own", format!("!(request.name in {})", json!(exempt.crds))))
    } else {
        settings.condition.map(|expression| ("is-needed", expression.to_owned()))
    };
    Ok(json!({
        "name": hook.name,
        "admissionReviewVersions": ["v1"],
        "clientConfig": endpoint.client_config(&hook.name),
        "rules": [{
            "apiGroups": [api.group],
            "apiVersions": [api.version],
            "resources": [format!("{}{subresource}", api.plural)],
            "operations": operations,
            "scope": "*",
        }],
        "namespaceSelector": namespaces,
        "objectSelector": label_selector(&settings.objects)?,
        "matchConditions": condition.map(|(name, expression)| json!([{"name": name, "expression": expression}])),
        "matchPolicy": if settings.is_exact { "Exact" } else { "Equivalent" },
        "failurePolicy": if settings.fails_open { "Ignore" } else { "Fail" },
        "sideEffects": if settings.has_side_effects { "NoneOnDryRun" } else { "None" },
        "timeoutSeconds": settings.timeout.as_secs(),
        "reinvocationPolicy": if settings.is_reinvoked { "IfNeeded" } else { "Never" },
    }))
}

/// Whether a webhook on this kind could lock the operator out: starting or reaching its pod may need such a write in
/// its namespace.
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
