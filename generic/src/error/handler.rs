//! How a handler says that it failed, has nothing to do, or is not done yet.

use std::{error::Error, fmt, sync::Arc, time::Duration};

use kube::core::Status;

use crate::{CacheError, ClientError, Object, object::Passed};

type BoxError = Box<dyn Error + Send + Sync>;

/// An error that counts as success wherever it stands in an error's chain of sources.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[doc(alias = "ErrSkip", alias = "ErrIgnore")]
pub struct Skip;

/// `anyhow` hides the type of its outermost error but not of that error's source, so `Skip` has one to be found by.
#[derive(Debug, thiserror::Error)]
#[error("skipped")]
struct Skipped;

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Skipped.fmt(f)
    }
}

impl Error for Skip {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&Skipped)
    }
}

/// What a handler fails with. `?` makes one from any error, and so does `.into()` from a string.
///
/// A failure is logged and the key is retried with backoff. A conflict is logged only from the 11th attempt.
pub struct HandlerError(Box<Details>);

struct Details {
    /// Absent for a plain "not yet".
    source: Option<BoxError>,
    retry_after: Option<Duration>,
    reason: Option<String>,
    passed: Option<Arc<dyn Passed>>,
}

/// What the controller does about a [`HandlerError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Skipped,
    /// Nothing is wrong; run again at the given time.
    NotYet,
    /// The handler worked from old data. Retried, and not reported.
    Stale,
    Failed,
}

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        Self(Box::new(Details { source: Some(error.into()), retry_after: None, reason: None, passed: None }))
    }
}

impl HandlerError {
    /// Nothing to do: no retry and no log. From a remove handler it means "not yet", and the key runs again in 5 s.
    pub fn skip() -> Self {
        Skip.into()
    }

    /// Not done yet: the key runs again after `delay`. It is no failure, so it is not logged and sets no condition.
    pub fn retry_after(delay: Duration) -> Self {
        Self(Box::new(Details { source: None, retry_after: Some(delay), reason: None, passed: None }))
    }

    /// Retries this failure after `delay` instead of after the backoff.
    #[must_use]
    pub fn with_retry_after(mut self, delay: Duration) -> Self {
        self.0.retry_after = Some(delay);
        self
    }

    /// Sets the reason that a status handler's condition gets, in place of `Error`.
    #[must_use]
    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        self.0.reason = Some(reason.into());
        self
    }

    /// Passes `object` to the next handler in spite of the failure. An object that was saved is passed on anyway.
    #[must_use]
    pub fn with_object<K: Object>(mut self, object: Arc<K>) -> Self {
        self.0.passed = Some(object);
        self
    }

    /// From a status or generating handler: fails, and still writes `status`.
    pub fn with_status<S>(self, status: S) -> StatusError<S> {
        StatusError { error: self, status: Some(Box::new(status)) }
    }

    /// The reason for the condition, if one was set.
    pub fn reason(&self) -> Option<&str> {
        self.0.reason.as_deref()
    }

    /// When the handler asked to run again.
    pub fn retry_delay(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// The first error of type `E` in the chain of sources.
    pub fn find<E: Error + 'static>(&self) -> Option<&E> {
        find_in(self.0.source.as_deref()?)
    }

    /// Whether it is, or wraps, [`Skip`]. So is a pass of apply in which nothing went wrong but that hooks skipped.
    pub fn is_skip(&self) -> bool {
        let skips = |failure: &remuda_apply::Error| match failure {
            remuda_apply::Error::Hook { cause, .. } => find_in::<Skipped>(cause.as_ref()).is_some(),
            _ => false,
        };
        self.find::<Skipped>().is_some()
            || self.find::<remuda_apply::Error>().is_some_and(|error| error.failures().iter().all(skips))
    }

    /// Whether it is, or wraps, a conflict of resourceVersions.
    pub fn is_conflict(&self) -> bool {
        let status = self.find::<Status>().or_else(|| self.find::<Box<Status>>().map(|status| &**status));
        // A server-side apply that meets another manager gets the same status, and no retry will help it.
        let is_stale = |status: &Status| {
            status.is_conflict()
                && status
                    .details
                    .iter()
                    .flat_map(|details| &details.causes)
                    .all(|cause| cause.reason != "FieldManagerConflict")
        };
        status.is_some_and(is_stale)
            || self.find::<remuda_apply::Error>().is_some_and(|error| error.is_conflict())
    }

    /// Whether it is, or wraps, a [`ClientError`] for a missing object.
    pub fn is_not_found(&self) -> bool {
        self.find::<ClientError>().is_some_and(ClientError::is_not_found)
    }

    pub(crate) fn verdict(&self) -> Verdict {
        if self.0.source.is_none() {
            Verdict::NotYet
        } else if self.is_skip() {
            Verdict::Skipped
        } else if self.is_conflict() || matches!(self.find(), Some(CacheError::NotFilled { .. })) {
            Verdict::Stale
        } else {
            Verdict::Failed
        }
    }

    pub(crate) fn take_passed(&mut self) -> Option<Arc<dyn Passed>> {
        self.0.passed.take()
    }
}

fn find_in<'a, E: Error + 'static>(first: &'a (dyn Error + 'static)) -> Option<&'a E> {
    std::iter::successors(Some(first), |error| (*error).source())
        .take(32)
        .find_map(|error| error.downcast_ref())
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.source {
            Some(source) => f.write_str(&remuda_rest::describe_chain(source.as_ref())),
            None => write!(f, "not done yet; running again in {:?}", self.0.retry_after.unwrap_or_default()),
        }
    }
}

impl fmt::Debug for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HandlerError({self})")
    }
}

/// What a status or generating handler fails with. The old status stays unless [`HandlerError::with_status`] gave one.
pub struct StatusError<S> {
    /// The failure.
    pub error: HandlerError,
    /// The status to write in spite of it.
    pub status: Option<Box<S>>,
}

impl<S, E: Into<BoxError>> From<E> for StatusError<S> {
    fn from(error: E) -> Self {
        HandlerError::from(error).into()
    }
}

impl<S> From<HandlerError> for StatusError<S> {
    fn from(error: HandlerError) -> Self {
        Self { error, status: None }
    }
}

impl<S> fmt::Display for StatusError<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<S> fmt::Debug for StatusError<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StatusError({self})")
    }
}
