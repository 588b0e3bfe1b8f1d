//! Copies each ConfigMap that is labelled `example.com/copy=true` to the clusters that Secrets describe.

use std::{ffi::OsString, process::ExitCode, sync::Arc};

use clap::Parser;
use remuda_core_v1::{
    self as core, ConfigMap,
    generic::{SelectorError, apply::HASH_LABEL, register_children_handler},
    prelude::*,
};
use remuda_operator::{Cluster, Clusters, CommandLine, Operator, Setup};

/// The label that asks for copies.
pub const LABEL: &str = "example.com/copy";
/// The label of the Secrets that hold a kubeconfig.
pub const CLUSTER_LABEL: &str = "example.com/cluster";

/// The clusters that the Secrets in `namespace` describe. Of their ConfigMaps, only generated ones are cached.
pub fn clusters(namespace: &str, former_homes: Vec<String>) -> Result<Clusters, SelectorError> {
    let generated = KindOptions::new().labels(Selector::everything().exists(HASH_LABEL)?);
    Ok(Clusters::new("copier", move |cluster| register(cluster, former_homes.clone()))
        .secrets(namespace, Selector::everything().equal(CLUSTER_LABEL, "true")?)
        .factories(move || SharedControllerFactory::builder().kind::<ConfigMap>(generated.clone()))
        .parents::<ConfigMap>())
}

async fn register(cluster: Cluster, former_homes: Vec<String>) -> Result<(), HandlerError> {
    let sources = cluster.parents::<ConfigMap>()?;
    let target = core::new(cluster.factory());
    let apply =
        cluster.factory().apply().with_cache_types(&target.config_map()).with_former_homes(former_homes);
    let namespaces = target.namespace().cache();
    // The sources are not selected by their cache, since one that left it would keep its copies.
    let copies = async move |source: Arc<ConfigMap>| {
        let is_wanted = source.labels().get(LABEL).is_some_and(|value| value == "true");
        if !is_wanted || cluster.is_home_of(&*source).await? {
            return Ok(ObjectSet::new());
        }
        // This read makes the source run again when the namespace appears.
        let namespace = source.namespace().unwrap_or_default();
        if namespaces.get_metadata(&namespace)?.is_none_or(|found| found.deletion_timestamp.is_some()) {
            tracing::warn!("the copy waits until the cluster has the namespace {namespace}");
            return Ok(ObjectSet::new());
        }
        Ok(ObjectSet::new().with(&copy_of(&source)))
    };
    register_children_handler(&sources, apply, "copy", copies, GeneratingHandlerOptions::default());
    Ok(())
}

/// A copy has none of the source's labels, so it is never copied in turn.
fn copy_of(source: &ConfigMap) -> ConfigMap {
    ConfigMap {
        metadata: ObjectMeta { name: Some(source.name_any()), ..ObjectMeta::default() },
        data: source.data.clone(),
        binary_data: source.binary_data.clone(),
        ..ConfigMap::default()
    }
}

/// Copies each ConfigMap labelled example.com/copy=true from the cluster of the current kubeconfig to the same
/// namespace in each cluster that a Secret labelled example.com/cluster=true describes under its key "kubeconfig".
#[derive(Parser)]
#[command(name = "copier", version)]
struct Args {
    /// The namespace of the Secrets. Whoever may write a Secret there gets every labelled ConfigMap.
    #[arg(long, value_name = "NAMESPACE", default_value = "default")]
    secrets_namespace: String,
    /// Take over the copies whose annotation objectset.rio.cattle.io/home is this, after that cluster was restored into this one.
    #[arg(long, value_name = "HOME")]
    former_home: Vec<String>,
}

/// Runs until SIGTERM or Ctrl-C, and prints `ready` once its cache of ConfigMaps is full, also as a standby.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let set_up = async |args: Args, setup: &mut Setup| {
        let factory = setup.factory(SharedControllerFactory::builder()).await?;
        crate::program::announce_readiness(&factory);
        Ok(Operator::new(&factory).clusters(clusters(&args.secrets_namespace, args.former_home)?))
    };
    CommandLine::new(args).run(set_up).await
}
