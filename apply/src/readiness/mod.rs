//! Decides whether an object is ready, from its JSON alone. Apply uses the answer to let the next stage begin.
//!
//! If a controller is expected to write a status, an object with no status, or with one for an older generation, is not
//! ready. A reason is one short line made of counts, conditions, phases and errors from the status. So it changes only
//! when they do, and it never quotes a spec, a Secret or a container's output.

mod annotation;
mod builtin;
mod conditions;
mod configuration;
mod custom;
mod fields;
mod jsonpath;
mod rule;
mod status;
mod words;
mod workloads;

use std::fmt;

pub use annotation::READY_WHEN_ANNOTATION;
pub(crate) use annotation::ReadyWhen;
pub(crate) use builtin::may_await_consumer;
use kube::Resource;
pub use rule::ReadyRule;
use serde::Serialize;
use serde_json::Value;
pub(crate) use status::true_condition;

use crate::{
    json,
    kind::{self, GroupKind, Kinded},
};

/// Whether an object does its job yet. Displays as `ready`, or as the reason, such as `0 of 1 completed`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Readiness {
    /// The object is ready, so what depends on it can go ahead.
    Ready,
    /// The object is not ready, and may become ready by itself.
    InProgress(String),
    /// The object is not ready, and somebody has to act.
    Failed(String),
}

impl Readiness {
    /// Whether it is [`Readiness::Ready`].
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Ready)
    }

    /// Whether it is [`Readiness::Failed`].
    pub fn is_failed(&self) -> bool {
        matches!(self, Self::Failed(_))
    }

    /// Why the object is not ready.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Ready => None,
            Self::InProgress(reason) | Self::Failed(reason) => Some(reason),
        }
    }

    /// The readiness of a typed object, or of a `DynamicObject` that has its `apiVersion` and `kind`.
    ///
    /// An object's [`READY_WHEN_ANNOTATION`] takes the place of the built-in rules.
    ///
    /// `has_status_subresource` matters only for a custom resource with no status, which is ready only if its kind has
    /// no such subresource or is known to hold only configuration.
    /// [`Rest::has_status_subresource`](remuda_rest::Rest::has_status_subresource) tells.
    ///
    /// ```
    /// use k8s_openapi::api::batch::v1::Job;
    /// use remuda_apply::Readiness;
    ///
    /// assert_eq!(Readiness::of(&Job::default(), true), Readiness::InProgress("0 of 1 completed".into()));
    /// ```
    pub fn of<K: Resource<DynamicType: 'static> + Serialize>(
        object: &K,
        has_status_subresource: bool,
    ) -> Self {
        let Ok(object) = serde_json::to_value(object) else {
            return Self::Failed("it cannot be written as JSON".to_owned());
        };
        match kind::of_type::<K>() {
            Some(gvk) => Self::of_kind(gvk.group_kind(), &object, has_status_subresource),
            None => Self::of_json(&object, has_status_subresource),
        }
    }

    /// Like [`Readiness::of`], for an object's JSON.
    pub fn of_json(object: &Value, has_status_subresource: bool) -> Self {
        match object["apiVersion"].is_string() && object["kind"].is_string() {
            true => Self::of_kind(kind::of_json(object), object, has_status_subresource),
            false => Self::Failed("it needs an apiVersion and a kind".to_owned()),
        }
    }

    /// Like [`Readiness::of`], for JSON that may lack its kind, as an item of a list does.
    pub(crate) fn of_kind(kind: GroupKind<'_>, object: &Value, has_status_subresource: bool) -> Self {
        if let Some(verdict) = status::terminating(object) {
            return verdict;
        }
        match ready_when(object).map(|text| ReadyWhen::parse(text).map(|rule| rule.evaluate(object))) {
            None if has_status_subresource && depends_on_subresource(kind, object) => {
                Self::InProgress(format!(
                    "it has no status yet: if it never gets one, annotate it with {READY_WHEN_ANNOTATION}=create"
                ))
            }
            None => by_built_in_rules(kind, object),
            Some(Err(error)) => Self::Failed(error),
            Some(Ok(Self::Ready)) => Self::Ready,
            // The annotation cannot describe a failure, so the built-in rules still detect one, such as a failed Job.
            Some(Ok(unmet)) => Some(by_built_in_rules(kind, object)).filter(Self::is_failed).unwrap_or(unmet),
        }
    }
}

impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason().unwrap_or("ready"))
    }
}

fn by_built_in_rules(kind: GroupKind<'_>, object: &Value) -> Readiness {
    status::outdated(object)
        .or_else(|| workloads::evaluate(kind, object))
        .or_else(|| builtin::evaluate(kind, object))
        .unwrap_or_else(|| custom::evaluate(kind, object))
}

fn ready_when(object: &Value) -> Option<&str> {
    json::annotation(object, READY_WHEN_ANNOTATION)
}

/// Whether the object's readiness depends on whether its kind has a status subresource.
pub(crate) fn depends_on_subresource(kind: GroupKind<'_>, object: &Value) -> bool {
    !kind::is_built_in(kind.0)
        && json::is_empty(&object["status"])
        && ready_when(object).is_none()
        && !configuration::needs_no_status(kind, object)
}
