//! Decides which members leave the set, and in what order.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use crate::{
    Error, HASH_LABEL, ObjectId, Readiness, Result,
    format::{
        owner::{is_orphaned, refers_to},
        record,
        stage::Stage,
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

/// The members among `due` by their stage, the last first. A Namespace or CRD goes no earlier than what it holds.
pub(crate) fn in_reverse_stages(set: &Set<'_>, mut due: Vec<Member>) -> Vec<Vec<Member>> {
    due.retain(|member| set.has_member(&member.id, &member.live));
    due.sort_by_key(|member| holds_others(member.id.resource.group_kind()));
    let stage_of = |member: &Member| {
        let held = due.iter().filter(|other| takes_along(&member.id, [&other.id].into_iter()));
        let held = held.map(|other| Stage::read(&other.live));
        let own = Stage::read(&member.live);
        if holds_others(member.id.resource.group_kind()) { held.fold(own, Stage::min) } else { own }
    };
    let numbers: Vec<_> = due.iter().map(stage_of).collect();
    let mut stages = BTreeMap::<_, Vec<_>>::new();
    for (stage, member) in numbers.into_iter().zip(due) {
        stages.entry(stage).or_default().push(member);
    }
    stages.into_values().rev().collect()
}

/// Whether the member is the owner's Namespace or CRD, which cannot be gone before the owner is.
pub(crate) fn holds_owner(set: &Set<'_>, id: &ObjectId) -> bool {
    set.options.rules.owner_cluster.is_none() && takes_along(id, set.owner.iter().map(|owner| &owner.id))
}

/// What a member that has been deleted is waiting for.
pub(crate) fn why_it_stays(live: &Value) -> Readiness {
    Readiness::InProgress(match live["metadata"]["finalizers"][0].as_str() {
        Some("foregroundDeletion") => "it is being deleted, after its dependents".to_owned(),
        Some(finalizer) => format!("it is being deleted, and the finalizer {finalizer} holds it"),
        None => "it is being deleted".to_owned(),
    })
}

/// Whether a workload's controller has made Pods for it. After a background delete they would outlive it.
///
/// A count that somebody else wrote stands for no Pods. A server with no controllers would never end a foreground delete.
pub(crate) fn has_pods(id: &ObjectId, live: &Value) -> bool {
    let counts = |field: &str| !json::is_blank(&live["status"][field]);
    let has = |field: &str| !live["status"][field].is_null();
    match id.resource.group_kind() {
        ("apps", "Deployment") => json::annotation(live, "deployment.kubernetes.io/revision").is_some(),
        ("apps", "StatefulSet") => counts("replicas") && has("collisionCount"),
        ("apps", "ReplicaSet") | ("", "ReplicationController") => counts("replicas"),
        ("apps", "DaemonSet") => counts("currentNumberScheduled"),
        ("batch", "Job") => counts("active") && has("uncountedTerminatedPods"),
        ("batch", "CronJob") => counts("active"),
        _ => false,
    }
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
        && !set.deletes_in_order()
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
