//! Where `remuda-webhook` joins an operator, so that this crate needs none of its libraries.

use std::sync::Arc;

use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use prometheus_client::registry::Registry;
use remuda_generic::CacheError;
use remuda_rest::Rest;

use crate::{Error, install_crds};

#[diagnostic::on_unimplemented(note = "pass a `remuda_webhook::WebhookServer`")]
pub trait ServesWebhooks: Send + Sync + 'static {
    fn register_metrics(&self, registry: &mut Registry);

    /// Whether a list may need this process in order to be answered.
    fn converts(&self) -> bool;

    /// Serves the webhooks, installs `crds`, and registers the webhooks.
    fn start<'a>(
        &'a self,
        rest: &'a Rest,
        crds: Vec<CustomResourceDefinition>,
        lease_namespace: Option<String>,
    ) -> BoxFuture<'a, Result<(), Error>>;

    /// Waits until requests should have moved to other replicas. It ends at once unless `start` has succeeded.
    fn linger(&self) -> BoxFuture<'_, ()>;

    /// Stops listening, and answers the requests that have arrived.
    fn stop(&self) -> BoxFuture<'_, ()>;
}

/// An operator's webhooks, if it has any.
#[derive(Clone, Default)]
pub(crate) struct Hosted(Option<Arc<dyn ServesWebhooks>>);

impl Hosted {
    pub fn new(server: impl ServesWebhooks) -> Self {
        Self(Some(Arc::new(server)))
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
        lease_namespace: Option<String>,
    ) -> Result<(), Error> {
        match &self.0 {
            Some(server) => server.start(rest, crds, lease_namespace).await,
            None => install_crds(rest, crds).await,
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
