//! The flags that every operator has.

use std::path::PathBuf;

use clap::{ArgGroup, ValueEnum};

use crate::{Deploy, LeaderElection, Sharding};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
#[command(group(ArgGroup::new("task")), group(ArgGroup::new("deploy").args(["print_manifests", "write_chart"])))]
pub(super) struct UsualFlags {
    /// Work only while holding this Lease, so that several replicas can run.
    #[arg(long, value_name = "NAMESPACE/NAME", help_heading = "Running")]
    pub leader_elect: Option<LeaderElection>,
    /// Divide the objects among all replicas that name this Lease, so that all of them work.
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "leader_elect", help_heading = "Running")]
    pub shard: Option<Sharding>,
    /// Serve /metrics, /healthz, /readyz and /explain here, such as 127.0.0.1:8080, or :8080 for every interface.
    #[arg(long, value_name = "HOST:PORT", help_heading = "Running")]
    pub listen: Option<String>,
    /// Serve /metrics here instead, with TLS, and only to a token that may get that path.
    #[cfg(feature = "secure-metrics")]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Running")]
    pub metrics_listen: Option<String>,
    /// Take the metrics' tls.crt and tls.key from this folder, in place of a self-signed certificate.
    #[cfg(feature = "secure-metrics")]
    #[arg(long, value_name = "FOLDER", requires = "metrics_listen", help_heading = "Running")]
    pub metrics_certificates: Option<PathBuf>,
    /// Act as the operator's ServiceAccount, and so with just its roles.
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "deploy", help_heading = "Running")]
    pub as_service_account: Option<Option<Deploy>>,

    /// Show what this release would change in the cluster, and change nothing. Exits with 0 for no change, 1 for changes and
    /// 2 for an error.
    #[arg(long, value_name = "FORMAT", num_args = 0..=1, default_missing_value = "summary")]
    #[arg(group = "task", help_heading = "In place of running")]
    pub preview: Option<PreviewFormat>,
    /// Print what deploys the operator with the other flags, under this ServiceAccount.
    #[arg(long, value_name = "NAMESPACE/NAME", group = "task", help_heading = "In place of running")]
    pub print_manifests: Option<Option<Deploy>>,
    /// Write a Helm chart that deploys the operator with the other flags.
    #[arg(long, value_name = "FOLDER", group = "task", help_heading = "In place of running")]
    pub write_chart: Option<PathBuf>,
    /// The image of the operator's Deployment. Its probes need --listen.
    #[arg(long, requires = "deploy", help_heading = "In place of running")]
    pub image: Option<String>,
    /// Add a NetworkPolicy for the operator's Pods.
    #[arg(long, requires = "deploy", help_heading = "In place of running")]
    pub network_policy: bool,
    /// Print the CRDs.
    #[arg(long, group = "task", help_heading = "In place of running")]
    pub print_crd: bool,
    /// Print a Markdown reference of the CRDs.
    #[arg(long, group = "task", help_heading = "In place of running")]
    pub print_reference: bool,
    /// For an operator that is gone: delete its webhook configurations, and take its finalizers off without any cleanup.
    #[arg(long, group = "task", help_heading = "In place of running")]
    pub remove_finalizers: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum PreviewFormat {
    /// Equal changes are grouped.
    Summary,
    /// Each parent by itself.
    Full,
    /// All of it, for programs.
    Json,
}

impl UsualFlags {
    /// Whether the task only prints what the code says, and so needs no cluster.
    pub fn is_offline(&self) -> bool {
        self.print_manifests.is_some() || self.write_chart.is_some() || self.print_crd || self.print_reference
    }
}
