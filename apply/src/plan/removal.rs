//! Decides which members leave the set, and in what order.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::{
    Error, HASH_LABEL, ObjectId, Result,
    format::{
        owner::{is_orphaned, refers_to},
        record,
    },
    json,
    kind::{CRD, Kinded, NAMESPACE, holds_others},
    object_set::Entry,
    observe::Found,
    set::{Child, Goal, Set, crd_name, has_prune_label},
};

/// A member as it was observed.
pub(crate) struct Member {
    pub id: ObjectId,
    pub live: Value,
}

/// The members that are going or due to go, with Namespaces and CRDs last, and an error for each that cannot be read.
pub(crate) fn due(
    set: &Set<'_>,
    entries: &[Entry],
    children: &[Child],
    kinds: &[Found],
) -> (Vec<Member>, Vec<Error>) {
    let desired: HashSet<_> = children.iter().map(|child| (child.kind(), &child.id.key)).collect();
    let labelled =
        kinds.iter().flat_map(|kind| kind.labelled.iter().map(move |(key, object)| (kind, key, object)));
    let is_desired = |kind: &Found, key| desired.contains(&(kind.group_kind(), key));
    let mut surplus: Vec<_> = labelled.clone().filter(|(kind, key, _)| !is_desired(kind, key)).collect();
    if surplus.is_empty() {
        return Default::default();
    }
    // Some servers show one object in two API groups.
    let kept = labelled.filter(|(kind, key, object)| is_desired(kind, key) && !object.uid().is_empty());
    let kept: HashSet<_> = kept.map(|(.., object)| object.uid()).collect();
    // An object that was refused outright is no child, but is desired all the same.
    let named: HashSet<_> = entries.iter().map(|entry| (entry.gvk.group_kind(), &entry.key)).collect();
    surplus.retain(|(kind, key, object)| {
        !kept.contains(object.uid()) && !named.contains(&(kind.group_kind(), key))
    });
    surplus.sort_by_key(|(kind, ..)| holds_others(kind.group_kind()));

    let mut due = Vec::new();
    let mut unreadable = Vec::new();
    let mut spared = Vec::new();
    for (kind, key, object) in surplus {
        let id = kind.id(key);
        if takes_along(&id, children.iter().map(|child| &child.id).chain(&spared)) {
            continue;
        }
        match kind.parse(&**object) {
            Ok(live) if is_left_to_the_collector(set, &live) => {}
            Ok(live) if json::is_terminating(&live) || may_delete(set, &id, &live) => {
                due.push(Member { id, live })
            }
            other => {
                unreadable.extend(other.err());
                spared.push(id);
            }
        }
    }
    // What is on its way out anyway is the first to count as room.
    due.sort_by_key(|member| !json::is_terminating(&member.live));
    (due, unreadable)
}

/// Whether deleting `container`, if it is a Namespace or a CRD, would delete any of `kept`.
pub(crate) fn takes_along<'a>(container: &ObjectId, mut kept: impl Iterator<Item = &'a ObjectId>) -> bool {
    match container.resource.group_kind() {
        NAMESPACE => kept.any(|object| object.key.namespace() == Some(container.key.name())),
        CRD => kept.any(|object| crd_name(&object.resource) == container.key.name()),
        _ => false,
    }
}

/// What forbids deleting the object, if anything does.
pub(crate) fn protection(set: &Set<'_>, id: &ObjectId, live: &Value) -> Option<&'static str> {
    if set.options.rules.no_delete || set.options.rules_for(id.resource.group_kind()).no_delete {
        return Some("the no-delete option");
    }
    has_prune_label(live).then_some("its label objectset.rio.cattle.io/prune=false")
}

pub(crate) fn may_delete(set: &Set<'_>, id: &ObjectId, live: &Value) -> bool {
    !json::is_terminating(live)
        && set.has_member(id, live)
        && protection(set, id, live).is_none()
        && !(set.goal == Goal::CleanUp && was_orphaned(set, live))
}

/// Whether the member has lost the owner reference that it was given.
pub(crate) fn was_orphaned(set: &Set<'_>, live: &Value) -> bool {
    set.owner.as_ref().is_some_and(|owner| is_orphaned(&owner.id, live, record::read(live).as_ref()))
}

/// Until the owner is gone, its finalizers may still need such a member.
fn is_left_to_the_collector(set: &Set<'_>, live: &Value) -> bool {
    let references = json::owner_references(live);
    let owner = set.owner.as_ref().filter(|owner| set.goal == Goal::CleanUp && owner.terminating);
    !references.is_empty()
        && owner.is_some_and(|owner| references.iter().all(|found| refers_to(found, &owner.id)))
}

/// Every member, in the order of releasing: those that show an orphaning go last, so that it still shows if we are cut short.
pub(crate) fn members(set: &Set<'_>, kinds: &[Found]) -> Result<Vec<Member>> {
    let mut members = Vec::new();
    for kind in kinds {
        for (key, object) in &kind.labelled {
            members.push(Member { id: kind.id(key), live: kind.parse(&**object)? });
        }
    }
    members.retain(|member| set.has_member(&member.id, &member.live));
    members.sort_by_cached_key(|Member { live, .. }| {
        (was_orphaned(set, live), !json::owner_references(live).is_empty())
    });
    Ok(members)
}

/// The patch that takes a member out of the set, and leaves it in the cluster.
pub(crate) fn release(set: &Set<'_>, live: &Value) -> Value {
    let is_ours = |found: &Value| set.owner.as_ref().is_some_and(|owner| refers_to(found, &owner.id));
    let others: Vec<_> = json::owner_references(live).iter().filter(|found| !is_ours(found)).collect();
    json!({"metadata": {"labels": {HASH_LABEL: null}, "ownerReferences": others}})
}
