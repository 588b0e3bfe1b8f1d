//! What leader election and sharding share: both let a replica work only while it renews a Kubernetes Lease.
//!
//! Every decision is made by a pure state [`machine`], which reads no clock and sends no request. The [`driver`] does the
//! I/O for it, on a thread and connections of its own, so busy handlers cannot delay a renewal. The factory checks the
//! [`Status`] by itself before each step of a handler, so handlers stop in time even if that thread is not scheduled.

pub(crate) mod client;
pub(crate) mod driver;
pub(crate) mod expiry;
pub(crate) mod fields;
pub(crate) mod machine;
mod status;
mod timings;

pub(crate) use status::{LeaseGauges, Status};
pub use timings::Timings;
