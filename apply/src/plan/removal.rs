//! Decides which of a set's live objects that are no longer desired are deleted, and which are kept and why. This
//! module also builds the patches that take an object out of the set or remove its ownerReference.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::{
    APPLIED_ANNOTATION, Error, HASH_LABEL, HOME_ANNOTATION, KeepReason, Kept, ObjectId, Result,
    format::{identity::Ownership, record},
    json,
    kind::{self, CRD, Kinded, NAMESPACE, contains_objects},
    object_set::Entry,
    observe::ObservedKind,
    other_tools::keep_marks,
    set::{Child, PassMode, Set, crd_name},
};

/// A member of the set, with its JSON as it was observed.
#[derive(Clone)]
pub(crate) struct LiveMember {
    pub id: ObjectId,
    pub live: Value,
}

/// The members that are no longer desired.
#[derive(Default)]
pub(crate) struct UndesiredMembers {
    /// The members to delete, and those already terminating. The contents of Namespaces and CRDs are not checked yet.
    pub to_delete: Vec<LiveMember>,
    pub kept: Vec<Kept>,
    /// The members that must lose their owner reference, or the garbage collector would delete what apply keeps.
    pub with_unwanted_reference: Vec<LiveMember>,
    /// An error for each member that cannot be decoded.
    pub unreadable: Vec<Error>,
}

pub(crate) fn undesired_members(
    set: &Set<'_>,
    entries: &[Entry],
    children: &[Child],
    kinds: &[ObservedKind],
) -> UndesiredMembers {
    let desired: HashSet<_> = children.iter().map(|child| (child.kind(), &child.id.key)).collect();
    let labelled =
        kinds.iter().flat_map(|kind| kind.labelled.iter().map(move |(key, object)| (kind, key, object)));
    let is_desired = |kind: &ObservedKind, key| desired.contains(&(kind.group_kind(), key));
    let mut undesired: Vec<_> = labelled.clone().filter(|(kind, key, _)| !is_desired(kind, key)).collect();
    if undesired.is_empty() {
        return UndesiredMembers::default();
    }
    // Some servers show one object in two API groups. It is desired if either form is.
    let aliases = labelled.filter(|(kind, key, object)| is_desired(kind, key) && !object.uid().is_empty());
    let aliases: HashSet<_> = aliases.map(|(.., object)| object.uid()).collect();
    undesired.retain(|(.., object)| !aliases.contains(object.uid()));
    undesired.sort_by_key(|(kind, ..)| contains_objects(kind.group_kind()));
    // A refused object, or a hook that is not applied, is not a child. It is still in the `ObjectSet`, so it stays.
    let named = entries.iter().flat_map(|entry| {
        let namespaces = [entry.key.namespace(), entry.key.namespace().or(Some(set.default_namespace()))];
        namespaces.map(|namespace| (entry.gvk.group_kind(), namespace, entry.key.name()))
    });
    let named: HashSet<_> = named.collect();

    let mut result = UndesiredMembers::default();
    let mut staying = Vec::new();
    let mut unmanaged = Vec::new();
    for (kind, key, object) in undesired {
        let id = kind.id(key);
        if named.contains(&(kind.group_kind(), key.namespace(), key.name())) {
            staying.push(id);
            continue;
        }
        let member = match kind.parse(&**object) {
            Ok(live) => LiveMember { id, live },
            Err(error) => {
                result.unreadable.push(error);
                staying.push(id);
                continue;
            }
        };
        if has_unwanted_reference(set, &member) {
            result.with_unwanted_reference.push(member.clone());
        }
        match disposition(set, &member, children.iter().map(|child| &child.id).chain(&staying), &unmanaged) {
            Disposition::Delete => result.to_delete.push(member),
            Disposition::LeftToGarbageCollector => {}
            Disposition::Kept(reason) => {
                result.kept.push(Kept { object: member.id.clone(), reason });
                staying.push(member.id);
            }
            Disposition::Unmanaged => unmanaged.push(member.id),
        }
    }
    // Terminating members come first, so that their quota is counted before another member is deleted early.
    result.to_delete.sort_by_key(|member| !json::is_terminating(&member.live));
    result
}

enum Disposition {
    Delete,
    LeftToGarbageCollector,
    Kept(KeepReason),
    /// The object has the set's label but is not a member, like a copy of one. Apply leaves it alone.
    Unmanaged,
}

fn disposition<'a>(
    set: &Set<'_>,
    LiveMember { id, live }: &LiveMember,
    mut staying: impl Iterator<Item = &'a ObjectId>,
    unmanaged: &[ObjectId],
) -> Disposition {
    match set.ownership(id, live) {
        _ if json::is_terminating(live) => return Disposition::Delete,
        Ownership::Member if !(set.mode == PassMode::CleanUp && was_orphaned(set, live)) => {}
        Ownership::UnknownHome => return Disposition::Kept(KeepReason::UnknownHome),
        _ => return Disposition::Unmanaged,
    }
    if is_left_to_garbage_collector(set, id, live) {
        return Disposition::LeftToGarbageCollector;
    }
    if let Some(protection) = protection(set, id, live) {
        return Disposition::Kept(KeepReason::Protected(protection));
    }
    if !contains_objects(id.kind()) {
        return Disposition::Delete;
    }
    let member = staying.find(|other| contains(id, other)).cloned().map(KeepReason::HoldsMember);
    let other = || unmanaged.iter().find(|other| contains(id, other)).cloned().map(KeepReason::HoldsOther);
    member.or_else(other).map_or(Disposition::Delete, Disposition::Kept)
}

