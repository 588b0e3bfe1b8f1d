//! How far a retirement has come.

use std::fmt;

/// How far a [`Retirement`](crate::Retirement) has come in this process. Displays as a line for a log or a status.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum RetirementProgress {
    /// This process does not lead, or is giving the API servers time to learn of the storage version.
    Waiting,
    /// The objects are being gone through.
    Rewriting {
        /// 1 for the rewrite, and more for those that confirm it.
        round: u32,
        /// How many objects this round is through with.
        done: u64,
        /// How many there are, as far as the server has said.
        total: u64,
    },
    /// This stands in the way. It is tried again.
    Blocked(String),
    /// No object is stored in the version, or names it in `managedFields`. It can be dropped.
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
