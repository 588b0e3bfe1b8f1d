//! Decides in what order the objects that are no longer desired are deleted, and which deletes wait for which.

use std::collections::BTreeMap;

use remuda_rest::Key;
use serde_json::Value;

use super::{
    pvcs,
    removal::{LiveMember, contains},
};
use crate::{
    ObjectId, Readiness,
    format::stage::Stage,
    json,
    kind::{
        CONFIG_MAP, CRD, POD, PV, PVC, RBAC, SECRET, SERVICE_ACCOUNT, contains_objects, intercepts_requests,
        is_built_in, is_workload,
    },
    observe::ObservedKind,
    set::{Set, crd_name},
};

/// Sorts the members to delete into groups, by stage in reverse. A group is deleted once the one before it is gone.
///
/// Within a stage, a custom resource is deleted before a workload that may be its operator. Whatever the stages say, a
/// PVC, a volume, a Namespace or a CRD is never deleted before a member that would block its deletion.
pub(crate) fn groups(
    set: &Set<'_>,
    mut to_delete: Vec<LiveMember>,
    kinds: &[ObservedKind],
) -> Vec<Vec<LiveMember>> {
    to_delete.retain(|member| set.has_member(&member.id, &member.live));
    // In this order, each member's rank is final before another member's rank depends on it.
    to_delete.sort_by_key(|member| {
        let kind = member.id.kind();
        (contains_objects(kind), kind == PV, !intercepts_requests(kind))
    });
    let has_workload =
        to_delete.iter().any(|member| member.id.kind() == POD || is_workload(member.id.kind()));
    let roles: Vec<_> = to_delete.iter().filter(|member| member.id.kind().0 == RBAC).collect();
    let goes_first =
        |member: &LiveMember| has_workload && may_be_operated_by_the_set(&member.id, &roles, kinds);
    let mut ranks: Vec<_> =
        to_delete.iter().map(|member| (Stage::read(&member.live), goes_first(member))).collect();
    for (at, LiveMember { id, live }) in to_delete.iter().enumerate() {
        let kind = id.kind();
        let claim_ref = &live["spec"]["claimRef"];
        let bound_to = || Key::new(claim_ref["namespace"].as_str(), json::text(&claim_ref["name"]));
        let blocks_it = |other: &LiveMember| match kind {
            PVC => pvcs::mounts(&other.id, &other.live, id),
            PV => other.id.kind() == PVC && other.id.key == bound_to(),
            _ => contains(id, &other.id),
        };
        if matches!(kind, PVC | PV) || contains_objects(kind) {
            let users = to_delete.iter().zip(&ranks).filter(|(other, _)| blocks_it(other));
            ranks[at] = users.map(|(_, rank)| *rank).fold(ranks[at], Ord::min);
        }
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (rank, member) in ranks.into_iter().zip(to_delete) {
        groups.entry(rank).or_default().push(member);
    }
    groups.into_values().rev().collect()
}

/// Whether `id` is a custom resource whose CRD is a member too, or which one of the `roles` allows updating.
fn may_be_operated_by_the_set(id: &ObjectId, roles: &[&LiveMember], kinds: &[ObservedKind]) -> bool {
    let (group, _) = id.kind();
    let mut rules = roles.iter().flat_map(|role| json::items(&role.live["rules"]));
    let has_crd = |crds: &ObservedKind| crds.labelled.contains_key(&Key::cluster(&crd_name(&id.resource)));
    !is_built_in(group)
        && (kinds.iter().any(|kind| kind.group_kind() == CRD && has_crd(kind))
            || rules.any(|rule| {
                json::has_item(&rule["apiGroups"], group)
                    && ["update", "patch", "*"].iter().any(|verb| json::has_item(&rule["verbs"], verb))
            }))
}

/// When an undesired member is deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DeleteTiming {
    Now,
    /// A later pass deletes the member.
    Later,
    /// The member is a Namespace or a CRD, and contains a member that has turned out to stay.
    Never,
}

