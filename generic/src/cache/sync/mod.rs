//! Decides how a cache stays in sync with the API server, as state machines.
//!
//! Nothing here makes a request, takes a lock or reads a clock. The informer performs the requests and reports their
//! results back. So a simulation can run the same decisions with no server and no real time.
#![allow(missing_docs, reason = "only `__private` exports this module")]

mod catch_up;
mod handover;
mod liveness;
mod reflector;
mod target;
#[cfg(test)]
mod tests;

pub(crate) use catch_up::PROMPT_DELIVERY;
pub use catch_up::{CacheProgress, CatchUp, CatchUpAction, CatchUpAnswer};
pub use handover::Handover;
pub use reflector::{Reflector, ReflectorEffect, ReflectorEvent, ReflectorRequest, ReflectorStep, Severity};
pub use target::Snapshot;
