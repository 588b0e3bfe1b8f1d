//! Why a run has ended early, before that is turned into a finding.

use crate::Error;

pub(super) enum RunError {
    Failed(Failure),
    Unsettled(Failure),
    /// The run's fault could not be injected.
    Unreached(&'static str),
    /// The test environment failed.
    Broken(Error),
}

/// The text may still hold the value of a Secret.
#[derive(Clone)]
pub(super) struct Failure {
    /// What went wrong, and then the details.
    pub lines: Vec<String>,
    /// How to turn the check off.
    pub advice: Option<String>,
}

impl Failure {
    pub fn new(heading: String, details: Vec<String>) -> Self {
        Self { lines: [heading].into_iter().chain(details).collect(), advice: None }
    }
}

impl RunError {
    /// Adds `advice` to a failure that has none.
    pub fn or_advise(mut self, advice: Option<String>) -> Self {
        if let Self::Failed(failure) | Self::Unsettled(failure) = &mut self {
            failure.advice = failure.advice.take().or(advice);
        }
        self
    }

    /// Fails if the fault is the test environment's.
    pub fn into_failure(self) -> Result<Failure, Error> {
        match self {
            Self::Failed(failure) | Self::Unsettled(failure) => Ok(failure),
            Self::Unreached(why) => Ok(Failure::new(why.to_owned(), Vec::new())),
            Self::Broken(error) => Err(error),
        }
    }
}

impl From<Error> for RunError {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}
