//! [`Refusal`], the error of an admission handler, and the `Status` that reports it in the wording of the API server's
//! own validation.

use std::fmt;

use kube::core::{
    Status,
    response::{StatusCause, StatusDetails},
};
use remuda_generic::HandlerError;
use remuda_rest::DecodeError;
use serde::Serialize;

const MOST_CAUSES: usize = 100;
const LONGEST_VALUE: usize = 256;
const WITHHELD: &str = "its error is withheld, since it may quote the Secret";

/// Why a handler does not admit a write.
///
/// A field is named by its path in the JSON, such as `spec.ports[0].name` or `data[app.conf]`. `?` makes a refusal from
/// any error, which then counts as a failure of the webhook and not as a fault of the object.
pub struct Refusal(pub(super) Reason);

pub(super) enum Reason {
    Fields(Vec<Cause>),
    Denied(String),
    Undecodable(DecodeError),
    /// An error that the handler returned, which may quote the object.
    Handler(String),
    /// A failure in this crate, such as a timeout. Its text never quotes the object.
    Internal(String),
}

/// One invalid field, like Kubernetes' `field.Error`.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Cause {
    pub field: String,
    reason: &'static str,
    label: &'static str,
    pub value: Option<String>,
    detail: String,
}

impl Cause {
    fn message(&self, is_secret: bool) -> String {
        let value = self.value.as_deref().filter(|_| !is_secret).map(|value| match value.len() {
            ..=LONGEST_VALUE => value.to_owned(),
            _ => format!("{}...", &value[..value.floor_char_boundary(LONGEST_VALUE)]),
        });
        let parts = [self.label, value.as_deref().unwrap_or_default(), &self.detail];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    }
}

impl Refusal {
    /// `field` has an invalid `value`. For a Secret the value is left out of the message.
    pub fn invalid(field: impl Into<String>, value: impl Serialize, why: impl fmt::Display) -> Self {
        let value = serde_json::to_string(&value).ok();
        Self::field(field.into(), "FieldValueInvalid", "Invalid value", value, why)
    }

    /// `field` is missing.
    pub fn required(field: impl Into<String>, why: impl fmt::Display) -> Self {
        Self::field(field.into(), "FieldValueRequired", "Required value", None, why)
    }

    /// `field` may not be set, or not to this value.
    pub fn forbidden(field: impl Into<String>, why: impl fmt::Display) -> Self {
        Self::field(field.into(), "FieldValueForbidden", "Forbidden", None, why)
    }

    /// The whole request is not allowed, for example for this user. The client gets a 403.
    pub fn denied(why: impl fmt::Display) -> Self {
        Self(Reason::Denied(why.to_string()))
    }

    /// Passes if all of `checks` passed, and otherwise refuses with all their fields. If a refusal names no field, it
    /// is returned alone.
    pub fn all(checks: impl IntoIterator<Item = Result<(), Self>>) -> Result<(), Self> {
        let mut all = Vec::new();
        for refusal in checks.into_iter().filter_map(Result::err) {
            match refusal.0 {
                Reason::Fields(causes) => all.extend(causes),
                other => return Err(Self(other)),
            }
        }
        if all.is_empty() { Ok(()) } else { Err(Self(Reason::Fields(all))) }
    }

    /// The paths of the fields at fault.
    pub fn fields(&self) -> Vec<&str> {
        match &self.0 {
            Reason::Fields(causes) => causes.iter().map(|cause| &*cause.field).collect(),
            Reason::Undecodable(error) => vec![error.path()],
            _ => Vec::new(),
        }
    }

    fn field(
        field: String,
        reason: &'static str,
        label: &'static str,
        value: Option<String>,
        detail: impl fmt::Display,
    ) -> Self {
        Self(Reason::Fields(vec![Cause { field, reason, label, value, detail: detail.to_string() }]))
    }

    pub(super) fn immutable(field: &str) -> Self {
        Self::field(field.to_owned(), "FieldValueInvalid", "Invalid value", None, "field is immutable")
    }

    pub(crate) fn undecodable(error: DecodeError) -> Self {
        Self(Reason::Undecodable(error))
    }

    pub(crate) fn internal(why: impl fmt::Display) -> Self {
        Self(Reason::Internal(why.to_string()))
    }

    /// Whether the webhook is at fault, and not the request.
    pub(super) fn is_failure(&self) -> bool {
        matches!(self.0, Reason::Handler(_) | Reason::Internal(_))
    }

    fn causes(&self, is_secret: bool) -> Vec<StatusCause> {
        let cause = |field: &str, reason: &str, message| StatusCause {
            field: field.to_owned(),
            reason: reason.to_owned(),
            message,
        };
        match &self.0 {
            Reason::Fields(causes) => {
                let shown = causes.iter().take(MOST_CAUSES);
                shown.map(|fault| cause(&fault.field, fault.reason, fault.message(is_secret))).collect()
            }
            Reason::Undecodable(error) => {
                vec![cause(error.path(), "FieldValueTypeInvalid", format!("Invalid value: {error}"))]
            }
            _ => Vec::new(),
        }
    }

    /// The message for the client and the log. With `is_secret`, it quotes no value.
    pub(super) fn describe(&self, is_secret: bool) -> String {
        match &self.0 {
            Reason::Denied(why) => why.clone(),
            Reason::Handler(_) if is_secret => format!("the webhook failed: {WITHHELD}"),
            Reason::Handler(why) | Reason::Internal(why) => format!("the webhook failed: {why}"),
            Reason::Fields(_) | Reason::Undecodable(_) => {
                let causes = self.causes(is_secret).into_iter();
                let lines: Vec<_> =
                    causes.map(|cause| format!("{}: {}", cause.field, cause.message)).collect();
                if let [only] = &*lines { only.clone() } else { format!("[{}]", lines.join(", ")) }
            }
        }
    }

    pub(super) fn status(&self, group: &str, kind: &str, name: &str, is_secret: bool) -> Status {
        let why = self.describe(is_secret);
        match &self.0 {
            Reason::Denied(_) => Status::failure(&why, "Forbidden").with_code(403),
            Reason::Handler(_) | Reason::Internal(_) => Status::failure(&why, "InternalError").with_code(500),
            Reason::Fields(_) | Reason::Undecodable(_) => {
                let dot = if group.is_empty() { "" } else { "." };
                let details = StatusDetails {
                    name: name.to_owned(),
                    group: group.to_owned(),
                    kind: kind.to_owned(),
                    uid: String::new(),
                    causes: self.causes(is_secret),
                    retry_after_seconds: 0,
                };
                let message = format!("{kind}{dot}{group} {name:?} is invalid: {why}");
                Status::failure(&message, "Invalid").with_code(422).with_details(details)
            }
        }
    }
}

impl<E> From<E> for Refusal
where
    HandlerError: From<E>,
{
    fn from(error: E) -> Self {
        Self(Reason::Handler(HandlerError::from(error).to_string()))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe(false))
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Refusal({self})")
    }
}
