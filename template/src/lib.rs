//! An operator that gives each {{ kind }} a ConfigMap.

pub mod api;
mod handler;
mod webhooks;

use kube::CustomResourceExt;
use remuda_core_v1::{self as core, prelude::*};
use remuda_operator::{LeaderElection, Operator};

use api::{{ kind }};
pub use webhooks::webhooks;

/// The name of the operator's Lease, of its webhooks, and of its sets of children.
pub const NAME: &str = "{{ project-name }}";

/// Adds the controller to `factory`.
pub fn register(factory: &SharedControllerFactory) {
    let config_maps = core::new(factory).config_map();
    let cache = config_maps.cache();
    api::register_{{ kind | snake_case }}_generating_handler(
        &factory.controller::<{{ kind }}>(),
        factory.apply().with_cache_types(&config_maps),
        api::READY,
        NAME,
        async move |parent, status| Ok((handler::children(&parent, &cache)?, status)),
        GeneratingHandlerOptions { report_readiness: true, ..Default::default() },
    );
}

/// The controller with its CRD, and a Lease in `namespace`.
pub fn operator(factory: &SharedControllerFactory, namespace: &str) -> anyhow::Result<Operator> {
    register(factory);
    let election = LeaderElection::new(namespace, NAME)?;
    Ok(Operator::new(factory).crds([{{ kind }}::crd()]).leader_election(election))
}
