//! Decides which differences between a run and the clean runs are findings. No I/O.
//!
//! A run whose operator has missed a step is compared leniently, because some objects rightly depend on what it saw.

use super::{
    Check, Point,
    baseline::Baseline,
    check::Skipped,
    difference::{Difference, DifferenceKind, Wording},
    state::{FieldIds, Lifetime, State},
};

pub(super) struct Comparison<'a> {
    pub point: Option<&'a Point>,
    pub skipped: &'a Skipped,
    /// The fields that change within some clean run.
    pub changing: &'a FieldIds,
    /// Whether the scenario has deleted an object in this step, and in any step so far.
    pub is_delete_step: bool,
    pub has_deleted: bool,
}

/// What differs, and the check that the user can turn off.
pub(super) struct Mismatch {
    pub heading: &'static str,
    pub differences: Vec<Difference>,
    pub check: Option<Check>,
}

impl Comparison<'_> {
    pub fn mismatch(&self, baseline: &Baseline, state: &State, is_end: bool) -> Option<Mismatch> {
        let misses_steps = self.point.is_some_and(Point::misses_steps);
        if misses_steps && !baseline.new_problems.is_disjoint(&state.problems) {
            return None;
        }
        let (heading, wording, check) = match (self.is_fresh(), self.is_delete_step) {
            (true, true) => ("the delete leaves something behind", Wording::DELETE, Some(Check::Delete)),
            (true, false) => ("the update differs from a fresh create", Wording::UPDATE, Some(Check::Update)),
            _ => ("the run differs from the clean one", Wording::FAULT, self.point.and_then(Point::check)),
        };
        let counts = |difference: &Difference| {
            !(check.is_some_and(|check| self.skipped.has(check, &difference.object.kind))
                || misses_steps && self.depends_on_history(difference))
        };
        let mut differences: Vec<_> =
            baseline.differences(state, wording).into_iter().filter(counts).collect();
        if !self.is_fresh() && (is_end || !differences.is_empty()) {
            differences.extend(baseline.excesses(state).into_iter().filter(counts));
        }
        if !differences.is_empty() {
            return Some(Mismatch { heading, differences, check });
        }
        let mut differences = baseline.regenerated(state, self.changing);
        differences.retain(|it| {
            !self.is_fresh() && counts(it) && !self.skipped.has(Check::StableValue, &it.object.kind)
        });
        let heading = "a value has changed that no clean run changes";
        (!differences.is_empty()).then_some(Mismatch {
            heading,
            differences,
            check: Some(Check::StableValue),
        })
    }

    fn is_fresh(&self) -> bool {
        matches!(self.point, Some(Point::FreshCreate { .. }))
    }

    /// Whether an operator that has missed a step may rightly cause this difference.
    fn depends_on_history(&self, Difference { object, kind, .. }: &Difference) -> bool {
        let is_missing = *kind == DifferenceKind::Missing;
        let is_field = *kind == DifferenceKind::Field;
        // A child that stays behind has whatever content the operator last saw. One that a fresh create makes is desired.
        let may_stay = is_missing || !self.is_fresh();
        let is_left_by_delete = is_missing && self.is_delete_step && self.is_fresh();
        let may_be_a_leak = *kind == DifferenceKind::Extra && self.has_deleted && !self.is_fresh();
        let by_lifetime = match object.lifetime {
            Lifetime::Maintained => false,
            Lifetime::CreatedOnce => is_field,
            Lifetime::Kept => may_stay,
            Lifetime::Finished { has_owner } => has_owner || !is_left_by_delete,
            Lifetime::Foreign => true,
        };
        *kind != DifferenceKind::Regenerated
            && (by_lifetime
                || self.skipped.has(Check::Update, &object.kind) && !is_left_by_delete && !may_be_a_leak
                || self.skipped.has(Check::Delete, &object.kind) && self.has_deleted && may_stay)
    }
}
