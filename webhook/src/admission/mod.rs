//! Mutating and validating admission. `review` decodes an `AdmissionReview`, `hook` runs the user's handler on it, and
//! `patch` or `refusal` describes the result.

mod change;
mod handler;
mod hook;
mod patch;
mod ratchet;
mod refusal;
pub(crate) mod review;
mod rule;

pub use change::{Change, Operation};
pub(crate) use change::{RawChange, Warnings};
pub(crate) use handler::{Defaulter, Handler, defaulter, validator};
pub(crate) use hook::{AdmissionHook, Phase};
pub(crate) use patch::JsonPatch;
pub use refusal::Refusal;
pub use rule::Rule;
pub(crate) use rule::RuleSettings;
