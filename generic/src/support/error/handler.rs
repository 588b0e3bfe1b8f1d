//! How a handler says that it failed, has nothing to do, or is not done yet.

use std::{error::Error, fmt, sync::Arc, time::Duration};

use kube::core::Status;

use super::CacheError;
use crate::{ClientError, Object, support::AnyObject};

type BoxError = Box<dyn Error + Send + Sync>;

const NOT_YET: &str = "not done yet";

/// An error that counts as success wherever it stands in an error's chain of sources.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[doc(alias = "ErrSkip", alias = "ErrIgnore")]
pub struct Skip;

/// The source of [`Skip`]. `anyhow` hides the type of its outermost error, so `Skip` is recognized by this source
/// instead.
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
/// A failure is logged and the key is retried with backoff, unless it is [terminal](Self::terminal). A conflict is logged only from the 11th attempt.
///
/// `.into()` converts it to the `Box<dyn Error + Send + Sync>` that a hook of apply returns. With the feature `anyhow`,
/// `?` converts it to an `anyhow::Error`. Converted back, it still has its delay, reason and message, and its meaning as a
/// skip, a terminal error or a "not yet". It does not implement [`Error`], because `?` could then not make one from every error.
pub struct HandlerError(Box<Details>);

struct Details {
    /// Absent for a plain "not yet".
    source: Option<BoxError>,
    retry: RetryRequest,
    passed: Option<Arc<dyn AnyObject>>,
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

// With the bound `E: Into<BoxError>`, the `Into` below would make this overlap with `From<T> for T`.
impl<E> From<E> for HandlerError
where
    BoxError: From<E>,
{
    fn from(error: E) -> Self {
        match BoxError::from(error).downcast::<Carrier>() {
            Ok(carrier) => carrier.0.0,
            Err(source) => {
                let retry = RetryRequest::found_in(source.as_ref()).unwrap_or_default();
                Self(Box::new(Details { source: Some(source), retry, passed: None }))
            }
        }
    }
}

#[allow(
    clippy::from_over_into,
    reason = "`From` would make the conversion above overlap with `From<T> for T`"
)]
impl Into<BoxError> for HandlerError {
    fn into(self) -> BoxError {
        match *self.0 {
            Details { source: Some(source), retry, .. } if retry == RetryRequest::default() => source,
            details => Box::new(Carrier(Carried(Self(Box::new(details))))),
        }
    }
}

#[cfg(feature = "anyhow")]
impl From<HandlerError> for anyhow::Error {
    fn from(error: HandlerError) -> Self {
        Self::from_boxed(error.into())
    }
}

impl HandlerError {
    /// Nothing to do: no retry and no log. From a remove handler it means "not yet", and the key runs again in 5 s.
    pub fn skip() -> Self {
        Skip.into()
    }

    /// A failure that no retry can cure, such as a mistake in the spec. It is logged and sets the condition, and the key
    /// runs again only when the object or something that it read changes, or at a resync.
    #[doc(alias = "TerminalError", alias = "permanent")]
    pub fn terminal(error: impl Into<Self>) -> Self {
        let mut error: Self = error.into();
        let retry = &mut error.0.retry;
        (retry.is_terminal, retry.not_yet, retry.retry_after) = (true, false, None);
        error
    }

    /// Not done yet: the key runs again after `delay`, with up to a tenth added at random, and at most 10 s. It is no
    /// failure, so it is not logged. It sets no condition unless it has a [reason](Self::with_reason) or a
    /// [message](Self::with_message).
    pub fn retry_after(delay: Duration) -> Self {
        let retry = RetryRequest { not_yet: true, retry_after: Some(delay), ..RetryRequest::default() };
        Self(Box::new(Details { source: None, retry, passed: None }))
    }

    /// Retries this failure after `delay` instead of after the backoff.
    #[must_use]
    pub fn with_retry_after(mut self, delay: Duration) -> Self {
        self.0.retry.retry_after = Some(delay);
        self.0.retry.is_terminal = false;
        self
    }

