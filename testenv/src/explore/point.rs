//! Fault points, and their names. A name holds nothing that varies between runs, nor the order of different objects' writes.

use std::fmt;

/// One write of the operator.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Write {
    /// The scenario's step that it follows, from 1. Step 0 is the operator's start.
    pub step: usize,
    /// `create`, `update`, `patch`, `delete` or `deletecollection`.
    pub verb: &'static str,
    /// Such as `secrets` or `deployments.apps/status`.
    pub resource: String,
    /// The name, after the namespace unless that is the run's. `*` stands for a part that varies by itself.
    pub object: String,
    /// Counts the writes in this step with the same verb, resource and object, from 1.
    pub occurrence: usize,
}

/// A fault, and where it strikes. Its `Display` is its name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Point {
    /// The operator dies before the write reaches the server, and starts again.
    CrashBefore(Write),
    /// The operator dies when the write has landed, before it is answered, and starts again.
    CrashAfter(Write),
    /// The write is refused with 409.
    Conflict(Write),
    /// The write is refused with 500.
    ServerError(Write),
    /// A kind's watch events arrive only once the operator has done all that it can without them.
    Lag {
        /// Such as `deployments.apps`.
        resource: String,
        /// The events of this step arrive after those of the next. With `None`, they lag within each step.
        past_step: Option<usize>,
    },
    /// The operator is down during these steps, and starts after the last.
    Down {
        /// The first step that it misses.
        first: usize,
        /// The last step that it misses.
        last: usize,
    },
}

impl Point {
    /// The write that the fault strikes.
    pub fn write(&self) -> Option<&Write> {
        match self {
            Self::CrashBefore(write)
            | Self::CrashAfter(write)
            | Self::Conflict(write)
            | Self::ServerError(write) => Some(write),
            Self::Lag { .. } | Self::Down { .. } => None,
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, verb, resource, object, occurrence } = self;
        write!(f, "{verb} {resource} {object} #{occurrence} ")?;
        if *step == 0 { f.write_str("at start-up") } else { write!(f, "in step {step}") }
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CrashBefore(write) => write!(f, "crash before {write}"),
            Self::CrashAfter(write) => write!(f, "crash after {write}"),
            Self::Conflict(write) => write!(f, "conflict on {write}"),
            Self::ServerError(write) => write!(f, "server error on {write}"),
            Self::Lag { resource, past_step: None } => write!(f, "lag of {resource}"),
            Self::Lag { resource, past_step: Some(step) } => write!(f, "lag of {resource} past step {step}"),
            Self::Down { first, last } if first == last => write!(f, "down across step {first}"),
            Self::Down { first, last } => write!(f, "down across steps {first} and {last}"),
        }
    }
}
