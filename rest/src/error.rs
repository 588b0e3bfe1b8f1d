//! [`Error`], the failure of a request to the API server, and the methods that tell its causes apart.

use std::{fmt, time::Duration};

use kube::core::Status;

use crate::{
    DecodeError, Key, ResourceType, Verb,
    refusal::{DeniedBy, advice, message},
};

/// The result of a request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed request: what was attempted, on which object, and why it failed.
#[derive(Debug, Clone)]
pub struct Error(Box<Failure>);

#[derive(Debug, Clone)]
struct Failure {
    action: String,
    kind: ErrorKind,
    advice: Option<String>,
}

/// Why a request failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The server refused the request with this `Status`.
    #[error("{}", if .0.message.is_empty() { &.0.reason } else { &.0.message })]
    Refused(Box<Status>),
    /// The server does not serve this kind.
    #[error("the server does not serve this kind; install its CRD, or check the API version")]
    NotServed,
    /// No complete response came in time. A write may or may not have happened.
    #[error("no answer from the API server within {0:?}")]
    TimedOut(Duration),
    /// The connection failed. A write may or may not have happened.
    #[error("the connection to the API server failed: {0}")]
    Connection(String),
    /// The response does not fit the Rust type.
    #[error(transparent)]
    Decode(#[from] DecodeError),
    /// The request or the client's configuration is malformed, so nothing was sent.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// An error that reads `cannot <action>: <kind>`.
    pub fn new(action: impl fmt::Display, kind: ErrorKind) -> Self {
        Self(Box::new(Failure { action: action.to_string(), kind, advice: None }))
    }

    /// The failure of `verb` on one object, or on a collection.
    pub fn request(verb: Verb, resource: &ResourceType, key: Option<&Key>, kind: ErrorKind) -> Self {
        let action = match key {
            Some(key) => format!("{verb} {resource} {key}"),
            None => format!("{verb} {resource}"),
        };
        Self::new(action, kind).with_rbac_advice(advice::grant)
    }

    /// If RBAC denied the request, adds the advice that `word` makes of the server's message.
    pub(crate) fn with_rbac_advice(self, word: impl FnOnce(&str) -> Option<String>) -> Self {
        let denial = self.status().filter(|status| DeniedBy::of(status) == Some(DeniedBy::Rbac));
        match denial.and_then(|status| word(&status.message)) {
            Some(advice) => self.with_advice(advice),
            None => self,
        }
    }

    pub(crate) fn with_advice(mut self, advice: String) -> Self {
        self.0.advice = Some(advice);
        self
    }

    /// The error that the server gives for a missing object. For mocks.
    pub fn not_found(name: &str) -> Self {
        Self::refusal(404, "NotFound", name, "not found")
    }

    /// The error that the server gives for a stale resourceVersion. For mocks.
    pub fn conflict(name: &str) -> Self {
        Self::refusal(409, "Conflict", name, "the object has been modified")
    }

    /// The error that the server gives for a name that is taken. For mocks.
    pub fn already_exists(name: &str) -> Self {
        Self::refusal(409, "AlreadyExists", name, "already exists")
    }

    /// The error that the server gives for a request that RBAC denies. For mocks.
    pub fn forbidden(name: &str) -> Self {
        Self::refusal(403, "Forbidden", name, "forbidden")
    }

    fn refusal(code: u16, reason: &str, name: &str, message: &str) -> Self {
        Self::new(
            format_args!("access {name}"),
            ErrorKind::Refused(Status::failure(message, reason).with_code(code).boxed()),
        )
    }

    /// What was attempted, such as `create v1 secrets shop/web`.
    pub fn action(&self) -> &str {
        &self.0.action
    }

    /// Why the request failed.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The server's `Status`, if it refused the request. For a Secret, any value that it quoted is removed.
    pub fn status(&self) -> Option<&Status> {
        match self.kind() {
            ErrorKind::Refused(status) => Some(status),
            _ => None,
        }
    }

    /// The server said that the object does not exist. False when it does not serve the kind at all.
    pub fn is_not_found(&self) -> bool {
        self.status().is_some_and(Status::is_not_found)
    }

    /// The server does not serve the kind, or not in this version.
    pub fn is_not_served(&self) -> bool {
        matches!(self.kind(), ErrorKind::NotServed)
    }

    /// The object changed since it was read.
    pub fn is_conflict(&self) -> bool {
        self.status().is_some_and(Status::is_conflict)
    }

    /// The name is taken.
    pub fn is_already_exists(&self) -> bool {
        self.status().is_some_and(Status::is_already_exists)
    }

    /// RBAC or admission denied the request.
    pub fn is_forbidden(&self) -> bool {
        self.status().is_some_and(Status::is_forbidden)
    }

    /// Nothing can be created in the namespace, since it is being deleted.
    pub fn is_namespace_terminating(&self) -> bool {
        let details = self.status().and_then(|status| status.details.as_ref());
        details
            .is_some_and(|details| details.causes.iter().any(|cause| cause.reason == "NamespaceTerminating"))
    }

    /// No object of the kind can be created, since its CRD is being deleted.
    pub fn is_crd_terminating(&self) -> bool {
        self.status()
            .is_some_and(|status| status.message.contains("custom resource definition is terminating"))
    }

    /// The object failed the server's validation.
    pub fn is_invalid(&self) -> bool {
        self.status().is_some_and(Status::is_invalid)
    }

    /// An admission webhook refused the request. A webhook chooses the code and the causes, so they may look like the
    /// API server's own.
    pub fn is_denied_by_webhook(&self) -> bool {
        self.status().and_then(DeniedBy::of) == Some(DeniedBy::Webhook)
    }

    /// The fields for which the server refused a write under strict validation, such as `spec.containers[0].imag`.
    pub fn unknown_fields(&self) -> Vec<String> {
        self.status().and_then(|status| message::unknown_fields(&status.message)).unwrap_or_default()
    }

    /// The resourceVersion or continue token is too old.
    pub fn is_expired(&self) -> bool {
        self.status().is_some_and(|status| status.code == 410)
    }

    /// How long the server asked the client to wait before a retry.
    pub fn retry_after(&self) -> Option<Duration> {
        let seconds = self.status()?.details.as_ref()?.retry_after_seconds;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.0.action, self.0.kind)?;
        self.0.advice.as_ref().map_or(Ok(()), |advice| write!(f, "; {advice}"))
    }
}

impl std::error::Error for Error {
    /// A conflict has the server's `Status` as its source, so that it can still be recognized inside an
    /// `anyhow::Error`.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.status().filter(|status| status.is_conflict()).map(|status| status as _)
    }
}

/// An error's text followed by that of each cause which it does not already include.
pub fn describe_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).take(16) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
