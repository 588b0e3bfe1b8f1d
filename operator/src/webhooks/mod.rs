//! Where `remuda-webhook` joins an operator, so that this crate needs none of its libraries.
//!
//! The withdrawal of webhooks is here too, because a release that has given them up no longer links that crate.

mod role;
mod withdraw;

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition,
};
use prometheus_client::registry::Registry;
use remuda_generic::{CacheError, Key, Permission};
use remuda_rest::Rest;
pub(crate) use role::ROLE_SUFFIX;
pub use role::{WebhookRole, webhook_roles};
pub(crate) use withdraw::withdraw_leftovers;
pub use withdraw::{CONTEST_EVERY, CONTESTED, DEFAULT_OVERLAP, REVISION, configurations_named, withdraw};

use crate::Error;
pub use crate::crds::{Reinstall, install_all};

/// What the manifests must know of the webhooks.
pub struct Outline {
    /// The name of both configurations.
    pub name: String,
    /// All but the permissions on the configurations of that name, which have a role of their own.
    pub permissions: Vec<Permission>,
    /// What the server listens on.
    pub address: String,
    /// The Service and its own port, unless the API server calls a URL.
    pub service: Option<(Key, u16)>,
    /// Where somebody else keeps the certificate.
    pub folder: Option<PathBuf>,
    /// The names of the CRDs that get `conversion`.
    pub converted: BTreeSet<String>,
    pub conversion: CustomResourceConversion,
    pub linger: Duration,
}

#[diagnostic::on_unimplemented(note = "pass a `remuda_webhook::WebhookServer`")]
pub trait ServesWebhooks: Send + Sync + 'static {
    fn register_metrics(&self, registry: &mut Registry);

    /// Whether a list may need this process in order to be answered.
    fn converts(&self) -> bool;

    /// Fails as `start` would, if the webhooks do not fit each other or `crds`.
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

pub(crate) type Installer =
    fn(&Rest, Vec<CustomResourceDefinition>) -> BoxFuture<'_, Result<Reinstall, Error>>;

/// An operator's webhooks, if it has any.
#[derive(Clone, Default)]
pub(crate) struct Hosted(Option<Arc<dyn ServesWebhooks>>);

impl Hosted {
    pub fn new(server: impl ServesWebhooks) -> Self {
        Self(Some(Arc::new(server)))
    }

    pub fn outline(&self, crds: &[CustomResourceDefinition]) -> Result<Option<Outline>, Error> {
        self.0.as_ref().map(|server| server.outline(crds)).transpose()
    }

    pub fn are_served(&self) -> bool {
        self.0.is_some()
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        if let Some(server) = &self.0 {
            server.register_metrics(registry);
        }
    }

    /// A Service sends webhooks only to ready pods. So a failing cache must not take them away, and neither must a
    /// first list that may be waiting for our own conversion.
    pub fn readiness_awaits(&self, cache: &CacheError) -> bool {
        self.0
            .as_ref()
            .is_none_or(|server| !server.converts() && matches!(cache, CacheError::NotFilled { .. }))
    }

    /// All that comes before the caches.
    pub async fn install(
        &self,
        rest: &Rest,
        crds: Vec<CustomResourceDefinition>,
        installer: Installer,
        lease_namespace: Option<String>,
    ) -> Result<Reinstall, Error> {
        match &self.0 {
            Some(server) => server.start(rest, crds, lease_namespace).await,
            None => installer(rest, crds).await,
        }
    }

    pub async fn linger(&self) {
        if let Some(server) = &self.0 {
            server.linger().await;
        }
    }

    pub async fn stop(&self) {
        if let Some(server) = &self.0 {
            server.stop().await;
        }
    }
}
