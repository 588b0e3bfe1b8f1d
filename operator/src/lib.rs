//! What a process needs around its controllers: leader election or sharding, probes, metrics, `/explain`, CRDs and manifests.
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

pub use clusters::{Cluster, ClusterFault, ClusterStatus, Clusters, UndeclaredParents};
pub use crds::*;
pub use election::LeaderElection;
pub use error::{Error, Loss};
pub use lease::Timings;
pub use manifests::*;
#[cfg(feature = "secure-metrics")]
pub use metrics::MetricsServer;
pub use operator::Operator;
pub use prometheus_client;
pub use sharding::Sharding;

/// For Remuda's other crates only. Any release may change it.
#[doc(hidden)]
pub mod __private {
    #[cfg(feature = "tls")]
    pub use crate::tls::*;
    pub use crate::{connections::*, webhooks::*};
}
