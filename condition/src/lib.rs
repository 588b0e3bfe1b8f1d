//! Reads and sets Kubernetes status conditions of any shape.
//!
//! A [`Cond`] names one condition, and works on anything that [`HasConditions`]: the status of any built-in
//! kind, a list of conditions, an `Option` of either, or your own status.
//!
//! ```
//! use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
//! use remuda_condition::{Cond, has_conditions};
//!
//! #[derive(Default)]
//! struct WidgetStatus {
//!     conditions: Vec<Condition>,
//! }
//! has_conditions!(WidgetStatus { conditions: Condition });
//!
//! const READY: Cond = Cond::new("Ready");
//!
//! let mut status = WidgetStatus::default();
//! READY.set_result(&mut status, Some("NoDisk"), &Err::<(), _>("the disk is missing"));
//! assert!(READY.is_false(&status));
//! assert_eq!(READY.get_reason(&status), Some("NoDisk"));
//! ```
//!
//! The entries may be `metav1.Condition`, wrangler's [`GenericCondition`], a built-in kind's own struct, or
//! yours through [`condition_shape!`].
//!
//! # What is written
//!
//! - Setting what is already there changes nothing, not even a time.
//! - `lastTransitionTime` is stamped when a condition is added and when its status changes. `lastUpdateTime`
//!   is stamped when its status or message changes. Times are UTC in whole seconds, as the server keeps them.
//! - A message is cut to 32,768 bytes, the most that `metav1.Condition` may hold.
//! - Where the reason is a required field, as in `metav1.Condition`, it is kept acceptable to the server.
//!   `disk not found` becomes `DiskNotFound`. With no reason, a condition `Ready` gets `Ready`, `NotReady` or
//!   `ReadyUnknown`, following its status.
//! - A field that the condition's struct lacks is not written, and reads as absent.

mod builtin;
mod cond;
mod field;
mod generic_condition;
pub mod kstatus;
mod list;
mod reporter;
mod sanitize;
mod shape;
#[cfg(test)]
mod tests;

pub use cond::Cond;
pub use field::{Status, TextField, TimeField};
pub use generic_condition::GenericCondition;
pub use jiff::Timestamp;
pub use list::{HasConditions, settle};
pub use reporter::{Negative, NoCondition, Reporter};
pub use shape::Shape;
