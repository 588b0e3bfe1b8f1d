//! The results of an operation: the [`Report`] of what apply changed, and the [`Plan`] of what a dry run would change.

mod reason;

use std::{collections::HashSet, fmt, time::Duration};

use kube::api::DynamicObject;
pub use reason::{KeepReason, Kept, Reason};
use remuda_rest::{Key, ResourceType};
use serde::{Serialize, Serializer, ser::SerializeStruct};

use crate::{Readiness, kind::GroupKind};

/// Names an object. Displays as `Deployment.apps prod/web`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ObjectId {
    /// The object's kind.
    pub resource: ResourceType,
    /// The object's namespace and name.
    pub key: Key,
}

/// What apply does to an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Action {
    /// The object is created.
    Create,
    /// The object is patched.
    Update,
    /// An existing object is patched, and so joins the set.
    Adopt,
    /// The object is deleted and created again, because an immutable field differs.
    Replace,
    /// The object is deleted.
    Delete,
    /// The object stays in the cluster, and leaves the set.
    Release,
}

/// A change to one object. Displays as `update ConfigMap prod/settings`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Change {
    /// What apply does.
    pub action: Action,
    /// The object that changes.
    pub object: ObjectId,
    /// The fields that differ, if the object exists before and after. Apply's own labels and annotations are left out.
    pub fields: Vec<FieldChange>,
    /// Why the object is deleted or replaced. The other actions have none.
    pub reason: Option<Reason>,
    /// Whether the object is a workload whose running Pods the change restarts, as a new Pod template does.
    pub restarts_pods: bool,
}

/// A change to one field.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FieldChange {
    /// Such as `spec.template.spec.containers[app].image`.
    pub path: String,
    /// The value before, as JSON, or `(hidden)` for a Secret's. `None` if the field is added.
    pub old: Option<String>,
    /// The value after, in the same form. `None` if the field is removed.
    pub new: Option<String>,
}

/// A warning that came with a write, such as the server's about a deprecated field. Displays as `Pod prod/web: text`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// The object that was written.
    pub object: ObjectId,
    /// The warning's text.
    pub text: String,
}

/// An object that is not ready. Displays as `Job.batch prod/migrate: 0 of 1 completed`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unready {
    /// The object.
    pub object: ObjectId,
    /// Whether the object is in progress or has failed, and why.
    pub readiness: Readiness,
}

/// The work that a pass has left for a later pass. The methods of [`Report`] describe the fields.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Waits {
    pub unready: Vec<Unready>,
    pub held: Vec<ObjectId>,
    pub unpruned: Vec<ObjectId>,
    pub uncached: Vec<ObjectId>,
    pub kept: Vec<Kept>,
    pub recheck_after: Option<Duration>,
}

/// What a pass did. Displays as a line for each change, and for each kept member that
/// [needs attention](KeepReason::needs_attention).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Report {
    pub(crate) changes: Vec<Change>,
    pub(crate) warnings: Vec<Warning>,
    /// Boxed to keep `Error`, which holds a report, small.
    pub(crate) waits: Box<Waits>,
}

/// What a pass would do. Displays as a diff.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub(crate) report: Report,
    pub(crate) objects: Vec<DynamicObject>,
}

impl Report {
    /// The changes, in the order in which they were made.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// The warnings about those changes.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Whether nothing changed.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Whether every stage is written, and every old member is pruned or [kept](Self::kept).
    pub fn is_complete(&self) -> bool {
        self.waits.held.is_empty() && self.waits.unpruned.is_empty()
    }

    /// Whether the pass is complete, and every object whose readiness it checked is ready. The last stage is checked
    /// only [on request](crate::Apply::with_readiness).
    pub fn is_ready(&self) -> bool {
        self.is_complete() && self.waits.unready.is_empty()
    }

    /// The objects that were checked and are not ready, and the deleted members that must be gone before more is done.
    pub fn unready(&self) -> &[Unready] {
        &self.waits.unready
    }

    /// The objects that were left untouched, because an earlier stage is not ready or has failed.
    pub fn held(&self) -> &[ObjectId] {
        &self.waits.held
    }

