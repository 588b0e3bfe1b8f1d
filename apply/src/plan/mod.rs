//! Decides what one call of `apply` does, from the desired objects and the live ones. This module does no I/O.
//!
//! This file picks the [`Step`] for each child. Children are written [stage](stages) by stage. Undesired members are
//! deleted last, and only if every write has succeeded, unless a child needs their port or quota; see [`capacity`].

pub(crate) mod adoption;
pub(crate) mod capacity;
pub(crate) mod children;
pub(crate) mod contents;
pub(crate) mod hooks;
pub(crate) mod patch;
pub(crate) mod pvcs;
pub(crate) mod quota;
pub(crate) mod removal;
pub(crate) mod removal_order;
pub(crate) mod replace;
pub(crate) mod restart;
pub(crate) mod schema;
pub(crate) mod stages;

#[cfg(test)]
mod tests;
mod undesired;

use std::collections::BTreeSet;

use remuda_rest::{Key, RawObject};
use serde_json::Value;

use crate::{
    Error, Result,
    diff::quick_match,
    format::{owner::SearchLocation, record},
    memory::{ChildMemory, SetMemory},
    observe::{ObservedKind, includes_namespace},
    server::json_of,
    set::{Availability, Child, PassMode, Set},
};

/// What to do about a child. A child that is remembered to match gets no step.
pub(crate) enum Step {
    /// The child matches. Remember that, so that the next pass skips the comparison.
    Remember(ChildMemory),
    /// The child is not known to exist.
    Create,
    /// The child exists with this JSON, and may differ.
    Update(RawObject),
    /// The search did not cover the child, or saw it in another API version, so it has to be read first.
    Read {
        exists: bool,
    },
    /// Other objects roll the child, so its step is chosen once they are written.
    AfterInputs,
    Fail(Error),
}

/// The steps for `children`, in their order. A child whose kind could not be searched has none.
pub(crate) fn steps<'c>(
    set: &Set<'_>,
    memory: &SetMemory,
    children: &'c [Child],
    kinds: &[ObservedKind],
) -> Result<Vec<(&'c Child, Step)>> {
    let mut steps = Vec::<(&Child, Step)>::new();
    for child in children.iter().filter(|_| set.mode != PassMode::Inspect) {
        let Some(kind) = kinds.iter().find(|kind| kind.group_kind() == child.kind()) else { continue };
        if moves_from_default(set, child, children, kind)? {
            return Err(Error::MemberInDefault(child.id.clone()));
        }
        let crd_changes = || {
            let mut written = steps.iter().filter(|(_, step)| !matches!(step, Step::Remember(_)));
            written.any(|(other, _)| other.is_crd_of(child))
        };
        // Ignore the memory in a dry run, which shows every object, and if a new schema may accept dropped fields.
        let remembered = memory.children.get(&child.memory_key);
        let remembered = remembered.filter(|known| !set.is_dry_run() && !known.is_recheck_due(crd_changes));
        let matched = remembered.and_then(|known| known.matched);
        let step = match child.entry.options.inputs.is_empty() {
            true => step(set, child, kind, matched).unwrap_or_else(|error| Some(Step::Fail(error))),
            false => Some(Step::AfterInputs),
        };
        steps.extend(step.map(|step| (child, step)));
    }
    Ok(steps)
}

/// The step for one child. `matched` is the fingerprint with which it last matched.
pub(crate) fn step(
    set: &Set<'_>,
    child: &Child,
    kind: &ObservedKind,
    matched: Option<u64>,
) -> Result<Option<Step>> {
    if child.availability == Availability::AfterEarlierStage && !set.is_dry_run() {
        return Err(Error::Pending { object: child.id.clone(), awaited: "the server to serve its kind" });
    }
    let Some(known) = kind.get(&child.id.key)? else {
        let unseen = !set.options.searches(&child.id.key) && !kind.is_cached(&child.id.key);
        return Ok(Some(if unseen { Step::Read { exists: false } } else { Step::Create }));
    };
    let is_current = |matched| matched == fingerprint(set, child, (known.uid(), known.resource_version()));
    if matched.is_some_and(is_current) {
        return Ok(None);
    }
    if kind.resource.api().version != child.id.resource.api().version {
        return Ok(Some(Step::Read { exists: true }));
    }
    let live = json_of(&kind.resource, &*known)?;
    Ok(Some(fast_match(set, child, &live).map_or(Step::Update(live), Step::Remember)))
}

