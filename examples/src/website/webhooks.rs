//! Defaults, validates and converts Websites.

use clap::ArgGroup;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    CustomResourceExt,
    core::crd::{MergeError, merge_crds},
};
use remuda_webhook::{Certificates, Change, Endpoint, Refusal, WebhookServer, Webhooks};

use super::{api::Website, v1alpha1};

pub(super) const NAME: &str = "website";

/// The operator's webhooks.
pub fn webhooks() -> Webhooks {
    Webhooks::new(NAME)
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

/// The flags that turn the webhooks on.
#[derive(clap::Args)]
#[command(group(ArgGroup::new("endpoint").requires("webhook_listen")))]
pub(super) struct Flags {
    /// Serve the webhooks here, such as 127.0.0.1:9443, or :9443 for every interface.
    #[arg(long, value_name = "HOST:PORT", requires_all = ["webhook_secret", "endpoint"])]
    webhook_listen: Option<String>,
    /// Keep the webhooks' certificates in this Secret.
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = Certificates::secret, requires = "webhook_listen")]
    webhook_secret: Option<Certificates>,
    /// Have the API server call the webhooks through this Service. The default port is 443.
    #[arg(long, value_name = "NAMESPACE/NAME[:PORT]", value_parser = Endpoint::service, group = "endpoint")]
    webhook_service: Option<Endpoint>,
    /// Have the API server call the webhooks at this https URL.
    #[arg(long, value_name = "URL", value_parser = Endpoint::url, group = "endpoint")]
    webhook_url: Option<Endpoint>,
}

impl Flags {
    pub fn server(self) -> Option<WebhookServer> {
        let endpoint = self.webhook_service.or(self.webhook_url)?;
        Some(WebhookServer::new(webhooks(), endpoint, self.webhook_secret?).listen(&self.webhook_listen?))
    }
}
