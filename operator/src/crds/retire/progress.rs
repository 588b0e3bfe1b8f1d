//! The progress of retiring a version of a CRD, and the reasons why an attempt can fail.

use std::fmt;

use remuda_rest::Error as ClientError;

/// How far a [`Retirement`](crate::Retirement) has come in this process. Displays as a line for a log or a status.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum RetirementProgress {
    /// This process is not the leader, or is giving the API servers time to learn of the storage version.
    Waiting,
    /// The objects are being rewritten.
    Rewriting {
        /// 1 for the rewrite, and higher for the rounds that confirm it.
        round: u32,
        /// How many objects this round has finished.
        done: u64,
        /// How many objects there are, as far as the server has said.
        total: u64,
    },
    /// The last attempt failed for this reason, and will be retried.
    Blocked(String),
    /// No object is stored in the version, or names it in `managedFields`. The version can be dropped.
    Retired,
}

impl fmt::Display for RetirementProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waiting => f.write_str("waiting to start"),
            Self::Rewriting { round: 1, done, total } => write!(f, "{done} of {total} objects rewritten"),
            Self::Rewriting { done, total, .. } => write!(f, "{done} of {total} objects confirmed"),
            Self::Blocked(cause) => f.write_str(cause),
            Self::Retired => f.write_str("retired"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RetireError {
    #[error("there is no such CRD")]
    Absent,
    #[error("it is the storage version; make another version that first")]
    StillStorage,
    #[error("the CRD serves no other version, through which to write the objects")]
    NothingServed,
    #[error("the API server does not store {0} yet")]
    ServerBehind(String),
    #[error("the CRD's storage version may have changed during the rewrite")]
    StorageChanged,
    #[error("{count} of its objects could not be rewritten, such as: {first}")]
    Refused { count: usize, first: ClientError },
    #[error(transparent)]
    Request(#[from] ClientError),
}
