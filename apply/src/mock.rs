//! A [mockall](https://docs.rs/mockall) mock of [`Apply`](crate::Apply), for unit tests with no server and no runtime.
//!
//! `Apply::from(mock)` supports every builder method. Each operation calls the mock's method of the same name, with the
//! [`Target`] that the builder describes. As in a real pass, injectors run first, and a set with no name or an object
//! that could not be added is an error. Expectations are checked when the last copy of the `Apply` is dropped.
//!
//! ```
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use remuda_apply::{Apply, ObjectSet, Report, mock::MockApply};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> remuda_apply::Result<()> {
//! let mut mock = MockApply::new();
//! mock.expect_apply()
//!     .once()
//!     .withf(|target, desired| target.set_id() == Some("shop") && desired.is_empty())
//!     .returning(|_, _| Ok(Report::default()));
//! Apply::from(mock).with_set_id("shop").with_kind::<ConfigMap>().apply(&ObjectSet::new()).await?;
//! # Ok(())
//! # }
//! ```

#![allow(clippy::unwrap_used, reason = "mockall's code has it")]

use std::fmt;

use kube::{
    Resource,
    api::DynamicObject,
    core::{GroupVersionKind, ObjectMeta},
};
use remuda_rest::{Key, ResourceType, Scope};

use crate::{
    Action, Change, ObjectId, ObjectSet, Plan, Readiness, Report, Result, Unready, options::Options,
};

pub use self::generated::MockApply;

#[allow(missing_docs)]
mod generated {
    use super::*;

    mockall::mock! {
        /// Answers the operations of the `Apply` that is made from it.
        pub Apply {
            pub fn apply(&self, target: &Target, desired: &ObjectSet) -> Result<Report>;
            pub fn dry_run(&self, target: &Target, desired: &ObjectSet) -> Result<Plan>;
            pub fn tear_down(&self, target: &Target, teardown: &ObjectSet) -> Result<Report>;
            pub fn inspect(&self, target: &Target, desired: &ObjectSet) -> Result<Report>;
            pub fn is_owners_namespace_terminating(&self, target: &Target) -> Result<bool>;
            pub fn clean_up(&self, target: &Target) -> Result<Report>;
            pub fn release(&self, target: &Target) -> Result<Report>;
            pub fn members(&self, target: &Target) -> Result<Vec<ObjectId>>;
            pub fn was_orphaned(&self, target: &Target) -> Result<bool>;
            pub fn needs_finalizer(&self, target: &Target, desired: &ObjectSet) -> Result<bool>;
            pub fn find_owner(&self, child: &ObjectMeta) -> Result<Option<DynamicObject>>;
            pub fn purge_orphan(&self, child: &ObjectMeta) -> Result<bool>;
        }
    }
}

/// The set that an operation is about, as the builder chain describes it.
#[derive(Clone)]
pub struct Target(pub(crate) Options);

impl Target {
    /// What `with_set_id` was given.
    pub fn set_id(&self) -> Option<&str> {
        self.0.set_id.as_deref()
    }

    /// The owner, however it was given.
    pub fn owner(&self) -> Option<&ObjectId> {
        self.0.owner.as_ref().map(|owner| &owner.id)
    }

    /// Whether `with_set_owner_reference` was called.
    pub fn sets_owner_reference(&self) -> bool {
        self.0.reference.is_some()
    }

    /// What `with_forced_default_namespace` was given, or else `with_default_namespace`.
    pub fn default_namespace(&self) -> Option<&str> {
        self.0.forced_namespace.as_deref().or(self.0.default_namespace.as_deref())
    }

    /// The kinds given to `with_kind` and `with_gvk`. A mock does not look at what `with_cache_types` is given, which
    /// may be a mock too.
    pub fn kinds(&self) -> impl Iterator<Item = &GroupVersionKind> {
        self.0.declared().map(|(gvk, _)| gvk)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("set_id", &self.set_id())
            .field("owner", &self.owner().map(ToString::to_string))
            .finish_non_exhaustive()
    }
}

/// A change to the `K` under `key`, for [`report`] and [`plan`].
pub fn change<K: Resource<DynamicType = (), Scope: Scope>>(action: Action, key: Key) -> Change {
    Change {
        restarts_pods: false,
        action,
        object: ObjectId { resource: ResourceType::of::<K>(), key },
        fields: Vec::new(),
        reason: None,
    }
}

/// The report of a pass that made these changes.
pub fn report(changes: impl IntoIterator<Item = Change>) -> Report {
    Report { changes: changes.into_iter().collect(), ..Report::default() }
}

/// The report of a pass that changed nothing, found the `unready` objects, and did not write the `held` ones.
pub fn waiting(
    unready: impl IntoIterator<Item = (ObjectId, Readiness)>,
    held: impl IntoIterator<Item = ObjectId>,
) -> Report {
    let mut report = Report::default();
    report.waits.unready.extend(unready.into_iter().map(|(object, readiness)| Unready { object, readiness }));
    report.waits.held.extend(held);
    report
}

/// The plan of a pass that would make these changes.
pub fn plan(changes: impl IntoIterator<Item = Change>) -> Plan {
    Plan { report: report(changes), objects: Vec::new() }
}
