//! The faults that the explorer injects, and their names. A name must be the same in every run, so it depends neither
//! on random parts of object names nor on the order of requests for different objects.

use std::fmt;

use super::Check;

/// The verb of a call outside the cluster.
pub(super) const CALL: &str = "call";

/// One request of the operator, to the API server or through a [fault point](remuda_generic::fault_point).
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Request {
    /// The step of the scenario that caused the request, from 1. Step 0 is the operator's start.
    pub step: usize,
    /// `create`, `update`, `patch`, `delete`, `deletecollection`, `get` or `list`. Outside the cluster it is `call`.
    pub verb: &'static str,
    /// Such as `secrets` or `deployments.apps/status`, or the name of a call.
    pub resource: String,
    /// The object's name, after its namespace unless that is the run's own. `*` stands for a part that varies between
    /// runs. A call has none.
    pub object: String,
    /// Counts the requests in this step with the same verb, resource and object, from 1.
    pub occurrence: usize,
    pub(super) is_write: bool,
}

/// A request that changes something.
pub type Write = Request;
/// A request that changes nothing.
pub type Read = Request;

/// A fault or a check, and the moment at which it happens. `Display` gives the point's name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Point {
    /// The operator dies before the write is sent, and starts again.
    CrashBefore(Write),
    /// The operator dies after the write has taken effect but before the response arrives, and starts again.
    CrashAfter(Write),
    /// The write is refused with 409.
    Conflict(Write),
    /// The write is refused with 500. A call outside the cluster is not made, and returns an error.
    ServerError(Write),
    /// A call outside the cluster takes effect, but returns an error.
    LostAnswer(Write),
    /// The read fails.
    ReadError(Read),
    /// The operator dies next to a write, and starts again only after a later step.
    LastingCrash {
        /// The write at which the operator dies.
        write: Write,
        /// Whether the write takes effect.
        is_after: bool,
        /// The last step that the operator misses.
        last: usize,
    },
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
    /// The operator restarts when it has converged.
    Restart {
        /// The step after which it restarts.
        step: usize,
    },
    /// The operator first sees the scenario's objects as they are after an update or a delete.
    FreshCreate {
        /// The step after which the operator starts.
        step: usize,
    },
    /// Somebody else deletes or edits a child.
    Drift {
        /// The step after which that happens.
        step: usize,
        /// The child's resource and name, such as `configmaps shop`.
        child: String,
        /// Whether the child is deleted, rather than edited.
        is_deleted: bool,
    },
}

/// What is done to a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Injection {
    CrashBefore,
    CrashAfter,
    Conflict,
    Error,
    LostAnswer,
}

impl Point {
    /// The write at which the fault is injected, if it is that sort of fault.
    pub fn write(&self) -> Option<&Write> {
        self.injection().map(|(request, _)| request).filter(|request| request.is_write)
    }

    pub(super) fn injection(&self) -> Option<(&Request, Injection)> {
        Some(match self {
            Self::CrashBefore(write) | Self::LastingCrash { write, is_after: false, .. } => {
                (write, Injection::CrashBefore)
            }
            Self::CrashAfter(write) | Self::LastingCrash { write, .. } => (write, Injection::CrashAfter),
            Self::Conflict(write) => (write, Injection::Conflict),
            Self::ServerError(request) | Self::ReadError(request) => (request, Injection::Error),
            Self::LostAnswer(write) => (write, Injection::LostAnswer),
            _ => return None,
        })
    }

    /// The step at whose end the fault is over.
    pub(super) fn last_step(&self) -> usize {
        match self {
            Self::Restart { step } | Self::FreshCreate { step } | Self::Drift { step, .. } => *step,
            Self::LastingCrash { last, .. } | Self::Down { last, .. } => *last,
            Self::Lag { past_step, .. } => past_step.map_or(usize::MAX, |step| step + 1),
            _ => self.injection().map_or(0, |(request, _)| request.step),
        }
    }

    /// Whether the operator may never see the objects as one of the steps left them.
    pub(super) fn misses_steps(&self) -> bool {
        match self {
            Self::Down { first, last } => first < last,
            Self::Lag { past_step, .. } => past_step.is_some(),
            _ => matches!(self, Self::LastingCrash { .. } | Self::FreshCreate { .. }),
        }
    }

    /// The check that this point makes. A fresh create makes one of two, depending on its step.
    pub(super) fn check(&self) -> Option<Check> {
        match self {
            Self::ReadError(_) => Some(Check::FailedRead),
            Self::LastingCrash { .. } => Some(Check::LastingCrash),
            Self::Restart { .. } => Some(Check::Restart),
            Self::Drift { .. } => Some(Check::Drift),
            _ => None,
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, verb, resource, object, occurrence, .. } = self;
        let space = if object.is_empty() { "" } else { " " };
        write!(f, "{verb} {resource}{space}{object} #{occurrence} ")?;
        if *step == 0 { f.write_str("at start-up") } else { write!(f, "in step {step}") }
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CrashBefore(write) => write!(f, "crash before {write}"),
            Self::CrashAfter(write) => write!(f, "crash after {write}"),
            Self::Conflict(write) => write!(f, "conflict on {write}"),
            Self::ServerError(call) | Self::ReadError(call) if call.verb == CALL => {
                write!(f, "error on {call}")
            }
            Self::ServerError(request) | Self::ReadError(request) => write!(f, "server error on {request}"),
            Self::LostAnswer(write) => write!(f, "lost answer to {write}"),
            Self::LastingCrash { write, is_after, last } => {
                write!(
                    f,
                    "crash {} {write}, down through step {last}",
                    if *is_after { "after" } else { "before" }
                )
            }
            Self::Lag { resource, past_step: None } => write!(f, "lag of {resource}"),
            Self::Lag { resource, past_step: Some(step) } => write!(f, "lag of {resource} past step {step}"),
            Self::Down { first, last } if first == last => write!(f, "down across step {first}"),
            Self::Down { first, last } => write!(f, "down across steps {first} and {last}"),
            Self::Restart { step } => write!(f, "restart after step {step}"),
            Self::FreshCreate { step } => write!(f, "fresh create after step {step}"),
            Self::Drift { step, child, is_deleted } => {
                write!(f, "{} of {child} after step {step}", if *is_deleted { "deletion" } else { "edit" })
            }
        }
    }
}
