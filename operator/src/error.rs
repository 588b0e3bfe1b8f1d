//! The errors with which an operator fails to start, or ends.

use std::{io, time::Duration};

use remuda_generic::{ClientError, Key, NotReady, RunError};

/// Why an operator could not start, or did not end cleanly.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The Lease's name or the timings cannot work.
    #[error("cannot set up leader election: {0}")]
    InvalidElection(String),
    /// This process no longer leads, and its handlers were cancelled. End the process.
    #[error("lost the Lease {lease}, and cancelled all handlers: {loss}")]
    LeadershipLost {
        /// The Lease.
        lease: Key,
        /// How the Lease was lost.
        loss: Loss,
    },
    /// This process won the Lease but could not bring its caches up to date, so it ran no handler and released the
    /// Lease.
    #[error("cannot take over, since a cache may lack the last leader's writes: {0}")]
    StaleCaches(NotReady),
    /// The address is malformed, taken or not allowed.
    #[error("cannot listen on {address:?}: {cause}")]
    Listen {
        /// The address as given.
        address: String,
        /// The system's reason.
        cause: io::Error,
    },
    /// A CRD was not accepted or not served in time.
    #[error("cannot install the CRD {name:?}: {cause}")]
    Crd {
        /// The CRD.
        name: String,
        /// Why the install failed.
        cause: String,
    },
    /// A cluster's name cannot be used as a label of its metrics.
    #[error(
        "cannot name a cluster {0:?}: use up to 253 letters, digits, '-', '_' or '.', starting with a letter or digit"
    )]
    InvalidClusterName(String),
    /// The namespace that [`Clusters::secrets`](crate::Clusters::secrets) was given is not a valid name.
    #[error("cannot watch the Secrets of clusters: {0}")]
    InvalidSecretsNamespace(remuda_generic::InvalidNamespace),
    /// The factory stopped before a version was retired. The next leader starts over.
    #[error("stopped before {version} of the CRD {crd:?} was retired: {progress}")]
    NotRetired {
        /// The CRD.
        crd: String,
        /// The version.
        version: String,
        /// The last progress that was reported.
        progress: String,
    },
    /// The webhooks could not get their certificate or their registration.
    #[error("cannot start the webhooks: {0}")]
    Webhooks(Box<dyn std::error::Error + Send + Sync>),
    /// The metrics server's settings contradict each other, or it has no usable certificate.
    #[error("cannot serve the metrics: {0}")]
    Metrics(String),
    /// The manifests would not work with these settings.
    #[error("cannot make the manifests: {0}")]
    Manifests(String),
    /// The factory was not built for a preview, so its writes would be real.
    #[error("cannot preview: register the handlers on a factory from `FactoryBuilder::for_preview`")]
    NotForPreview,
    /// The command line's flags do not fit together.
    #[error("{0}")]
    Flags(#[from] InvalidFlags),
    /// A thread of the operator's own could not start, or panicked.
    #[error("cannot run the thread {name}: {cause}")]
    Thread {
        /// The thread.
        name: &'static str,
        /// The system's reason.
        cause: io::Error,
    },
    /// A request failed.
    #[error(transparent)]
    Client(#[from] ClientError),
    /// The factory did not end cleanly.
    #[error(transparent)]
    Run(#[from] RunError),
}

/// What is wrong with the flags. It is the source of an [`Error`], so that it is found inside a program's own error too.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidFlags(pub String);

/// How a leader lost its Lease.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Loss {
    /// No renewal succeeded in time.
    #[error(
        "it was not renewed within {deadline:?}: {}",
        .last_error.as_ref().map_or("this process or the API server stood still".to_owned(), ToString::to_string)
    )]
    NotRenewed {
        /// The renew deadline.
        deadline: Duration,
        /// Why the last attempt failed, if one ended.
        last_error: Option<ClientError>,
    },
    /// The Lease names this other holder.
    #[error("it is now held by {0:?}")]
    TakenBy(String),
    /// Somebody cleared the Lease's holder.
    #[error("somebody cleared its holder")]
    Cleared,
}
