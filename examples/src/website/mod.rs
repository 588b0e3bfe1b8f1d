//! A whole operator: each Website gets a ConfigMap, a Deployment and a Service, and its pods roll when its Secret
//! changes. It may name a command, which a Job runs before it goes.

pub mod api;
mod children;
mod handler;
pub mod v1alpha1;
mod webhooks;

use std::{ffi::OsString, process::ExitCode};

use api::{AVAILABLE, Website};
pub use children::{SECRET_VERSION, child_name};
use clap::Parser;
use handler::Handler;
use k8s_openapi::api::batch::v1::Job;
use kube::{CustomResourceExt, core::PartialObjectMeta};
use remuda_apps_v1::{self as apps, Deployment, prelude::*};
use remuda_core_v1::{self as core, ConfigMap, Secret, Service};
use remuda_generic::{FactoryBuilder, SelectorError, apply::HASH_LABEL};
use remuda_operator::{CommandLine, Operator, Setup, retire_version};
use remuda_webhook::WebhookFlags;
pub use webhooks::{crd_with_versions, webhooks};

/// A factory for the Websites that `share` selects. Of the children's kinds it caches only what was generated.
pub fn builder(share: Selector) -> Result<FactoryBuilder, SelectorError> {
    let generated = KindOptions::new().labels(Selector::everything().exists(HASH_LABEL)?);
    Ok(SharedControllerFactory::builder()
        .kind::<Website>(KindOptions::new().labels(share))
        .kind::<ConfigMap>(generated.clone())
        .kind::<Deployment>(generated.clone())
        .kind::<Job>(generated.clone())
        .kind::<Service>(generated))
}

/// Adds the controller to `factory`.
pub fn register(factory: &SharedControllerFactory) {
    register_with(factory, factory.apply());
}

/// Adds the controller, which writes its children with `apply`. An injector there can change them.
pub fn register_with(factory: &SharedControllerFactory, apply: Apply) {
    let (core, deployments) = (core::new(factory), apps::new(factory).deployment());
    let handler = Handler {
        secrets: factory.controller::<PartialObjectMeta<Secret>>().cache(),
        recorder: factory.recorder("website"),
    };
    api::register_website_generating_handler(
        &api::new(factory).website(),
        apply
            .with_cache_types(&core.config_map())
            .with_cache_types(&deployments)
            .with_cache_types(&factory.controller::<Job>())
            .with_cache_types(&core.service()),
        AVAILABLE,
        "website",
        async move |website, mut status| Ok((handler.generate(&website, &mut status)?, status)),
        GeneratingHandlerOptions { report_readiness: true, ..Default::default() },
    );
}

/// Serves each Website with a Deployment, in the cluster of the current kubeconfig.
#[derive(Parser)]
#[command(name = "website", version)]
struct Args {
    /// Handle only the Websites with these labels, such as shard=a.
    #[arg(long)]
    selector: Option<Selector>,
    #[command(flatten)]
    webhooks: WebhookFlags,
    /// Create or update the CRD first. With the webhooks it also serves v1alpha1.
    #[arg(long)]
    install_crd: bool,
    /// Clean this API version out of all Websites. Turning the webhooks off drops v1alpha1, so name that then.
    #[arg(long, value_name = "VERSION")]
    retire_version: Option<String>,
}

/// Runs until SIGTERM or Ctrl-C.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    CommandLine::new(args).run(async |args, setup| Ok(set_up(args, setup).await?)).await
}

async fn set_up(args: Args, setup: &mut Setup) -> anyhow::Result<Operator> {
    let server = args.webhooks.server(webhooks(), setup)?;
    let factory = setup.factory(builder(args.selector.unwrap_or_default())?).await?;
    register(&factory);
    if let Some(version) = &args.retire_version {
        retire_version(&factory, Website::crd_name(), version);
    }
    let (operator, crd) = match server {
        Some(server) => (Operator::new(&factory).webhooks(server), crd_with_versions()?),
        None => (Operator::new(&factory), Website::crd()),
    };
    setup.add_crds([crd.clone()]);
    Ok(operator.crds(args.install_crd.then_some(crd)))
}
