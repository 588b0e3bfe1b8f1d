//! Works with the `Status` by which the API server refuses a request. No I/O.
//!
//! Only `message` knows the server's wording. `advice` and `redact` build on what it finds.

pub(crate) mod advice;
pub(crate) mod message;
pub(crate) mod redact;

pub use message::DeniedBy;
