//! The `Reconciling` and `Stalled` conditions, by which kstatus, and so Flux and Helm, judge an object.
//!
//! Each function sets both conditions. A `False` one gets no message, and a reason only if its struct requires one.

use crate::{Cond, HasConditions};

/// `True` while the controller works toward the spec.
#[doc(alias = "Reconciling")]
pub const RECONCILING: Cond = Cond::new("Reconciling");

/// `True` when the controller cannot make progress.
#[doc(alias = "Stalled")]
pub const STALLED: Cond = Cond::new("Stalled");

/// Marks the object as stalled. `message` says why.
#[doc(alias = "SetError")]
pub fn set_error(status: &mut impl HasConditions, message: &str) {
    RECONCILING.set(status, false, None, "");
    STALLED.set(status, true, Some(STALLED.name()), message);
}

/// Marks the object as being reconciled. `message` says what is in progress.
#[doc(alias = "SetTransitioning")]
pub fn set_transitioning(status: &mut impl HasConditions, message: &str) {
    RECONCILING.set(status, true, Some(RECONCILING.name()), message);
    STALLED.set(status, false, None, "");
}

/// Marks the object as matching its spec.
#[doc(alias = "SetActive")]
pub fn set_active(status: &mut impl HasConditions) {
    RECONCILING.set(status, false, None, "");
    STALLED.set(status, false, None, "");
}
