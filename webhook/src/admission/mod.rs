//! Defaulting and validation: from a review to a typed handler, and from its result to an answer.

mod change;
mod handler;
mod hook;
mod patch;
mod ratchet;
mod refusal;
pub(crate) mod review;
mod rule;

pub use change::{Change, Operation};
pub(crate) use change::{Request, Warnings};
pub use handler::Defaulter;
pub(crate) use handler::{Handler, defaulter, validator};
pub(crate) use hook::{Hook, Phase};
pub(crate) use patch::Patch;
pub use refusal::Refusal;
pub use rule::Rule;
pub(crate) use rule::Settings;
