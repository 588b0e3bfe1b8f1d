//! Decides whether a Namespace or a CRD may be deleted. The server also deletes every object in the Namespace, or of
//! the CRD's kind, so apply keeps the Namespace or the CRD if any of those objects must not be lost.

use foldhash::HashSet;
use remuda_rest::{Key, ResourceType};
use serde_json::Value;

use super::removal::{self, LiveMember};
use crate::{
    HASH_LABEL, KeepReason, Membership, ObjectId, json,
    kind::{
        self, CONFIG_MAP, CRD, GroupKind, Kinded, NAMESPACE, PVC, RBAC, SECRET, SERVICE_ACCOUNT,
        contains_objects,
    },
    other_tools::keep_marks,
    set::{Child, PassMode, Set},
};

/// Kinds that hold no user data, and that controllers and platforms create in every Namespace.
const DISPOSABLE_KINDS: [GroupKind<'static>; 9] = [
    ("", "Endpoints"),
    ("", "LimitRange"),
    ("", "ResourceQuota"),
    SERVICE_ACCOUNT,
    ("coordination.k8s.io", "Lease"),
    ("discovery.k8s.io", "EndpointSlice"),
    ("networking.k8s.io", "NetworkPolicy"),
    (RBAC, "Role"),
    (RBAC, "RoleBinding"),
];

/// The ConfigMaps by which CA certificates are published in every Namespace.
const DISPOSABLE_CONFIG_MAPS: [&str; 4] =
    ["istio-ca-crl", "istio-ca-root-cert", "kube-root-ca.crt", "openshift-service-ca.crt"];

/// Whether the member's contents must be checked before it is pruned. When the set's owner is being deleted, a
/// Namespace that is a member is deleted without the check.
pub(crate) fn needs_check(set: &Set<'_>, id: &ObjectId) -> bool {
    match id.kind() {
        NAMESPACE => set.mode != PassMode::CleanUp && !set.options.rules_for(NAMESPACE).delete_contents,
        kind => set.options.guards_crd(kind),
    }
}

/// The kind that a CRD defines, in its storage version if that is served, so that listing it needs no conversion.
pub(crate) fn kind_of(crd: &Value) -> Option<ResourceType> {
    let served = crd["spec"]["versions"].as_array()?.iter().filter(|version| version["served"] == true);
    kind::of_crd(crd, served.max_by_key(|version| version["storage"] == true)?["name"].as_str()?)
}

/// Checks the objects in one Namespace, or of one CRD, one at a time.
pub(crate) struct Contents<'a> {
    set: &'a Set<'a>,
    /// The Namespace or the CRD.
    pub holder: &'a LiveMember,
    /// The UIDs of the members that this pass deletes, and whose dependents the garbage collector then deletes.
    pruned_uids: HashSet<&'a str>,
    /// The kind and key of each child. `None` if the children may lack some desired objects, as when a Namespace or a
    /// CRD is replaced after a failure or in a teardown. No member then counts as undesired.
    desired: Option<HashSet<(GroupKind<'a>, &'a Key)>>,
}

impl<'a> Contents<'a> {
    pub fn new(
        set: &'a Set<'a>,
        holder: &'a LiveMember,
        children: Option<&'a [Child]>,
        to_delete: impl IntoIterator<Item = &'a LiveMember>,
    ) -> Self {
        // A Namespace or a CRD may still be kept, so its dependents are not sure to be deleted.
        let takes_dependents =
            |member: &&LiveMember| !contains_objects(member.id.kind()) && !is_orphaning(&member.live);
        let pruned = to_delete.into_iter().filter(takes_dependents);
        let pruned_uids = pruned.map(|member| json::meta(&member.live, "uid")).collect();
        let desired = children.map(|all| all.iter().map(|child| (child.kind(), &child.id.key)).collect());
        Self { set, holder, pruned_uids, desired }
    }

