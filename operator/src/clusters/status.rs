//! The public status of one cluster of a set, and the reasons why a cluster can fail.

use remuda_generic::{ClientError, Key, NotReady};
use remuda_rest::InvalidKubeconfig;

/// The status of one cluster of a [`Clusters`](crate::Clusters).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum ClusterStatus {
    /// This process runs no factory for the cluster, for example because it is not the leader.
    Standby,
    /// The cluster's factory is being set up, or is filling its caches.
    Starting,
    /// The cluster answers, and its caches are filled and watching.
    Ready,
    /// The cluster has a fault. It recovers by itself once the fault is gone.
    Failing(ClusterFault),
}

/// What is wrong with a cluster. The error holds no credential.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum ClusterFault {
    /// The Secret has neither of the keys.
    #[error("the Secret {0} has no key \"kubeconfig\" or \"value\"")]
    NoKubeconfig(Key),
    /// The Secret's kubeconfig is malformed, or has a field that is not allowed.
    #[error("cannot use the kubeconfig in the Secret {secret}: {cause}")]
    InvalidKubeconfig {
        /// The Secret.
        secret: Key,
        /// The field or the line at fault.
        cause: InvalidKubeconfig,
    },
    /// The server does not answer, is not the one that the configuration trusts, or refuses the credentials.
    #[error(transparent)]
    Unreachable(ClientError),
    /// The setup function failed, panicked, or stopped the factory.
    #[error("its setup failed: {0}")]
    Setup(String),
    /// The server answers, but these caches fail.
    #[error(transparent)]
    Caches(NotReady),
}