/// The result of trying to delete a member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Deletion {
    Gone,
    /// The member is deleted but still exists, so the next group waits.
    Terminating,
    /// The delete failed, so the member stays and the next group waits.
    Failed,
    Stays,
}

/// Tracks a pass through the [`groups`], and decides from the earlier deletes when each member may be deleted.
#[derive(Default)]
pub(crate) struct PruneProgress<'a> {
    /// Some child is not ready, so Pods of the previous version may have to restart with their old configuration.
    is_rolling_out: bool,
    group_waits: bool,
    next_group_waits: bool,
    pub postponed: Vec<&'a ObjectId>,
    staying: Vec<&'a ObjectId>,
}

impl<'a> PruneProgress<'a> {
    pub fn new(is_rolling_out: bool, all_wait: bool) -> Self {
        Self { is_rolling_out, next_group_waits: all_wait, ..Self::default() }
    }

    /// Begins a group, and tells whether it waits for an earlier one.
    pub fn next_group(&mut self) -> bool {
        self.group_waits = self.next_group_waits;
        self.group_waits
    }

    pub fn timing(&mut self, LiveMember { id, live }: &'a LiveMember) -> DeleteTiming {
        let kind = id.kind();
        let contains_any =
            |others: &[&ObjectId]| contains_objects(kind) && others.iter().any(|other| contains(id, other));
        let is_needed_by_pods = matches!(kind, PVC | CONFIG_MAP | SECRET | SERVICE_ACCOUNT);
        if json::is_terminating(live) {
            DeleteTiming::Now
        } else if contains_any(&self.staying) {
            DeleteTiming::Never
        } else if self.group_waits
            || self.is_rolling_out && is_needed_by_pods
            || contains_any(&self.postponed)
        {
            self.postponed.push(id);
            DeleteTiming::Later
        } else {
            DeleteTiming::Now
        }
    }

    /// Records the result of a delete. `is_awaited` says whether the next group waits for this group at all.
    pub fn record(&mut self, id: &'a ObjectId, pruned: Deletion, is_awaited: bool) {
        self.next_group_waits |= is_awaited && matches!(pruned, Deletion::Terminating | Deletion::Failed);
        if matches!(pruned, Deletion::Failed | Deletion::Stays) {
            self.postponed.pop_if(|last| *last == id);
            self.staying.push(id);
        }
    }
}

/// Predicts for a dry run whether the member would still exist right after its delete.
pub(crate) fn would_outlast_delete(LiveMember { id, live }: &LiveMember) -> bool {
    !json::is_empty(&live["metadata"]["finalizers"]) || contains_objects(id.kind()) || has_pods(id, live)
}

/// Why a deleted member still exists.
pub(crate) fn why_it_stays(live: &Value) -> Readiness {
    Readiness::InProgress(match live["metadata"]["finalizers"][0].as_str() {
        Some("foregroundDeletion") => "it is being deleted, after its dependents".to_owned(),
        Some(finalizer) => format!("it is being deleted, and the finalizer {finalizer} holds it"),
        None => "it is being deleted".to_owned(),
    })
}

/// Whether a workload's controller has made Pods for it. After a background delete they would outlive it.
///
/// Only fields that the controller writes count, because a foreground delete never ends on a server with no
/// controllers.
pub(crate) fn has_pods(id: &ObjectId, live: &Value) -> bool {
    let counts = |field: &str| !json::is_zero(&live["status"][field]);
    let has = |field: &str| !live["status"][field].is_null();
    match id.kind() {
        ("apps", "Deployment") => json::annotation(live, "deployment.kubernetes.io/revision").is_some(),
        ("apps", "StatefulSet") => counts("replicas") && has("collisionCount"),
        ("apps", "ReplicaSet") | ("", "ReplicationController") => counts("replicas"),
        ("apps", "DaemonSet") => counts("currentNumberScheduled"),
        ("batch", "Job") => counts("active") && has("uncountedTerminatedPods"),
        ("batch", "CronJob") => counts("active"),
        _ => false,
    }
}
