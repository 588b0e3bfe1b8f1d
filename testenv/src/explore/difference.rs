//! A difference between a run and the clean runs, and the words in which a finding names the two sides.

use std::fmt;

use super::state::ObjectInfo;

/// One way in which a run differs from the clean runs.
pub(super) struct Difference {
    pub label: String,
    pub object: ObjectInfo,
    pub kind: DifferenceKind,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DifferenceKind {
    /// The run lacks an object that the clean runs have.
    Missing,
    /// The run has, or has had, an object more.
    Extra,
    Field,
    /// A value that varies between runs has changed, or no longer equals its copy.
    Regenerated,
}

/// How a difference names the two sides.
#[derive(Clone, Copy)]
pub(super) struct Wording {
    /// Follows a value of the run that is compared.
    pub here: &'static str,
    /// Follows a value of the clean runs.
    pub clean: &'static str,
    pub missing: &'static str,
    pub extra: &'static str,
}

impl Wording {
    pub const FAULT: Self = Self {
        here: "",
        clean: "in the clean run",
        missing: "the clean run writes it, and here it is missing",
        extra: "it is left here, and not in the clean run",
    };
    pub const UPDATE: Self = Self {
        here: " after a fresh create",
        clean: "after the update",
        missing: "it is left after the update, and a fresh create does not make it",
        extra: "a fresh create makes it, and after the update it is missing",
    };
    pub const DELETE: Self = Self {
        here: " if the deleted object never existed",
        clean: "after the delete",
        missing: "it is left after the delete, and is not marked to stay",
        extra: "the delete has removed it, although the remaining objects need it",
    };
    pub const DRIFT: Self =
        Self { clean: "before the deletion", missing: "it has not come back", ..Self::FAULT };
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.label, self.text)
    }
}