    /// Sets the reason that a status handler's condition gets, in place of `Error`.
    ///
    /// On a [`retry_after`](Self::retry_after) it says what is awaited, and turns the condition `False`.
    #[must_use]
    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        self.0.retry.reason = Some(reason.into());
        self
    }

    /// Sets the message that a status handler's condition gets, in place of the error's text.
    ///
    /// On a [`retry_after`](Self::retry_after) it turns the condition `False`, with the reason `Waiting` unless it has
    /// another. Each new message costs a status write, so put no clock or counter in it.
    #[must_use]
    pub fn with_message(mut self, message: impl Into<String>) -> Self {
        self.0.retry.message = Some(message.into());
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
        self.0.retry.reason.as_deref()
    }

    /// The message for the condition, if one was set.
    pub fn message(&self) -> Option<&str> {
        self.0.retry.message.as_deref()
    }

    /// Whether it is a [`retry_after`](Self::retry_after), and so no failure.
    pub fn is_not_yet(&self) -> bool {
        self.0.retry.not_yet
    }

    /// Whether it is a [terminal](Self::terminal) failure. A conflict or an unfilled cache never is, since it passes.
    pub fn is_terminal(&self) -> bool {
        self.0.retry.is_terminal && self.verdict() == Verdict::Failed
    }

    /// When the handler asked to run again.
    pub fn retry_delay(&self) -> Option<Duration> {
        self.0.retry.retry_after
    }

    /// The first error of type `E` in the chain of sources.
    pub fn find<E: Error + 'static>(&self) -> Option<&E> {
        find_in(self.0.source.as_deref()?)
    }

    /// Whether the error is, or wraps, [`Skip`]. An error of apply counts too, if its only failures are hooks that
    /// skipped.
    pub fn is_skip(&self) -> bool {
        let only_hooks_skipped = |error: &remuda_apply::Error| error.failures().iter().all(is_skipping_hook);
        self.find::<Skipped>().is_some() || self.find().is_some_and(only_hooks_skipped)
    }

    /// Whether it is, or wraps, a conflict of resourceVersions.
    pub fn is_conflict(&self) -> bool {
        let status = self.find::<Status>().or_else(|| self.find::<Box<Status>>().map(|status| &**status));
        // A server-side apply that conflicts with another field manager is a 409 too, but no retry will help it.
        let is_stale = |status: &Status| {
            let mut causes = status.details.iter().flat_map(|details| &details.causes);
            status.is_conflict() && causes.all(|cause| cause.reason != "FieldManagerConflict")
        };
        status.is_some_and(is_stale)
            || self.find::<remuda_apply::Error>().is_some_and(|error| error.is_conflict())
    }

    /// Whether it is, or wraps, a [`ClientError`] for a missing object.
    pub fn is_not_found(&self) -> bool {
        self.find::<ClientError>().is_some_and(ClientError::is_not_found)
    }

    pub(crate) fn verdict(&self) -> Verdict {
        if self.0.retry.not_yet {
            Verdict::NotYet
        } else if self.is_skip() {
            Verdict::Skipped
        } else if self.is_conflict()
            || matches!(self.find(), Some(CacheError::NotFilled { .. } | CacheError::LeftScope { .. }))
        {
            Verdict::Stale
        } else {
            Verdict::Failed
        }
    }

    /// The message for the status condition, if this error turns the condition `False`.
    pub(crate) fn condition_message(&self) -> Option<String> {
        let given = self.message().map(str::to_owned);
        match self.verdict() {
            Verdict::Failed => given.or_else(|| Some(self.to_string())),
            // The delay is left out. It may differ on each run, and each new message would cost a status write.
            Verdict::NotYet => given.or(self.reason().map(|_| NOT_YET.to_owned())),
            Verdict::Skipped | Verdict::Stale => None,
        }
    }

    pub(crate) fn take_passed(&mut self) -> Option<Arc<dyn AnyObject>> {
        self.0.passed.take()
    }
}

