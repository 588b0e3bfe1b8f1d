//! The faults that the explorer injects, and their names. A name must be the same in every run, so it depends neither
//! on random parts of object names nor on the order of writes to different objects.

use std::fmt;

/// One write of the operator.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Write {
    /// The step of the scenario that caused the write, from 1. Step 0 is the operator's start.
    pub step: usize,
    /// `create`, `update`, `patch`, `delete` or `deletecollection`.
    pub verb: &'static str,
    /// Such as `secrets` or `deployments.apps/status`.
    pub resource: String,
    /// The object's name, after its namespace unless that is the run's own. `*` stands for a part that varies between
    /// runs.
    pub object: String,
    /// Counts the writes in this step with the same verb, resource and object, from 1.
    pub occurrence: usize,
}

/// A fault, and the moment at which it is injected. `Display` gives the point's name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Point {
    /// The operator dies before the write reaches the server, and starts again.
    CrashBefore(Write),
    /// The operator dies after the write has taken effect but before the response arrives, and starts again.
    CrashAfter(Write),
    /// The write is refused with 409.
    Conflict(Write),
    /// The write is refused with 500.
    ServerError(Write),
    /// A kind's watch events are held back until the operator has done all that it can without them.
    Lag {
        /// Such as `deployments.apps`.
        resource: String,
        /// The events of this step arrive only after the next step. With `None`, events lag within each step.
        past_step: Option<usize>,
    },
    /// The operator is down during these steps, and starts after the last.
    Down {
        /// The first step that the operator misses.
        first: usize,
        /// The last step that the operator misses.
        last: usize,
    },
}

impl Point {
    /// The write at which the fault is injected, if it is that sort of fault.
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
