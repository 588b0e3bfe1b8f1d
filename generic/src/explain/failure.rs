//! [`Failure`]: an error as an explanation shows it. Each part is picked from a typed error. No error message is
//! copied, since it could quote a Secret.

use kube::core::Status;
use remuda_apply::Error as ApplyError;
use remuda_rest::{DecodeError, DeniedBy, ErrorKind};
use serde::Serialize;

use super::{Listed, vocabulary::known_reason};
use crate::{
    CacheError, ClientError, HandlerError,
    support::{Overdue, Panicked, resource_label},
};

const MOST_FAILURES: usize = 8;
const MOST_FIELDS: usize = 8;

/// What went wrong. An `action` is such as `create v1 secrets shop/web`, and an `object` such as `Job.batch shop/migrate`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what they hold")]
pub enum Failure {
    /// The API server refused a request.
    Refused {
        action: String,
        code: u16,
        reason: Option<&'static str>,
        denier: Option<Denier>,
        fields: Vec<FieldFault>,
    },
    /// A request came to nothing for another reason.
    Unanswered { action: String, why: &'static str },
    /// A cache cannot list or watch.
    Cache { resource: String, cause: Box<Failure> },
    /// An object does not fit its Rust type.
    Undecodable { object: Option<String>, field: String },
    /// Another writer keeps undoing the repair of a child.
    Fight { object: String, field: String, manager: Option<String> },
    /// Apply or a cache refused to go on. The message holds only names, and no value of an object.
    Declined { message: String },
    /// The handler passed its deadline, and was cancelled.
    Overdue,
    /// The handler panicked.
    Panicked,
    /// An error of the handler's own, with the handler's last [note](crate::run::note).
    Noted { note: &'static str },
    /// An error of the handler's own, or of a hook's. Its text is in the log.
    Other,
}

/// What stood behind a refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Denier {
    /// No role grants the request.
    Rbac,
    /// A ResourceQuota.
    Quota,
    /// An admission webhook or policy, or Pod Security.
    Admission,
    /// The namespace is being deleted.
    TerminatingNamespace,
}

/// A field for which the server refused an object.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FieldFault {
    /// Such as `spec.ports[0].port`.
    pub field: String,
    /// Such as `FieldValueRequired`.
    pub reason: &'static str,
}

impl Failure {
    pub(super) fn all_of(error: &HandlerError) -> Listed<Self> {
        match error.find::<ApplyError>() {
            Some(pass) => Listed::first(MOST_FAILURES, pass.failures().iter().map(Self::of_apply)),
            None => Listed::first(1, [Self::of_handler(error)]),
        }
    }

    fn of_handler(error: &HandlerError) -> Self {
        // A request that was made with kube's own client is refused with a bare status.
        let status = || error.find::<Status>().or_else(|| error.find::<Box<Status>>().map(Box::as_ref));
        (error.find().map(Self::of_cache))
            .or_else(|| error.find().map(Self::of_request))
            .or_else(|| error.find().map(|cause| Self::of_decoding(None, cause)))
            .or_else(|| status().map(|status| Self::of_refusal("make a request", status)))
            .or_else(|| error.find::<Overdue>().map(|_| Self::Overdue))
            .or_else(|| error.find::<Panicked>().map(|_| Self::Panicked))
            .unwrap_or(Self::Other)
    }

    pub(crate) fn of_decoding(object: Option<String>, cause: &DecodeError) -> Self {
        Self::Undecodable { object, field: cause.path().to_owned() }
    }

    pub(crate) fn of_cache(error: &CacheError) -> Self {
        match error {
            CacheError::Failing { resource, cause } => {
                Self::Cache { resource: resource_label(resource), cause: Box::new(Self::of_request(cause)) }
            }
            CacheError::Undecodable { resource, key, cause } => {
                Self::of_decoding(Some(format!("{} {key}", resource.api().kind)), cause)
            }
            CacheError::NotFilled { .. }
            | CacheError::Stopped(_)
            | CacheError::FactoryStopped
            | CacheError::NoNamespaces(_)
            | CacheError::Scope(_)
            | CacheError::NotWatched { .. }
            | CacheError::LeftScope { .. }
            | CacheError::UnknownIndex { .. }
            | CacheError::RepeatedIndex { .. } => Self::Declined { message: error.to_string() },
        }
    }

    pub(crate) fn of_request(error: &ClientError) -> Self {
        let why = match error.kind() {
            ErrorKind::Refused(status) => return Self::of_refusal(error.action(), status),
            ErrorKind::Decode(cause) => {
                return Self::of_decoding(Some(format!("the answer to {}", error.action())), cause);
            }
            ErrorKind::NotServed => "the server does not serve this kind; install its CRD",
            ErrorKind::TimedOut(_) => "the API server did not answer in time",
            ErrorKind::Connection(_) => "the connection to the API server failed",
            // A malformed name could be any text, even a secret value, so it is not shown.
            _ => {
                let why = "a name or an option in it is malformed; see the log";
                return Self::Unanswered { action: "send a request".to_owned(), why };
            }
        };
        Self::Unanswered { action: error.action().to_owned(), why }
    }

    fn of_refusal(action: &str, status: &Status) -> Self {
        let causes = || status.details.iter().flat_map(|details| &details.causes);
        let denier = match DeniedBy::of(status) {
            Some(DeniedBy::Webhook | DeniedBy::Policy) => Some(Denier::Admission),
            Some(DeniedBy::Quota) => Some(Denier::Quota),
            Some(DeniedBy::Rbac) => Some(Denier::Rbac),
            None => causes()
                .any(|cause| cause.reason == "NamespaceTerminating")
                .then_some(Denier::TerminatingNamespace),
        };
        let fields = causes().filter(|cause| !cause.field.is_empty()).filter_map(|cause| {
            Some(FieldFault { reason: known_reason(&cause.reason)?, field: cause.field.clone() })
        });
        Self::Refused {
            action: action.to_owned(),
            code: status.code,
            reason: known_reason(&status.reason),
            denier,
            fields: fields.take(MOST_FIELDS).collect(),
        }
    }

    fn of_apply(error: &ApplyError) -> Self {
        let message = match error {
            ApplyError::Request(refusal) | ApplyError::Immutable { refusal, .. } => {
                return Self::of_request(refusal);
            }
            ApplyError::Fight { object, field, manager, .. } => {
                return Self::Fight {
                    object: object.to_string(),
                    field: field.clone(),
                    manager: manager.clone(),
                };
            }
            ApplyError::Cache { kind, cause } => match cause.downcast_ref() {
                Some(cause) => return Self::of_cache(cause),
                None => format!("cannot read the cache of {kind}"),
            },
            ApplyError::InvalidObject { .. } => "cannot apply a malformed object; see the log".to_owned(),
            ApplyError::UnknownDependency { object, .. } => {
                format!("cannot apply {object}: it depends on an object that is not in the set")
            }
            ApplyError::Unnamed
            | ApplyError::DependencyCycle(_)
            | ApplyError::UndeclaredKind(_)
            | ApplyError::ClusterScoped(_)
            | ApplyError::CrossNamespace { .. }
            | ApplyError::MemberInDefault(_)
            | ApplyError::NotAdopted(_)
            | ApplyError::OtherSet { .. }
            | ApplyError::Protected { .. }
            | ApplyError::UnknownFields { .. }
            | ApplyError::OwnRights(_)
            | ApplyError::OwnerGone(_)
            | ApplyError::NoOwner
            | ApplyError::Pending { .. }
            | ApplyError::Cancelled => error.to_string(),
            _ => return Self::Other,
        };
        Self::Declined { message }
    }
}
