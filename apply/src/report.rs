//! What a pass did, or would do.

use std::fmt;

use kube::api::DynamicObject;
use remuda_rest::{Key, ResourceType};

use crate::Readiness;

/// Names an object. Displays as `Deployment.apps prod/web`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ObjectId {
    /// Its kind.
    pub resource: ResourceType,
    /// Its namespace and name.
    pub key: Key,
}

/// What is done to an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// It is created.
    Create,
    /// It is patched.
    Update,
    /// It is patched, and so joins the set.
    Adopt,
    /// It is deleted and created again, since a field that cannot be changed differs.
    Replace,
    /// It is deleted.
    Delete,
    /// It stays, and leaves the set.
    Release,
}

/// A change to one object. Displays as `update ConfigMap prod/settings`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// What is done.
    pub action: Action,
    /// To which object.
    pub object: ObjectId,
    /// The fields that differ, if the object is there before and after. Apply's own marks are left out.
    pub fields: Vec<FieldChange>,
}

/// A change to one field.
#[derive(Debug, Clone, PartialEq, Eq)]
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
    /// What it says.
    pub text: String,
}

/// An object that is not ready. Displays as `Job.batch prod/migrate: 0 of 1 completed`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unready {
    /// The object.
    pub object: ObjectId,
    /// In progress or failed, and why.
    pub readiness: Readiness,
}

/// What a pass has left for a later one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Waits {
    pub unready: Vec<Unready>,
    pub held: Vec<ObjectId>,
    pub unpruned: Vec<ObjectId>,
    pub uncached: Vec<ObjectId>,
}

/// What a pass did. Displays as a line for each change.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Report {
    pub(crate) changes: Vec<Change>,
    pub(crate) warnings: Vec<Warning>,
    /// Absent if nothing waits. Boxed, since an error holds a report.
    pub(crate) waits: Option<Box<Waits>>,
}

/// What a pass would do. Displays as a diff.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub(crate) changes: Vec<Change>,
    pub(crate) warnings: Vec<Warning>,
    pub(crate) objects: Vec<DynamicObject>,
    pub(crate) waits: Waits,
}

impl Report {
    fn waits(&self) -> &Waits {
        static NONE: Waits =
            Waits { unready: Vec::new(), held: Vec::new(), unpruned: Vec::new(), uncached: Vec::new() };
        self.waits.as_deref().unwrap_or(&NONE)
    }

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

    /// Whether every stage is written, and so the old members are pruned.
    pub fn is_complete(&self) -> bool {
        self.waits().held.is_empty()
    }

    /// Whether the pass is complete, and all that it judged is ready. The last stage is judged only
    /// [on request](crate::Apply::with_readiness).
    pub fn is_ready(&self) -> bool {
        self.is_complete() && self.waits().unready.is_empty()
    }

    /// The objects that were judged and are not ready. In an ordered deletion, those that are not gone yet.
    pub fn unready(&self) -> &[Unready] {
        &self.waits().unready
    }

    /// The objects whose turn has not come, and which were left as they are.
    pub fn held(&self) -> &[ObjectId] {
        &self.waits().held
    }

    /// The members that are no longer desired, and stay until every stage is written.
    pub fn unpruned(&self) -> &[ObjectId] {
        &self.waits().unpruned
    }

    /// The objects that were judged and that no cache holds. Whoever waits for a change of them must watch them.
    pub fn uncached(&self) -> &[ObjectId] {
        &self.waits().uncached
    }
}

impl Plan {
    /// What a pass that was no dry run did.
    pub(crate) fn into_report(self) -> Report {
        let waits = (self.waits != Waits::default()).then(|| Box::new(self.waits));
        Report { changes: self.changes, warnings: self.warnings, waits }
    }

    /// The changes, in the order in which they would be made.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// The warnings about those changes.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Whether nothing would change.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// The objects that would not be ready at once.
    pub fn unready(&self) -> &[Unready] {
        &self.waits.unready
    }

    /// The objects that would wait for those. Their changes are in the plan all the same.
    pub fn held(&self) -> &[ObjectId] {
        &self.waits.held
    }

    /// The desired objects that exist, as they are now. The values of Secrets are emptied.
    pub fn objects(&self) -> &[DynamicObject] {
        &self.objects
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let api = self.resource.api();
        let dot = if api.group.is_empty() { "" } else { "." };
        write!(f, "{}{dot}{} {}", api.kind, api.group, self.key)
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
        self.changes.iter().try_for_each(|change| writeln!(f, "{change}"))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut awaited = Some(&self.waits.unready).filter(|_| !self.waits.held.is_empty());
        for change in &self.changes {
            let waits = || change.action == Action::Delete || self.waits.held.contains(&change.object);
            for unready in awaited.take_if(|_| waits()).into_iter().flatten() {
                writeln!(f, "wait for {unready}")?;
            }
            writeln!(f, "{change}")?;
            for FieldChange { path, old, new } in &change.fields {
                old.iter().try_for_each(|old| writeln!(f, "  - {path}: {old}"))?;
                new.iter().try_for_each(|new| writeln!(f, "  + {path}: {new}"))?;
            }
        }
        Ok(())
    }
}
