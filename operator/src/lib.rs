//! What a process needs around its controllers: leader election or sharding, probes, metrics, `/explain`, CRDs, manifests
//! and a preview.
//!
//! ```no_run
//! use remuda_generic::prelude::*;
//! use remuda_operator::{LeaderElection, Operator};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let factory = SharedControllerFactory::try_default().await?;
//! // Register handlers here.
//! Operator::new(&factory)
//!     .leader_election(LeaderElection::new("shop", "shop-operator")?)
//!     .listen(":8080")?
//!     .run(shutdown_signal())
//!     .await?;
//! # Ok(())
//! # }
//! ```

#[cfg(feature = "cli")]
mod cli;
mod clusters;
#[allow(missing_docs, reason = "only `__private` exports it")]
mod connections;
mod crds;
mod election;
mod error;
mod explain;
mod health;
mod lease;
mod manifests;
mod metrics;
mod on_drop;
mod operator;
mod preview;
mod server;
mod sharding;
#[cfg(test)]
mod tests;
mod thread;
#[cfg(feature = "tls")]
#[allow(missing_docs, reason = "only `__private` exports it")]
mod tls;
#[allow(missing_docs, reason = "only `__private` exports it")]
mod webhooks;

#[cfg(feature = "cli")]
pub use cli::{CommandLine, Setup};
pub use clusters::{Cluster, ClusterFault, ClusterStatus, Clusters, UndeclaredParents};
pub use crds::{
    ApiReference, CrdAction, CrdBreakage, CrdChange, CrdDifference, Retirement, RetirementProgress,
    allow_drops, install_crds, retire_version,
};
pub use election::LeaderElection;
pub use error::{Error, Loss};
pub use lease::Timings;
pub use manifests::{Deploy, Manifests};
#[cfg(feature = "secure-metrics")]
pub use metrics::MetricsServer;
pub use operator::Operator;
pub use preview::{OtherChange, ParentChanges, Preview, PreviewNote, PreviewOutcome, PreviewTotals};
pub use prometheus_client;
pub use sharding::Sharding;

/// For Remuda's other crates only. Any release may change it.
#[doc(hidden)]
pub mod __private {
    #[cfg(feature = "tls")]
    pub use crate::tls::*;
    #[cfg(feature = "cli")]
    pub use crate::{cli::declare_webhooks, error::InvalidFlags};
    pub use crate::{connections::*, webhooks::*};
}
