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
use remuda_operator::{LeaderElection, Operator, Sharding, retire_version};
use remuda_webhook::{Timings, withdraw};
pub use webhooks::{crd_with_versions, webhooks};

use crate::program::{self, Printing};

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
    let (core, deployments) = (core::new(factory), apps::new(factory).deployment());
    let handler = Handler {
        secrets: factory.controller::<PartialObjectMeta<Secret>>().cache(),
        recorder: factory.recorder("website"),
    };
    api::register_website_generating_handler(
        &api::new(factory).website(),
        factory
            .apply()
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
#[command(name = "website")]
struct Args {
    /// Work only while holding this Lease, so that several replicas can run.
    #[arg(long, value_name = "NAMESPACE/NAME")]
    leader_elect: Option<LeaderElection>,
    /// Divide the Websites among all replicas that name this Lease, so that all of them work.
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "leader_elect")]
    shard: Option<Sharding>,
    /// Serve /metrics, /healthz and /readyz here, such as 127.0.0.1:8080, or :8080 for every interface.
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// Handle only the Websites with these labels, such as shard=a.
    #[arg(long)]
    selector: Option<Selector>,
    #[command(flatten)]
    webhooks: webhooks::Flags,
    /// Create or update the CRD first. With the webhooks it also serves v1alpha1.
    #[arg(long)]
    install_crd: bool,
    /// Clean this API version out of all Websites. Turning the webhooks off drops v1alpha1, so name that then.
    #[arg(long, value_name = "VERSION")]
    retire_version: Option<String>,
    #[command(flatten)]
    printing: Printing,
    /// For an operator that is gone: delete its webhook configurations, take its finalizers off all Websites, and exit.
    /// No teardown runs.
    #[arg(long, conflicts_with = "print_manifests")]
    remove_finalizers: bool,
    /// Print the CRD, and do nothing else.
    #[arg(long, exclusive = true)]
    print_crd: bool,
}

/// Runs until SIGTERM or Ctrl-C.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let words: Vec<OsString> = args.into_iter().collect();
    crate::run(serve(Args::parse_from(&words), &words)).await
}

async fn serve(args: Args, words: &[OsString]) -> anyhow::Result<()> {
    if args.print_crd {
        print!("{}", serde_saphyr::to_string(&Website::crd())?);
        return Ok(());
    }
    let factory = args.printing.factory(builder(args.selector.unwrap_or_default())?).await?;
    register(&factory);
    if args.remove_finalizers {
        withdraw(factory.rest(), webhooks::NAME, Timings::default()).await?;
        println!("removed the finalizers of {} Websites", factory.remove_finalizers().await?);
        return Ok(());
    }
    let shutdown = shutdown_signal();
    if let Some(version) = &args.retire_version {
        retire_version(&factory, Website::crd_name(), version);
    }
    let (operator, crd) = match args.webhooks.server() {
        Some(server) => (Operator::new(&factory).webhooks(server), crd_with_versions()?),
        None => (Operator::new(&factory), Website::crd()),
    };
    let operator = operator
        .crds(args.install_crd.then(|| crd.clone()))
        .leader_election(args.leader_elect)
        .sharding(args.shard)
        .listen(args.listen.as_deref())?;
    if let Some(deploy) = args.printing.deploy(words) {
        return program::print(&operator.manifests(&deploy.crds([crd]))?);
    }
    Ok(operator.run(shutdown).await?)
}
