//! An [`Apply`] whose operations a mock answers.

use std::sync::Arc;

use remuda_rest::{__private::RestInternals, Rest};

use super::{Apply, Shared};
use crate::{
    ObjectSet, Result,
    mock::{MockApply, Target},
    options::Options,
    set::{Goal, Set},
};

impl From<MockApply> for Apply {
    fn from(mock: MockApply) -> Self {
        let shared = Shared { mock: Some(mock), ..Shared::new(Rest::disconnected()) };
        Self { shared: Arc::new(shared), options: Options::default() }
    }
}

impl Apply {
    /// Fails as a pass would, if the set has no name.
    pub(super) fn target(&self) -> Result<Target> {
        Set::new(&self.options, &self.shared.memory, Goal::CleanUp)?;
        Ok(Target(self.options.clone()))
    }

    /// What a pass would be given.
    pub(super) fn checked(&self, desired: &ObjectSet) -> Result<ObjectSet> {
        let desired = self.inject(desired)?.unwrap_or_else(|| desired.clone());
        desired.entries()?;
        Ok(desired)
    }
}