/// Whether `holder` is a Namespace or a CRD, and deleting it would delete `object`.
pub(crate) fn contains(holder: &ObjectId, object: &ObjectId) -> bool {
    match holder.kind() {
        NAMESPACE => object.key.namespace() == Some(holder.key.name()),
        CRD => crd_name(&object.resource) == holder.key.name(),
        _ => false,
    }
}

/// Whether the member is the owner's Namespace or CRD, which cannot be gone before the owner is.
pub(crate) fn contains_owner(set: &Set<'_>, id: &ObjectId) -> bool {
    set.options.rules.owner_cluster.is_none()
        && set.owner.as_ref().is_some_and(|owner| contains(id, &owner.id))
}

/// What forbids deleting the object, if anything does.
pub(crate) fn protection(set: &Set<'_>, id: &ObjectId, live: &Value) -> Option<&'static str> {
    if set.options.rules.no_delete || set.options.rules_for(id.kind()).no_delete {
        return Some("the no-delete option");
    }
    keep_marks::find(live)
}

pub(crate) fn may_delete(set: &Set<'_>, id: &ObjectId, live: &Value) -> bool {
    !json::is_terminating(live)
        && set.has_member(id, live)
        && protection(set, id, live).is_none()
        && !(set.mode == PassMode::CleanUp && was_orphaned(set, live))
}

/// Whether the member has lost the owner reference that its record shows. An orphaning delete does that.
pub(crate) fn was_orphaned(set: &Set<'_>, live: &Value) -> bool {
    let refers = |object: &Value| json::owner_references(object).iter().any(|found| is_to_owner(set, found));
    set.owner.is_some() && !refers(live) && record::read(live).as_ref().is_some_and(refers)
}

/// Whether `reference` has the kind and the name of the set's owner, whatever its UID.
fn is_to_owner(set: &Set<'_>, reference: &Value) -> bool {
    let owner = set.owner.as_ref().map(|owner| &owner.id);
    owner.is_some_and(|owner| {
        kind::of_json(reference) == owner.kind() && reference["name"] == owner.key.name()
    })
}

/// Whether the member must have no owner reference, whatever the options ask for.
fn must_outlive_owner(set: &Set<'_>, id: &ObjectId, live: &Value) -> bool {
    set.options.guards_crd(id.kind()) || keep_marks::find(live).is_some()
}

fn has_unwanted_reference(set: &Set<'_>, LiveMember { id, live }: &LiveMember) -> bool {
    json::owner_references(live).iter().any(|found| is_to_owner(set, found))
        && must_outlive_owner(set, id, live)
        && !json::is_terminating(live)
        && set.has_member(id, live)
}

/// Whether the garbage collector deletes the member after the owner. Until then the owner's finalizers may need it.
fn is_left_to_garbage_collector(set: &Set<'_>, id: &ObjectId, live: &Value) -> bool {
    set.mode == PassMode::CleanUp
        && set.owner.as_ref().is_some_and(|owner| owner.terminating)
        && !set.deletes_in_order()
        && !json::owner_references(live).is_empty()
        && other_references(set, live).is_empty()
        && !must_outlive_owner(set, id, live)
}

/// Every member, in the order of releasing. Orphaned members come last, so that the orphaning can still be detected if
/// the pass is interrupted.
pub(crate) fn members(set: &Set<'_>, kinds: &[ObservedKind]) -> Result<Vec<LiveMember>> {
    let mut members = Vec::new();
    for kind in kinds {
        for (key, object) in &kind.labelled {
            members.push(LiveMember { id: kind.id(key), live: kind.parse(&**object)? });
        }
    }
    members.retain(|member| set.has_member(&member.id, &member.live));
    members.sort_by_cached_key(|LiveMember { live, .. }| {
        (was_orphaned(set, live), !json::owner_references(live).is_empty())
    });
    Ok(members)
}

/// The object's owner references, without those to the set's owner.
fn other_references<'v>(set: &Set<'_>, object: &'v Value) -> Vec<&'v Value> {
    json::owner_references(object).iter().filter(|found| !is_to_owner(set, found)).collect()
}

/// The patch that takes a member out of the set, and leaves it in the cluster.
pub(crate) fn release(set: &Set<'_>, live: &Value) -> Value {
    json!({"metadata": {
        "labels": {HASH_LABEL: null},
        "annotations": {HOME_ANNOTATION: null},
        "ownerReferences": other_references(set, live),
    }})
}

/// The patch that removes a member's owner reference, also from the record, or the member would look orphaned.
pub(crate) fn unreference(set: &Set<'_>, id: &ObjectId, live: &Value) -> Value {
    let mut patch = json!({"metadata": {"ownerReferences": other_references(set, live)}});
    if let Some(mut record) = record::read(live) {
        let others = json!(other_references(set, &record));
        json::set(&mut record, &["metadata"], "ownerReferences", others);
        let (_, text) = record::fit(id.kind(), record, super::patch::record_space(live));
        json::set_annotation(&mut patch, APPLIED_ANNOTATION, Some(text));
    }
    patch
}
