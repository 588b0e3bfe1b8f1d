//! Finds the list of conditions in a status, and keeps the timestamps of conditions that did not change.

use crate::Shape;

/// A status, or a bare list, that holds conditions. Implement it with [`has_conditions!`](crate::has_conditions).
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no conditions",
    label = "a `Cond` needs a status that holds a list of conditions",
    note = "for a status handler, pass `NoCondition` instead of a `Cond`",
    note = "if it has a list of conditions, say so: `has_conditions!({Self} {{ conditions: Condition }});`"
)]
pub trait HasConditions {
    /// The struct of one condition.
    type Condition: Shape;

    /// The conditions; none if the list is absent.
    fn conditions(&self) -> &[Self::Condition];

    /// The list of conditions, which is created if it is absent.
    fn conditions_mut(&mut self) -> &mut Vec<Self::Condition>;

    /// Sets an optional list to `None` if it is empty, after a condition was removed. Returns whether `self` is an
    /// empty list, so that an `Option` around it can do the same. The macro implements this.
    fn drop_empty_list(&mut self) -> bool {
        false
    }
}

impl<C: Shape> HasConditions for Vec<C> {
    type Condition = C;

    fn conditions(&self) -> &[C] {
        self
    }

    fn conditions_mut(&mut self) -> &mut Vec<C> {
        self
    }

    fn drop_empty_list(&mut self) -> bool {
        self.is_empty()
    }
}

impl<S: HasConditions + Default> HasConditions for Option<S> {
    type Condition = S::Condition;

    fn conditions(&self) -> &[S::Condition] {
        self.as_ref().map_or(&[], S::conditions)
    }

    fn conditions_mut(&mut self) -> &mut Vec<S::Condition> {
        self.get_or_insert_default().conditions_mut()
    }

    fn drop_empty_list(&mut self) -> bool {
        self.take_if(|inner| inner.drop_empty_list());
        false
    }
}

/// Says where a struct of yours keeps its conditions, and of which type they are.
///
/// The field may have any name and may be nested. It is a `Vec`, another struct that has conditions, or an
/// `Option` of either. For lists in a map, use the macro on the map's values.
///
/// ```
/// use std::collections::BTreeMap;
///
/// use remuda_condition::{Cond, GenericCondition, has_conditions};
///
/// #[derive(Default)]
/// struct Rollout {
///     checks: Option<Vec<GenericCondition>>,
/// }
/// has_conditions!(Rollout { checks: GenericCondition });
///
/// #[derive(Default)]
/// struct FleetStatus {
///     overall: Rollout,
///     by_node: BTreeMap<String, Rollout>,
/// }
/// has_conditions!(FleetStatus { overall.checks: GenericCondition });
///
/// const APPLIED: Cond = Cond::new("Applied");
/// let mut status = FleetStatus::default();
/// APPLIED.set_false(&mut status);
/// APPLIED.set_true(status.by_node.entry("node-1".into()).or_default());
/// assert!(APPLIED.is_false(&status.overall) && APPLIED.is_true(&status.by_node["node-1"]));
/// ```
#[macro_export]
macro_rules! has_conditions {
    ($status:ty { $($field:ident).+ : $condition:ty $(,)? }) => {
        impl $crate::HasConditions for $status {
            type Condition = $condition;

            fn conditions(&self) -> &[$condition] {
                $crate::HasConditions::conditions(&self.$($field).+)
            }

            fn conditions_mut(&mut self) -> &mut ::std::vec::Vec<$condition> {
                $crate::HasConditions::conditions_mut(&mut self.$($field).+)
            }

            fn drop_empty_list(&mut self) -> bool {
                $crate::HasConditions::drop_empty_list(&mut self.$($field).+);
                false
            }
        }
    };
}

/// Copies the timestamps from `old` to each condition in `new` that has not changed.
///
/// A status that was built afresh, or in which a condition was flipped and flipped back, then equals the old
/// one and need not be written. Status handlers that report to a [`Cond`](crate::Cond) do this themselves.
pub fn settle<S: HasConditions>(old: &S, new: &mut S) {
    if new.conditions().is_empty() {
        return;
    }
    // Each old condition is used once, so that those with a repeated type pair up in order.
    let mut unpaired: Vec<_> = old.conditions().iter().collect();
    for condition in new.conditions_mut() {
        let Some(index) = unpaired.iter().position(|old| old.type_() == condition.type_()) else { continue };
        let old = unpaired.remove(index);
        if old.status() == condition.status() {
            condition.copy_transition_time(old);
        }
        if same_status_reason_and_message(old, condition) {
            condition.copy_update_time(old);
        }
    }
}

pub(crate) fn same_status_reason_and_message<C: Shape>(one: &C, other: &C) -> bool {
    one.status() == other.status() && one.reason() == other.reason() && one.message() == other.message()
}
