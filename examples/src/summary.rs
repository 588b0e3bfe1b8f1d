//! Keeps a ConfigMap `<name>-summary` beside each Deployment that is labelled `example.com/summary=true`.

use std::{ffi::OsString, process::ExitCode, sync::Arc};

use clap::Parser;
use remuda_apps_v1::{
    self as apps, Deployment,
    generic::{
        FactoryBuilder, SelectorError,
        apply::{HASH_LABEL, name},
        register_children_handler,
    },
    prelude::*,
};
use remuda_core_v1::{self as core, ConfigMap};
use remuda_operator::{CommandLine, Operator, Setup};

use crate::program::announce_readiness;

/// The label that asks for a summary.
pub const LABEL: &str = "example.com/summary";

const SUFFIX: &str = "-summary";
const LONGEST_NAME: usize = 253;

/// A factory that caches only the ConfigMaps which some handler generated.
pub fn builder() -> Result<FactoryBuilder, SelectorError> {
    let generated = Selector::everything().exists(HASH_LABEL)?;
    Ok(SharedControllerFactory::builder().kind::<ConfigMap>(KindOptions::new().labels(generated)))
}

/// Adds the controller to `factory`.
pub fn register(factory: &SharedControllerFactory) {
    register_children_handler(
        &apps::new(factory).deployment(),
        factory.apply().with_cache_types(&core::new(factory).config_map()),
        "summary",
        async |deployment: Arc<Deployment>| Ok(children_of(&deployment)),
        GeneratingHandlerOptions::default(),
    );
}

fn children_of(deployment: &Deployment) -> ObjectSet {
    match deployment.labels().get(LABEL).map(String::as_str) {
        Some("true") => ObjectSet::new().with(&summary_of(deployment)),
        _ => ObjectSet::new(),
    }
}

fn summary_of(deployment: &Deployment) -> ConfigMap {
    let spec = deployment.spec.as_ref();
    let containers =
        spec.and_then(|spec| spec.template.spec.as_ref()).into_iter().flat_map(|pod| &pod.containers);
    let images: Vec<&str> = containers.filter_map(|container| container.image.as_deref()).collect();
    let replicas = spec.and_then(|spec| spec.replicas).unwrap_or(1);
    ConfigMap {
        metadata: ObjectMeta { name: Some(summary_name(&deployment.name_any())), ..ObjectMeta::default() },
        data: Some([("replicas".into(), replicas.to_string()), ("images".into(), images.join(","))].into()),
        ..ConfigMap::default()
    }
}

/// A name that is too long is cut, and gets a digest so that it stays its own.
pub fn summary_name(deployment: &str) -> String {
    if deployment.len() + SUFFIX.len() <= LONGEST_NAME {
        return format!("{deployment}{SUFFIX}");
    }
    let end = format!("-{}{SUFFIX}", name::hex(deployment, 16));
    let start = &deployment[..deployment.floor_char_boundary(LONGEST_NAME - end.len())];
    format!("{}{end}", start.trim_end_matches(['.', '-']))
}

/// Keeps a ConfigMap NAME-summary beside each Deployment labelled example.com/summary=true, in the cluster of the
/// current kubeconfig.
#[derive(Parser)]
#[command(name = "summary", version)]
struct Args {
    /// Work only in this namespace. May be given several times.
    #[arg(long, conflicts_with = "namespace_labels")]
    namespace: Vec<String>,
    /// Work only in the namespaces that have these labels, such as tenant=true, as they come and go.
    #[arg(long, value_name = "SELECTOR")]
    namespace_labels: Option<Selector>,
}

/// Runs until SIGTERM or Ctrl-C, and prints `ready` once its caches are full, also as a standby.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let set_up = async |args: Args, setup: &mut Setup| {
        let scope = args.namespace_labels.into_iter().fold(KindOptions::new(), KindOptions::namespace_labels);
        let scope = if args.namespace.is_empty() { scope } else { scope.namespaces(args.namespace) };
        let factory = setup.factory(builder()?.defaults(scope)).await?;
        register(&factory);
        announce_readiness(&factory);
        Ok(Operator::new(&factory))
    };
    CommandLine::new(args).run(set_up).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_cut_only_when_it_must_be() {
        let fits = "a".repeat(245);
        assert_eq!(summary_name(&fits), format!("{fits}-summary"));
        let [first, second] =
            ["x", "y"].map(|end| summary_name(&format!("{}.{}{end}", "a".repeat(227), "b".repeat(24))));
        assert!(first != second && first.len() <= LONGEST_NAME && !first.contains(".-"), "{first}");
    }
}
