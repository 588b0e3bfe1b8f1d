//! Decides whether a Namespace or a CRD may be deleted. The server deletes every object in the Namespace, or of the
//! CRD's kind, along with it, so apply keeps it if any of those objects must not be lost.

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
    readiness::true_condition,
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

/// Whether the member's contents must be checked before pruning. A deleted owner's Namespace is deleted unchecked.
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

/// Whether the server has ever served the CRD's kind. If not, there can be no objects.
pub(crate) fn was_established(crd: &Value) -> bool {
    true_condition(crd, "Established").is_some()
}

/// Checks the objects in one Namespace, or of one CRD, one at a time.
pub(crate) struct Contents<'a> {
    set: &'a Set<'a>,
    /// The Namespace or the CRD.
    pub holder: &'a LiveMember,
    /// The UIDs of the members that this pass deletes, along with their dependents.
    pruned: HashSet<&'a str>,
    /// The kind and key of each child. `None` if the pass cannot tell which members are no longer desired.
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
        let pruned = to_delete
            .into_iter()
            .filter(takes_dependents)
            .map(|member| json::meta(&member.live, "uid"))
            .collect();
        let desired = children.map(|all| all.iter().map(|child| (child.kind(), &child.id.key)).collect());
        Self { set, holder, pruned, desired }
    }

    /// Why the Namespace or the CRD must be kept because of `object`, of which only the metadata is read.
    ///
    /// `listed` holds all the kinds whose objects are being checked.
    pub fn reason_to_keep(
        &self,
        resource: &ResourceType,
        object: &Value,
        listed: &[ResourceType],
    ) -> Option<KeepReason> {
        let key = Key::new(object["metadata"]["namespace"].as_str(), json::meta(object, "name"));
        let id = ObjectId { resource: resource.clone(), key };
        let is_marked = keep_marks::find(object).is_some();
        let may_be_lost = match self.set.options.rules_for(self.holder.id.kind()).delete_contents {
            true => !is_marked,
            false => {
                self.is_deleted_anyway(&id, object) || !is_marked && self.is_expendable(&id, object, listed)
            }
        };
        (!may_be_lost).then(|| match self.set.has_member(&id, object) {
            true => KeepReason::HoldsMember(id),
            false => KeepReason::HoldsOther(id),
        })
    }

    /// Whether the object is deleted anyway: it is terminating, its owners are being pruned, or it is being pruned.
    fn is_deleted_anyway(&self, id: &ObjectId, object: &Value) -> bool {
        let lister = self.set.options.lister_namespace.as_deref();
        let has_left = |desired: &HashSet<_>| {
            !desired.contains(&(id.kind(), &id.key))
                && lister.zip(id.key.namespace()).is_none_or(|(searched, actual)| searched == actual)
                && removal::may_delete(self.set, id, object)
        };
        let references = json::owner_references(object);
        !references.is_empty() && references.iter().all(|reference| self.refers_to_pruned(reference))
            || json::is_terminating(object) && !is_orphaning(object)
            || self.desired.as_ref().is_some_and(has_left)
    }

    fn refers_to_pruned(&self, reference: &Value) -> bool {
        self.pruned.contains(json::text(&reference["uid"]))
    }

    /// Whether the object is in no set, and either is disposable or has an owner in the Namespace that is checked too.
    fn is_expendable(&self, id: &ObjectId, object: &Value, listed: &[ResourceType]) -> bool {
        // Endpoints copy a Service's labels, and ReplicaSets a Deployment's annotations, so a member must have both.
        if json::label(object, HASH_LABEL).is_some() && Membership::of_tree(object).is_some() {
            return false;
        }
        let kind = id.kind();
        let in_namespace = self.holder.id.kind() != CRD;
        // The check of an owner in the Namespace covers its dependents, except for PVCs, which hold data.
        let is_checked_by_owner = in_namespace && kind != PVC;
        let is_covered = |reference: &Value| {
            let owner = kind::of_json(reference);
            self.refers_to_pruned(reference)
                || is_checked_by_owner
                    && !DISPOSABLE_KINDS.contains(&owner)
                    && listed.iter().any(|kind| kind.group_kind() == owner)
        };
        let references = json::owner_references(object);
        !references.is_empty() && references.iter().all(is_covered)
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
