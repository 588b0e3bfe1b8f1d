//! A per-node agent for Harvester's CloudInit, Ksmtuned and NodeConfig. It keeps files under a root folder, and touches
//! nothing else: it sets nothing in the kernel and restarts no service.
//!
//! | Under the root | Holds |
//! |---|---|
//! | `oem/<filename>` | The file of each CloudInit that selects the node. |
//! | `owners/<filename>` | The name of the CloudInit that the file belongs to. |
//! | `settings/` | The settings of the Ksmtuned and the NodeConfig that are named after the node. |
//!
//! Each node's agent has a finalizer of its own, so an object goes only when every node has removed its files.

mod cloud_init;
mod folder;
mod oem;
mod settings;
#[cfg(test)]
mod tests;

use std::{ffi::OsString, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Context;
use clap::{Parser, builder::NonEmptyStringValueParser};
use remuda_core_v1::{self as core, Node};
use remuda_node_harvesterhci_v1beta1::{
    self as harvester, CloudInit, Ksmtuned, NodeConfig,
    generic::{FactoryBuilder, apply::name},
    prelude::*,
};

/// Keeps the files of the CloudInits, the Ksmtuned and the NodeConfig of one node under a folder, in the cluster of the
/// current kubeconfig.
#[derive(Clone, Debug, Parser)]
#[command(name = "node_manager")]
pub struct Agent {
    /// The name of this node.
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub node: String,
    /// An existing folder, of this agent alone.
    #[arg(long)]
    pub root: PathBuf,
    /// The namespace of the node's NodeConfig.
    #[arg(long, default_value = "harvester-system")]
    pub namespace: String,
    /// How often the files are checked and repaired.
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub repair_seconds: u64,
}

impl Agent {
    /// A factory that caches only what concerns this node. Its resyncs repair the files.
    pub fn builder(&self) -> FactoryBuilder {
        let repaired = KindOptions::new().resync(Duration::from_secs(self.repair_seconds));
        let named = FieldSelector::everything().named(&self.node);
        SharedControllerFactory::builder()
            .kind::<Node>(KindOptions::new().fields(named.clone()))
            .kind::<CloudInit>(repaired.clone())
            .kind::<Ksmtuned>(repaired.clone().fields(named.clone()))
            .kind::<NodeConfig>(repaired.fields(named).namespace(&self.namespace))
    }

    /// Adds the handlers to the groups' controllers.
    pub fn register(
        &self,
        harvester: &dyn harvester::Interface,
        core: &dyn core::Interface,
    ) -> anyhow::Result<()> {
        cloud_init::register(self, &harvester.cloud_init(), core.node().cache())
            .with_context(|| format!("cannot manage the files under {}", self.root.display()))?;
        settings::register_ksmtuned(self, &harvester.ksmtuned())?;
        settings::register_node_config(self, &harvester.node_config())
    }

    /// Goes into a finalizer, which has room for 63 characters. No node's name holds the `_` of a cut one.
    fn handler_name(&self) -> String {
        let whole = format!("node-manager-{}", self.node);
        match whole.len() {
            ..=63 => whole,
            _ => format!("{}_{}", &whole[..whole.floor_char_boundary(42)], name::hex(&self.node, 20)),
        }
    }

    /// The finalizer with which this node holds an object.
    pub fn finalizer(&self) -> String {
        format!("wrangler.cattle.io/{}", self.handler_name())
    }

    fn holds(&self, object: &impl kube::Resource) -> bool {
        object.finalizers().contains(&self.finalizer())
    }
}

/// Runs until SIGTERM or Ctrl-C, and prints `ready` once its caches are full.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    crate::run(serve(Agent::parse_from(args))).await
}

async fn serve(agent: Agent) -> anyhow::Result<()> {
    let shutdown = shutdown_signal();
    let factory = agent.builder().try_default().await?;
    agent.register(&*harvester::new(&factory), &*core::new(&factory))?;
    crate::program::announce_readiness(&factory);
    Ok(factory.run(shutdown).await?)
}