    /// Why the Namespace or the CRD must be kept because of `object`, of which only the metadata is read.
    ///
    /// `checked_kinds` holds all the kinds whose objects are being checked.
    pub fn reason_to_keep(
        &self,
        resource: &ResourceType,
        object: &Value,
        checked_kinds: &[ResourceType],
    ) -> Option<KeepReason> {
        let key = Key::new(object["metadata"]["namespace"].as_str(), json::meta(object, "name"));
        let id = ObjectId { resource: resource.clone(), key };
        // A keep mark is a label or an annotation that forbids deletion, such as `helm.sh/resource-policy=keep`.
        let has_keep_mark = keep_marks::find(object).is_some();
        let may_be_lost = match self.set.options.rules_for(self.holder.id.kind()).delete_contents {
            true => !has_keep_mark,
            false => {
                self.is_deleted_anyway(&id, object)
                    || !has_keep_mark && self.is_expendable(&id, object, checked_kinds)
            }
        };
        (!may_be_lost).then(|| match self.set.has_member(&id, object) {
            true => KeepReason::HoldsMember(id),
            false => KeepReason::HoldsOther(id),
        })
    }

    /// Whether the object is terminating, has ownerReferences only to pruned members, or is itself being pruned.
    fn is_deleted_anyway(&self, id: &ObjectId, object: &Value) -> bool {
        let is_pruned_member = |desired: &HashSet<_>| {
            !desired.contains(&(id.kind(), &id.key))
                && self.set.options.searches(&id.key)
                && removal::may_delete(self.set, id, object)
        };
        let references = json::owner_references(object);
        !references.is_empty() && references.iter().all(|reference| self.refers_to_pruned(reference))
            || json::is_terminating(object) && !is_orphaning(object)
            || self.desired.as_ref().is_some_and(is_pruned_member)
    }

    fn refers_to_pruned(&self, reference: &Value) -> bool {
        self.pruned_uids.contains(json::text(&reference["uid"]))
    }

    /// Whether the object is in no set, and either is disposable or has ownerReferences only to objects that are pruned
    /// or are checked themselves.
    fn is_expendable(&self, id: &ObjectId, object: &Value, checked_kinds: &[ResourceType]) -> bool {
        // Only an object with both the hash label and a set's annotations is in a set. Either alone may be a copy:
        // Endpoints copy a Service's labels, and ReplicaSets a Deployment's annotations.
        if json::label(object, HASH_LABEL).is_some() && Membership::of_value(object).is_some() {
            return false;
        }
        let kind = id.kind();
        let in_namespace = self.holder.id.kind() != CRD;
        // The check of the object that an ownerReference names stands for its dependents, except PVCs, which hold data.
        let may_rely_on_reference = in_namespace && kind != PVC;
        let is_pruned_or_checked = |reference: &Value| {
            let referenced_kind = kind::of_json(reference);
            self.refers_to_pruned(reference)
                || may_rely_on_reference
                    && !DISPOSABLE_KINDS.contains(&referenced_kind)
                    && checked_kinds.iter().any(|kind| kind.group_kind() == referenced_kind)
        };
        let references = json::owner_references(object);
        !references.is_empty() && references.iter().all(is_pruned_or_checked)
            || in_namespace && is_disposable(id, object)
    }
}

/// Whether the object has the `orphan` finalizer, so that its dependents outlive it.
fn is_orphaning(object: &Value) -> bool {
    json::has_item(&object["metadata"]["finalizers"], "orphan")
}

fn is_disposable(id: &ObjectId, object: &Value) -> bool {
    let is_of_an_account = |reference: &Value| reference["kind"] == SERVICE_ACCOUNT.1;
    match id.kind() {
        CONFIG_MAP => DISPOSABLE_CONFIG_MAPS.contains(&id.key.name()),
        // A service account's token or pull secret.
        SECRET => {
            json::annotation(object, "kubernetes.io/service-account.name").is_some()
                || json::owner_references(object).iter().any(is_of_an_account)
        }
        kind => DISPOSABLE_KINDS.contains(&kind),
    }
}
