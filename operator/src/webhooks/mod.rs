//! The interface through which an operator runs the server of `remuda-webhook`, without depending on that crate or its
//! libraries.
//!
//! The code that deletes leftover webhook configurations is here too, because a release that has dropped its webhooks
//! does not link that crate.

mod live;
mod role;
mod withdraw;

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition,
};
pub use live::{LiveObject, REVISION, configurations_named};
use prometheus_client::registry::Registry;
use remuda_generic::{Key, Permission};
use remuda_rest::Rest;
pub(crate) use role::ROLE_SUFFIX;
pub use role::webhook_roles;
pub(crate) use withdraw::withdraw_leftovers;
pub use withdraw::{CONTEST_EVERY, CONTESTED, DEFAULT_OVERLAP, withdraw};

use crate::Error;
pub use crate::crds::{Reinstall, install_all};

/// What the printed manifests need to know about the webhooks.
pub struct Outline {
    /// The name of both configurations.
    pub name: String,
    /// The permissions that the webhooks need, except those on their two configurations, which have a separate role.
    pub permissions: Vec<Permission>,
    /// The address that the server listens on.
    pub address: String,
    /// The Service and its port, unless the API server calls a URL.
    pub service: Option<(Key, u16)>,
    /// The folder of the mounted certificate, if another tool issues it.
    pub folder: Option<PathBuf>,
    /// The file with the CAs of the API server's client certificate.
    pub client_ca: Option<PathBuf>,
    /// The names of the CRDs that get `conversion`.
    pub converted: BTreeSet<String>,
    pub conversion: CustomResourceConversion,
    pub linger: Duration,
}

/// A webhook server, as an operator sees it. Only `remuda_webhook::WebhookServer` implements this.
#[diagnostic::on_unimplemented(note = "pass a `remuda_webhook::WebhookServer`")]
pub trait ServesWebhooks: Send + Sync + 'static {
    fn register_metrics(&self, registry: &mut Registry);

    /// Whether the server has a conversion webhook, which the API server may call to answer a list.
    fn converts(&self) -> bool;

    /// Describes the webhooks for the manifests. Fails, as `start` would, if they do not fit each other or `crds`.
    fn outline(&self, crds: &[CustomResourceDefinition]) -> Result<Outline, Error>;

    /// Serves the webhooks, installs `crds`, and registers the webhooks.
    fn start<'a>(
        &'a self,
        rest: &'a Rest,
        crds: Vec<CustomResourceDefinition>,
        lease_namespace: Option<String>,
    ) -> BoxFuture<'a, Result<Reinstall, Error>>;

    /// Waits until requests should have moved to other replicas. It ends at once unless `start` has succeeded.
    fn linger(&self) -> BoxFuture<'_, ()>;

    /// Stops listening, and answers the requests that have arrived.
    fn stop(&self) -> BoxFuture<'_, ()>;
}