    /// The members that are no longer desired, and that a later pass deletes. A member waits until every stage is
    /// written and the members of later stages are gone. A member that Pods need in order to start also waits for
    /// readiness.
    pub fn unpruned(&self) -> &[ObjectId] {
        &self.waits.unpruned
    }

    /// The members that are no longer desired, and that apply does not delete, each with the reason.
    pub fn kept(&self) -> &[Kept] {
        &self.waits.kept
    }

    /// When another pass may get further although no member has changed, as when a kept CRD has lost its last object,
    /// or a missing one has been installed.
    pub fn recheck_after(&self) -> Option<Duration> {
        self.waits.recheck_after
    }

    /// The objects whose readiness was checked and that no cache holds. To hear of their changes, watch them.
    pub fn uncached(&self) -> &[ObjectId] {
        &self.waits.uncached
    }
}

impl Plan {
    /// The changes, in the order in which they would be made.
    pub fn changes(&self) -> &[Change] {
        self.report.changes()
    }

    /// The warnings about those changes.
    pub fn warnings(&self) -> &[Warning] {
        self.report.warnings()
    }

    /// Whether nothing would change.
    pub fn is_empty(&self) -> bool {
        self.report.is_empty()
    }

    /// The objects that would not be ready at once.
    pub fn unready(&self) -> &[Unready] {
        self.report.unready()
    }

    /// The objects that would wait for the unready ones. The plan still lists their changes.
    pub fn held(&self) -> &[ObjectId] {
        self.report.held()
    }

    /// The members that the next pass would not delete yet. The plan still lists their deletes.
    pub fn unpruned(&self) -> &[ObjectId] {
        self.report.unpruned()
    }

    /// The members that are no longer desired, and that would stay, each with the reason.
    pub fn kept(&self) -> &[Kept] {
        self.report.kept()
    }

    /// The desired objects that exist, as they are now. The values of Secrets are emptied.
    pub fn objects(&self) -> &[DynamicObject] {
        &self.objects
    }
}

impl ObjectId {
    pub(crate) fn kind(&self) -> GroupKind<'_> {
        (&self.resource.api().group, &self.resource.api().kind)
    }
}

impl Serialize for ObjectId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("ObjectId", 4)?;
        object.serialize_field("apiVersion", &self.resource.api().api_version)?;
        object.serialize_field("kind", &self.resource.api().kind)?;
        object.serialize_field("namespace", &self.key.namespace())?;
        object.serialize_field("name", self.key.name())?;
        object.end()
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (group, kind) = self.kind();
        let dot = if group.is_empty() { "" } else { "." };
        write!(f, "{kind}{dot}{group} {}", self.key)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Adopt => "adopt",
            Self::Replace => "replace",
            Self::Delete => "delete",
            Self::Release => "release",
        })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.action, self.object)
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.object, self.text)
    }
}

impl fmt::Display for Unready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.object, self.readiness)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.changes.iter().try_for_each(|change| writeln!(f, "{change}"))?;
        let mut noteworthy = self.kept().iter().filter(|kept| kept.reason.needs_attention());
        noteworthy.try_for_each(|kept| writeln!(f, "keep {kept}"))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waiting: HashSet<_> = self.held().iter().chain(self.unpruned()).collect();
        let deletes = self.changes().iter().filter(|change| change.action == Action::Delete);
        let mut later_deletes: HashSet<_> = deletes.map(|change| &change.object).collect();
        let mut awaited: Vec<_> = self.unready().iter().collect();
        for change in self.changes() {
            if waiting.contains(&change.object) {
                for unready in awaited.extract_if(.., |unready| !later_deletes.contains(&unready.object)) {
                    writeln!(f, "wait for {unready}")?;
                }
            }
            later_deletes.remove(&change.object);
            writeln!(f, "{change}")?;
            change.reason.iter().try_for_each(|reason| writeln!(f, "  because {reason}"))?;
            for FieldChange { path, old, new } in &change.fields {
                old.iter().try_for_each(|old| writeln!(f, "  - {path}: {old}"))?;
                new.iter().try_for_each(|new| writeln!(f, "  + {path}: {new}"))?;
            }
        }
        self.kept().iter().try_for_each(|kept| writeln!(f, "keep {kept}"))
    }
}
