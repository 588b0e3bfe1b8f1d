//! Builds an [`Apply`] from a mock, and prepares the arguments that its operations pass to the mock.

use std::sync::Arc;

use remuda_rest::{__private::RestInternals, Rest};

use super::{Apply, Shared};
use crate::{
    ObjectSet, Result,
    mock::{MockApply, Target},
    options::Options,
    set::{PassMode, Set},
};

impl From<MockApply> for Apply {
    fn from(mock: MockApply) -> Self {
        let shared = Shared { mock: Some(mock), ..Shared::new(Rest::disconnected()) };
        Self { shared: Arc::new(shared), options: Options::default() }
    }
}

impl Apply {
    /// Describes the set for the mock. Like a real pass, it fails if the set has no id and no owner.
    pub(super) fn target(&self) -> Result<Target> {
        Set::new(&self.options, &self.shared.memory, PassMode::CleanUp)?;
        Ok(Target(self.options.clone()))
    }

    /// Runs the injectors, and like a real pass fails if an object could not be added.
    pub(super) fn checked(&self, desired: &ObjectSet) -> Result<ObjectSet> {
        let desired = self.inject(desired)?.unwrap_or_else(|| desired.clone());
        desired.entries()?;
        Ok(desired)
    }
}