fn find_in<'a, E: Error + 'static>(first: &'a (dyn Error + 'static)) -> Option<&'a E> {
    let next = |error: &&'a (dyn Error + 'static)| match error.downcast_ref() {
        Some(Carried(carried)) => carried.0.source.as_deref().map(|source| source as _),
        None => (*error).source(),
    };
    std::iter::successors(Some(first), next).take(32).find_map(|error| error.downcast_ref())
}

/// How a handler asked to be retried.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct RetryRequest {
    not_yet: bool,
    is_terminal: bool,
    retry_after: Option<Duration>,
    reason: Option<String>,
    message: Option<String>,
}

impl RetryRequest {
    /// Finds the request of a `HandlerError` that `error` wraps, or that hooks of apply returned.
    fn found_in(error: &(dyn Error + 'static)) -> Option<Self> {
        match find_in(error) {
            Some(Carried(carried)) => Some(carried.0.retry.clone()),
            None => Self::of_pass(find_in(error)?),
        }
    }

    /// Combines the failures of one apply, ignoring skips. The result is "not yet" or terminal only if every failure
    /// is. It has a delay only if every failure has one, and then the shortest.
    fn of_pass(error: &remuda_apply::Error) -> Option<Self> {
        let mut asked = false;
        let mut retries = Vec::new();
        for failure in error.failures().iter().filter(|failure| !is_skipping_hook(failure)) {
            let of_hook = match failure {
                remuda_apply::Error::Hook { cause, .. } => Self::found_in(cause.as_ref()),
                _ => None,
            };
            asked |= of_hook.is_some();
            let of_apply =
                Self { not_yet: failure.is_pending(), retry_after: failure.retry_after(), ..Self::default() };
            retries.push(of_hook.unwrap_or(of_apply));
        }
        let not_yet = retries.iter().all(|retry| retry.not_yet);
        asked.then(|| Self {
            not_yet,
            is_terminal: retries.iter().all(|retry| retry.is_terminal),
            message: retries.iter().filter(|_| not_yet).find_map(|retry| retry.message.clone()),
            retry_after: retries.iter().map(|retry| retry.retry_after).min().flatten(),
            // If something failed, the reason must come from a failure, and not from a hook that only waits.
            reason: retries
                .into_iter()
                .filter(|retry| retry.not_yet == not_yet)
                .find_map(|retry| retry.reason),
        })
    }
}

fn is_skipping_hook(failure: &remuda_apply::Error) -> bool {
    matches!(failure, remuda_apply::Error::Hook { cause, .. } if find_in::<Skipped>(cause.as_ref()).is_some())
}

/// Wraps a `HandlerError` as an [`Error`] without losing its [`RetryRequest`]. Like [`Skip`], it is recognized by its
/// source.
#[derive(Debug, thiserror::Error)]
struct Carrier(#[source] Carried);

/// The source of a [`Carrier`]. It displays the retry request, while the `Carrier` displays the original error.
#[derive(Debug)]
struct Carried(HandlerError);

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Carried(carried)) = self;
        match &carried.0.source {
            Some(source) => source.fmt(f),
            None => f.write_str(carried.message().unwrap_or(NOT_YET)),
        }
    }
}

impl fmt::Display for Carried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.reason() {
            Some(reason) => write!(f, "reason {reason}"),
            None if self.0.is_terminal() => f.write_str("not to be tried again"),
            None => f.write_str("to be tried again"),
        }
    }
}

impl Error for Carried {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        let Self(carried) = self;
        carried.0.source.as_ref()?.source()
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let delay = self.retry_delay().unwrap_or_default();
        let awaited = self.message().unwrap_or(NOT_YET);
        match (&self.0.source, self.reason()) {
            (Some(source), _) => f.write_str(&remuda_rest::describe_chain(source.as_ref())),
            (None, Some(reason)) => write!(f, "{awaited} ({reason}); running again in {delay:?}"),
            (None, None) => write!(f, "{awaited}; running again in {delay:?}"),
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

impl<S, E> From<E> for StatusError<S>
where
    BoxError: From<E>,
{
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
