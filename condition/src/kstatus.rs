//! The `Reconciling` and `Stalled` conditions, by which kstatus, and so Flux and Helm, judge an object.
//!
//! Each call sets both. The one that is `False` has no message, and no reason unless its shape needs one.

use crate::{Cond, HasConditions};

/// `True` while the controller works toward the spec.
#[doc(alias = "Reconciling")]
pub const RECONCILING: Cond = Cond::new("Reconciling");

/// `True` when the controller cannot get further.
#[doc(alias = "Stalled")]
pub const STALLED: Cond = Cond::new("Stalled");

/// Says that the object is stalled, and why.
#[doc(alias = "SetError")]
pub fn set_error(status: &mut impl HasConditions, message: &str) {
    RECONCILING.set(status, false, None, "");
    STALLED.set(status, true, Some(STALLED.name()), message);
}

/// Says that the object is being worked on, and what is under way.
#[doc(alias = "SetTransitioning")]
pub fn set_transitioning(status: &mut impl HasConditions, message: &str) {
    RECONCILING.set(status, true, Some(RECONCILING.name()), message);
    STALLED.set(status, false, None, "");
}

/// Says that the object is as its spec asks.
#[doc(alias = "SetActive")]
pub fn set_active(status: &mut impl HasConditions) {
    RECONCILING.set(status, false, None, "");
    STALLED.set(status, false, None, "");
}