/// `Some` if the fast check shows that `live` has the desired values and record, as most children do after a restart.
fn fast_match(set: &Set<'_>, child: &Child, live: &RawObject) -> Option<ChildMemory> {
    if set.is_dry_run()
        || child.entry.options.is_created_once
        || patch::diff_patches(set, child).next().is_some()
    {
        return None;
    }
    let desired = set.desired(child, None).ok()?;
    let found = quick_match(child.kind(), &desired, live.as_bytes())?;
    record::is_of(child.kind(), &desired, found.record)
        .then(|| child_memory(set, child, &desired, Some((found.uid, found.version))))
}

/// A UID and a resourceVersion.
pub(crate) type Version<'a> = (&'a str, &'a str);

/// What to remember about a child: its desired value, and the live version that is known to match it.
pub(crate) fn child_memory(
    set: &Set<'_>,
    child: &Child,
    desired: &Value,
    matching: Option<Version<'_>>,
) -> ChildMemory {
    let matching = matching.filter(|(_, version)| !version.is_empty());
    let matched = matching.map(|version| fingerprint(set, child, version));
    ChildMemory { matched, desired: set.shared.digest(desired), backoff: None, dropped: None }
}

/// Hashes every input of a child's comparison. While the hash is unchanged, the comparison can be skipped.
fn fingerprint(set: &Set<'_>, child: &Child, version: Version<'_>) -> u64 {
    let owner = set.owner.as_ref().map(|owner| &owner.uid);
    let reference = child.gets_owner_reference.then_some((owner, set.options.reference));
    let masks: Vec<_> = patch::diff_patches(set, child).map(ToString::to_string).collect();
    let rules = &set.options.rules;
    let marks = (set.stage_of(child), set.options.ordered_deletion, set.identity.owner_cluster_id());
    let options = (reference, masks, rules.ignore_record, rules.allow_unknown_fields, marks);
    let is_created_once = child.entry.options.is_created_once;
    let desired = ((!is_created_once).then_some(&child.entry.json), child.inputs.get());
    set.shared.fingerprint((desired, &child.entry.gvk.version, options, version))
}

/// Whether the pass would move a child out of `default`, which loses its data. Go's generating handlers put a child
/// there if it names no namespace.
fn moves_from_default(set: &Set<'_>, child: &Child, children: &[Child], kind: &ObservedKind) -> Result<bool> {
    if child.entry.key.namespace() == child.id.key.namespace() {
        return Ok(false);
    }
    let key = Key::namespaced("default", child.id.key.name());
    let is_desired = || children.iter().any(|other| other.kind() == child.kind() && other.id.key == key);
    match kind.labelled.get(&key).filter(|_| !is_desired()) {
        Some(object) => Ok(set.has_member(&kind.id(&key), &kind.parse(&**object)?)),
        None => Ok(false),
    }
}

/// The kinds and namespaces that a later pass would not search by itself. They are stored in the owner's `kinds-<hash>`
/// annotation before any child is written.
pub(crate) fn locations(
    set: &Set<'_>,
    children: &[Child],
    kinds: &[ObservedKind],
) -> BTreeSet<SearchLocation> {
    let options = set.options;
    let mut needed = BTreeSet::new();
    for kind in kinds {
        let has_cache = options.rules_for(kind.group_kind()).cache.is_some();
        for child in children.iter().filter(|child| child.kind() == kind.group_kind()) {
            let namespace = child.id.key.namespace();
            if options.lister_namespace.is_none()
                && !includes_namespace(kind.always_searched.as_deref(), namespace)
            {
                needed.insert(SearchLocation::new(kind.resource.gvk(), namespace));
            } else if !has_cache && options.accepts_any_kind() {
                needed.insert(SearchLocation::new(kind.resource.gvk(), None));
            }
        }
    }
    needed
}
