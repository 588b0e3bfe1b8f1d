//! What a new release would change in a live cluster: its CRDs, and the children of its generating handlers.

mod groups;
mod text;

use std::collections::HashSet;

use remuda_generic::{
    __private::{Finding, PlannedChange},
    CacheError, ResourceType,
    apply::{Action, Change, ObjectId},
};
use serde::Serialize;

use crate::{CrdBreakage, CrdChange, Error};

/// The result of [`Operator::preview`](crate::Operator::preview).
///
/// It displays as a summary in which equal changes are grouped, and with `{:#}` parent by parent.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Preview {
    /// The CRDs that the install would create, update or refuse.
    pub crds: Vec<CrdChange>,
    /// The parents for which a handler would change something.
    pub parents: Vec<ParentChanges>,
    /// The handlers that failed, and the caches that could not be read.
    pub failures: Vec<PreviewNote>,
    /// The objects that do not fit the program's Rust types.
    pub undecodable: Vec<PreviewNote>,
    /// The parents that are paused, are being deleted, or wait for something. Not all of their changes are known.
    pub skipped: Vec<PreviewNote>,
    /// The warnings of apply and of the API server, and what the preview cannot tell. They do not change the outcome.
    pub warnings: Vec<PreviewNote>,
    /// The handlers, tasks and webhooks that were not called.
    pub left_out: Vec<String>,
    /// The sums of the changes.
    pub totals: PreviewTotals,
}

/// What one handler would change for one parent.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ParentChanges {
    /// The parent.
    pub parent: ObjectId,
    /// The handler's name.
    pub handler: String,
    /// The changes to the children, in the order in which apply would make them.
    pub children: Vec<Change>,
    /// The handler's own writes, the parent's finalizers, and resources outside the cluster.
    pub others: Vec<OtherChange>,
}

/// A change that does not go through apply, and whose fields are not known.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OtherChange {
    /// What would be done.
    pub action: Action,
    /// Such as `Secret`, `finalizer` or `etcd-user resource`.
    pub kind: String,
    /// A key, a finalizer's name, or a provider's id.
    pub name: String,
}

/// A failure, a warning or a reason for a skip, about an object or about a whole kind.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PreviewNote {
    /// The object, unless the note is about a whole kind.
    pub object: Option<ObjectId>,
    /// The text.
    pub message: String,
}

/// The sums of a [`Preview`]. The four actions count children and other changes, and not CRDs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say what is counted")]
pub struct PreviewTotals {
    pub previewed_parents: usize,
    pub changed_parents: usize,
    pub created: usize,
    /// Also counts the objects that would join or leave a parent's set.
    pub updated: usize,
    pub replaced: usize,
    pub deleted: usize,
    pub restarted_workloads: usize,
}

/// The verdict of a [`Preview`]. Its number is the exit code that `kubectl diff` would have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PreviewOutcome {
    /// The release would change nothing.
    Unchanged = 0,
    /// The release would change something.
    Changed = 1,
    /// A handler failed, an object or a cache could not be read, or the install would refuse a CRD.
    Failed = 2,
}

impl Preview {
    /// Whether the release would change anything, or would fail.
    pub fn outcome(&self) -> PreviewOutcome {
        if !self.failures.is_empty()
            || !self.undecodable.is_empty()
            || self.crds.iter().any(CrdChange::is_refused)
        {
            PreviewOutcome::Failed
        } else if self.parents.is_empty() && self.crds.is_empty() {
            PreviewOutcome::Unchanged
        } else {
            PreviewOutcome::Changed
        }
    }

    pub(crate) fn new(
        crds: Result<Vec<CrdChange>, Error>,
        findings: Vec<Finding>,
        left_out: Vec<String>,
    ) -> Self {
        let mut preview = Self { left_out, ..Self::default() };
        match crds {
            Ok(crds) => preview.crds = crds,
            Err(error) => preview.failures.push(general(error.to_string())),
        }
        preview.warnings.extend(preview.crds.iter().flat_map(effects_on_children).map(general));
        let previewed = findings.iter().filter_map(|finding| match finding {
            Finding::Handled { parent, .. } => Some(parent),
            _ => None,
        });
        preview.totals.previewed_parents = previewed.collect::<HashSet<_>>().len();
        findings.into_iter().for_each(|finding| preview.add(finding));

        // The sort is stable, so a parent's handlers stay in the order of their chain.
        preview.parents.sort_by_cached_key(|changes| changes.parent.to_string());
        for notes in
            [&mut preview.failures, &mut preview.undecodable, &mut preview.skipped, &mut preview.warnings]
        {
            notes.sort_by_cached_key(|note| {
                (note.object.as_ref().map(ToString::to_string), note.message.clone())
            });
            notes.dedup();
        }
        preview.left_out.dedup();
        preview.count_changes();
        preview
    }

