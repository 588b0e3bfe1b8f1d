//! How a status handler's outcome (success, failure or waiting) is written into conditions.

use jiff::Timestamp;

use crate::{Cond, HasConditions, cond::failure_reason};

/// What a status handler reports its outcome to: a [`Cond`], a [`Negative`] one, a pair of those, or [`NoCondition`].
///
/// A `Cond` for a status without conditions does not compile:
///
/// ```compile_fail,E0277
/// use k8s_openapi::api::core::v1::PersistentVolumeStatus;
/// use remuda_condition::{Cond, Reporter};
///
/// fn register(_: impl Reporter<PersistentVolumeStatus>) {}
/// register(Cond::new("Ready"));
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot report on a status of type `{S}`",
    note = "pass `NoCondition`, or a `Cond` if the status holds conditions (see `has_conditions!`)"
)]
pub trait Reporter<S>: Send + Sync + 'static {
    /// Makes the condition `True`. The generation, if any, goes to `observedGeneration`.
    fn succeeded(&self, status: &mut S, generation: Option<i64>);

    /// Makes the condition `False`, with the reason `Error` unless one is given.
    fn failed(&self, status: &mut S, generation: Option<i64>, reason: Option<&str>, message: &str);

    /// Reports that the handler is waiting, and for what. Unless overridden, this makes the condition `False`.
    fn waiting(&self, status: &mut S, generation: Option<i64>, reason: Option<&str>, message: &str) {
        self.failed(status, generation, reason, message);
    }

    /// Copies the condition from `old` to `new`, or removes it if `old` lacks it. This is for outcomes that say nothing
    /// about the object, such as a conflict or a skip.
    fn keep(&self, old: &S, new: &mut S);

    /// Sets the condition's `lastUpdateTime`, if the condition is present. Called just before the status is written.
    fn touch(&self, status: &mut S);

    /// Restores the old timestamps of all conditions that did not change; see [`settle`](crate::settle).
    fn settle(&self, old: &S, new: &mut S);
}

/// Reports to no condition, and so suits every status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NoCondition;

impl<S> Reporter<S> for NoCondition {
    fn succeeded(&self, _: &mut S, _: Option<i64>) {}
    fn failed(&self, _: &mut S, _: Option<i64>, _: Option<&str>, _: &str) {}
    fn keep(&self, _: &S, _: &mut S) {}
    fn touch(&self, _: &mut S) {}
    fn settle(&self, _: &S, _: &mut S) {}
}

/// As in Go's wrangler, a `Cond` with an empty name reports nothing.
impl<S: HasConditions> Reporter<S> for Cond {
    fn succeeded(&self, status: &mut S, generation: Option<i64>) {
        report(self, status, generation, true, None, "");
    }

    fn failed(&self, status: &mut S, generation: Option<i64>, reason: Option<&str>, message: &str) {
        report(self, status, generation, false, failure_reason(reason), message);
    }

    fn keep(&self, old: &S, new: &mut S) {
        let (Some(place), Some(kept)) = (self.position(old), self.get(old).cloned()) else {
            return self.remove(new);
        };
        let present = self.position(new);
        let list = new.conditions_mut();
        match present {
            Some(index) => list[index] = kept,
            None => list.insert(place.min(list.len()), kept),
        }
    }

    fn touch(&self, status: &mut S) {
        if self.get(status).is_some() {
            self.set_last_updated(status, Timestamp::now());
        }
    }

    fn settle(&self, old: &S, new: &mut S) {
        crate::settle(old, new);
    }
}

/// A condition of negative polarity, such as `Failed` or `Stalled`: `True` after a failure, and `False` otherwise.
/// While the handler waits, the reason and the message say for what.
///
/// ```
/// use remuda_condition::{Cond, GenericCondition, Negative, Reporter};
///
/// const FAILED: Cond = Cond::new("Failed");
/// let mut conditions = Vec::<GenericCondition>::new();
/// Negative(FAILED).failed(&mut conditions, None, None, "the disk is missing");
/// assert!(FAILED.is_true(&conditions));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Negative(pub Cond);

impl<S: HasConditions> Reporter<S> for Negative {
    fn succeeded(&self, status: &mut S, generation: Option<i64>) {
        report(&self.0, status, generation, false, None, "");
    }

    fn failed(&self, status: &mut S, generation: Option<i64>, reason: Option<&str>, message: &str) {
        report(&self.0, status, generation, true, failure_reason(reason), message);
    }

    fn waiting(&self, status: &mut S, generation: Option<i64>, reason: Option<&str>, message: &str) {
        report(&self.0, status, generation, false, reason, message);
    }

    fn keep(&self, old: &S, new: &mut S) {
        self.0.keep(old, new);
    }

    fn touch(&self, status: &mut S) {
        self.0.touch(status);
    }

    fn settle(&self, old: &S, new: &mut S) {
        self.0.settle(old, new);
    }
}

/// Reports to both, as in `(READY, Negative(FAILED))`.
impl<S, A: Reporter<S>, B: Reporter<S>> Reporter<S> for (A, B) {
    fn succeeded(&self, status: &mut S, generation: Option<i64>) {
        self.0.succeeded(status, generation);
        self.1.succeeded(status, generation);
    }

    fn failed(&self, status: &mut S, generation: Option<i64>, reason: Option<&str>, message: &str) {
        self.0.failed(status, generation, reason, message);
        self.1.failed(status, generation, reason, message);
    }

    fn waiting(&self, status: &mut S, generation: Option<i64>, reason: Option<&str>, message: &str) {
        self.0.waiting(status, generation, reason, message);
        self.1.waiting(status, generation, reason, message);
    }

    fn keep(&self, old: &S, new: &mut S) {
        self.0.keep(old, new);
        self.1.keep(old, new);
    }

    fn touch(&self, status: &mut S) {
        self.0.touch(status);
        self.1.touch(status);
    }

    fn settle(&self, old: &S, new: &mut S) {
        self.0.settle(old, new);
        self.1.settle(old, new);
    }
}

/// Sets the condition and its `observedGeneration`, unless the condition's name is empty.
fn report(
    cond: &Cond,
    status: &mut impl HasConditions,
    generation: Option<i64>,
    is_true: bool,
    reason: Option<&str>,
    message: &str,
) {
    if cond.name().is_empty() {
        return;
    }
    cond.set(status, is_true, reason, message);
    if let Some(generation) = generation {
        cond.set_observed_generation(status, generation);
    }
}
