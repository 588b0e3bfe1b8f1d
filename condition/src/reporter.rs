use jiff::Timestamp;

use crate::{Cond, HasConditions};

/// What a status handler reports its outcome to: a [`Cond`], or [`NoCondition`].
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

    /// Makes the condition in `new` what it is in `old`, absent included. For outcomes that say nothing about
    /// the object, such as a conflict or a skip.
    fn keep(&self, old: &S, new: &mut S);

    /// Stamps the condition's `lastUpdateTime`, if it is present: the status is about to be written.
    fn touch(&self, status: &mut S);

    /// Gives all conditions that did not change their old times back; see [`settle`](crate::settle).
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

/// As in Go, a `Cond` with the empty name reports nothing.
impl<S: HasConditions> Reporter<S> for Cond {
    fn succeeded(&self, status: &mut S, generation: Option<i64>) {
        report(self, status, generation, None, Ok(()));
    }

    fn failed(&self, status: &mut S, generation: Option<i64>, reason: Option<&str>, message: &str) {
        report(self, status, generation, reason, Err(message));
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

fn report(
    cond: &Cond,
    status: &mut impl HasConditions,
    generation: Option<i64>,
    reason: Option<&str>,
    result: Result<(), &str>,
) {
    if cond.name().is_empty() {
        return;
    }
    cond.set_result(status, reason, &result);
    if let Some(generation) = generation {
        cond.set_observed_generation(status, generation);
    }
}
