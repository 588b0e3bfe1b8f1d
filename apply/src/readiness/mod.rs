//! Whether an object is ready, as a pure function of what the server holds.
//!
//! The answer is safe as a gate: nothing is ready for having no status, or a status of an older generation, if a
//! controller is due to write one. A reason is one short line. It is made of counts and of what the status says in its
//! conditions, so it changes only when they do, and it never quotes a spec, a Secret or a container's output.

mod builtin;
mod custom;
mod rule;
mod status;
mod verdict;
mod workloads;

use kube::Resource;
pub use rule::ReadyRule;
use serde::Serialize;
use serde_json::Value;
pub use verdict::Readiness;

use crate::{
    json,
    kind::{self, GroupKind, Kinded, split_api_version},
};

impl Readiness {
    /// Judges a typed object, or a `DynamicObject` that has its `apiVersion` and `kind`.
    ///
    /// `has_status_subresource` matters only for a custom resource with no status, which is ready only if its kind has
    /// no such subresource. [`Rest::has_status_subresource`](remuda_rest::Rest::has_status_subresource) tells.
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

    /// Judges an object's JSON, as [`Readiness::of`] does.
    pub fn of_json(object: &Value, has_status_subresource: bool) -> Self {
        let (Some(api_version), Some(kind)) = (object["apiVersion"].as_str(), object["kind"].as_str()) else {
            return Self::Failed("it needs an apiVersion and a kind".to_owned());
        };
        let (group, _) = split_api_version(api_version);
        Self::of_kind((group, kind), object, has_status_subresource)
    }

    /// Judges JSON that may lack its kind, as an item of a list does.
    pub(crate) fn of_kind(kind: GroupKind<'_>, object: &Value, has_status_subresource: bool) -> Self {
        if let Some(verdict) = status::terminating(object).or_else(|| status::outdated(object)) {
            return verdict;
        }
        if has_status_subresource && hinges_on_subresource(kind, object) {
            return Self::InProgress("it has no status yet".to_owned());
        }
        workloads::judge(kind, object)
            .or_else(|| builtin::judge(kind, object))
            .unwrap_or_else(|| custom::judge(object))
    }
}

/// Whether the verdict depends on the kind having a status subresource.
pub(crate) fn hinges_on_subresource((group, _): GroupKind<'_>, object: &Value) -> bool {
    !kind::is_built_in(group) && json::is_hollow(&object["status"])
}

/// Whether this is a claim that may be bound only once a Pod uses it, so that no Pod may wait for it.
pub(crate) fn may_await_consumer(kind: GroupKind<'_>, object: &Value) -> bool {
    kind == builtin::CLAIM && !json::is_terminating(object) && builtin::may_await_consumer(object)
}
