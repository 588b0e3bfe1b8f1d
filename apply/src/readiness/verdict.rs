//! [`Readiness`], the result of a readiness check: ready, in progress or failed.

use std::fmt;

/// Whether an object does its job yet. Displays as `ready`, or as the reason, such as `0 of 1 completed`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Readiness {
    /// The object is ready, so what depends on it can go ahead.
    Ready,
    /// The object is not ready, and may become ready by itself.
    InProgress(String),
    /// The object is not ready, and somebody has to act.
    Failed(String),
}

impl Readiness {
    /// Whether it is [`Readiness::Ready`].
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Ready)
    }

    /// Whether it is [`Readiness::Failed`].
    pub fn is_failed(&self) -> bool {
        matches!(self, Self::Failed(_))
    }

    /// Why the object is not ready.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Ready => None,
            Self::InProgress(reason) | Self::Failed(reason) => Some(reason),
        }
    }
}

impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason().unwrap_or("ready"))
    }
}