    fn add(&mut self, finding: Finding) {
        match finding {
            Finding::Handled { parent, handler, changes, error } => {
                self.add_changes(&parent, &handler, changes);
                match error {
                    Some(error) if error.is_not_yet() => {
                        let why = error
                            .message()
                            .or(error.reason())
                            .map(|why| format!(": {why}"))
                            .unwrap_or_default();
                        self.skipped.push(about(parent, format!("the handler {handler} is waiting{why}")));
                    }
                    Some(error) => {
                        self.failures.push(about(parent, format!("the handler {handler} fails: {error}")))
                    }
                    None => {}
                }
            }
            Finding::Paused(parent) => self.skipped.push(about(parent, "it is paused".to_owned())),
            Finding::BeingDeleted(parent) => {
                self.skipped.push(about(parent, "it is being deleted".to_owned()))
            }
            Finding::Undecodable(object, cause) => self.undecodable.push(about(object, cause.to_string())),
            Finding::Unreadable(resource, cause) if self.is_new_kind(&resource, &cause) => {}
            Finding::Unreadable(_, cause) => self.failures.push(general(cause.to_string())),
            Finding::OptionalKindsUnknown => self.failures.push(general(
                "the handlers of an optional kind could not be registered in time; the log says why"
                    .to_owned(),
            )),
            Finding::HandlerLeftOut { kind, name, is_remove_handler } => {
                let sort = if is_remove_handler { "remove handler" } else { "handler" };
                self.left_out.push(format!("the {sort} {name} of {}", kind.api().kind));
            }
            Finding::TaskLeftOut(name) => self.left_out.push(format!("the task {name}")),
        }
    }

    fn add_changes(&mut self, parent: &ObjectId, handler: &str, changes: Vec<PlannedChange>) {
        let (mut children, mut others) = (Vec::new(), Vec::new());
        for change in changes {
            match change {
                PlannedChange::Child(change) => children.push(change),
                PlannedChange::Other { action, kind, name } => {
                    others.push(OtherChange { action, kind, name })
                }
                PlannedChange::Warning(text) => self.warnings.push(about(parent.clone(), text)),
            }
        }
        if !children.is_empty() || !others.is_empty() {
            self.parents.push(ParentChanges {
                parent: parent.clone(),
                handler: handler.to_owned(),
                children,
                others,
            });
        }
    }

    /// Whether the cache fails only because the release has yet to install its CRD. Such a kind has no objects.
    fn is_new_kind(&self, resource: &ResourceType, cause: &CacheError) -> bool {
        let name = format!("{}.{}", resource.api().plural, resource.api().group);
        matches!(cause, CacheError::Failing { .. })
            && self.crds.iter().any(|crd| crd.name == name && crd.is_create())
    }

    fn count_changes(&mut self) {
        let totals = &mut self.totals;
        totals.changed_parents =
            self.parents.iter().map(|changes| &changes.parent).collect::<HashSet<_>>().len();
        for ParentChanges { children, others, .. } in &self.parents {
            totals.restarted_workloads += children.iter().filter(|change| change.restarts_pods).count();
            for action in children.iter().map(|it| it.action).chain(others.iter().map(|it| it.action)) {
                *match action {
                    Action::Create => &mut totals.created,
                    Action::Replace => &mut totals.replaced,
                    Action::Delete => &mut totals.deleted,
                    _ => &mut totals.updated,
                } += 1;
            }
        }
    }
}

fn about(object: ObjectId, message: String) -> PreviewNote {
    PreviewNote { object: Some(object), message }
}

fn general(message: String) -> PreviewNote {
    PreviewNote { object: None, message }
}

/// The ways in which a CRD's change can reach the children, and which the handlers' dry runs cannot show.
fn effects_on_children(crd: &CrdChange) -> impl Iterator<Item = String> {
    let effects = [
        (
            CrdBreakage::DefaultChanged,
            "were read with the old defaults, so their children may change more than is shown",
        ),
        (
            CrdBreakage::FieldRemoved,
            "lose a removed field at once, so the running release may change their children first",
        ),
    ];
    let effects = effects.into_iter().filter(|(cause, _)| crd.breakages().any(|breakage| breakage == *cause));
    effects.map(|(_, effect)| format!("the objects of {} {effect}", crd.name))
}
