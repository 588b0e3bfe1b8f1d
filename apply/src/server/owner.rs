//! Requests about the owner of a set. A pass can start just before its owner is deleted. To avoid bringing deleted
//! children back, apply checks with the API server that the owner still exists.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Namespace;
use remuda_rest::{Key, ResourceType};
use serde::Deserialize;
use serde_json::{Value, json, value::to_raw_value};

use super::{Body, Edit, EditResult, MetadataOnly, Server, unless_forbidden};
use crate::{
    Error, KINDS_ANNOTATION_PREFIX, ObjectId, Result,
    format::owner::{Owner, SearchLocation},
    json,
    set::Set,
};

fn owner_from(id: &ObjectId, live: &Value) -> Owner {
    Owner::new(id.clone(), &MetadataOnly::deserialize(live).map(|object| object.metadata).unwrap_or_default())
}

impl Server<'_> {
    pub async fn read_owner(self, id: &ObjectId) -> Result<Option<Owner>> {
        Ok(self.of_owner().fetch(id).await?.map(|live| owner_from(id, &live)))
    }

    /// Adds the kinds and namespaces in `needed` to the owner's `kinds-<hash>` annotation, and returns those that it
    /// listed before. None is ever removed, so an old copy of the owner may lack some but never has a wrong one.
    pub async fn annotate_owner(
        self,
        set: &Set<'_>,
        needed: &BTreeSet<SearchLocation>,
    ) -> Result<BTreeSet<SearchLocation>> {
        let mut annotated = BTreeSet::new();
        let Some(owner) = &set.owner else { return Ok(annotated) };
        let live = match (self.of_owner().fetch(&owner.id).await?, &owner.uid) {
            (None, None) => return Ok(annotated),
            (Some(live), uid) if uid.as_ref().is_none_or(|uid| uid == json::meta(&live, "uid")) => live,
            _ => return Err(Error::OwnerGone(owner.id.clone())),
        };
        let mut annotate = |live: &Value| {
            annotated = owner_from(&owner.id, live).locations(&set.identity);
            let key = format!("{KINDS_ANNOTATION_PREFIX}{}", set.identity.hash);
            let patch =
                json!({"metadata": {"annotations": {key: SearchLocation::list(&(&annotated | needed))}}});
            (!self.dry_run && !needed.is_subset(&annotated)).then_some(Edit::Patch(patch))
        };
        match self.of_owner().edit(&owner.id, &live, &mut annotate).await? {
            EditResult::Done => Ok(annotated),
            EditResult::Skipped if self.dry_run || needed.is_subset(&annotated) => Ok(annotated),
            EditResult::Skipped | EditResult::Gone => Err(Error::OwnerGone(owner.id.clone())),
        }
    }

    /// Reads the owner, and fails with [`Error::OwnerGone`] unless `holds` is true for the pass's copy and the current
    /// one. The check is skipped if children get no owner references, or reading the owner is forbidden.
    pub async fn check_owner(self, set: &Set<'_>, holds: fn(&Owner, &Owner) -> bool) -> Result<()> {
        let tied = set.owner.as_ref().filter(|owner| owner.uid.is_some() && set.options.reference.is_some());
        let Some(ours) = tied else { return Ok(()) };
        match unless_forbidden(self.read_owner(&ours.id).await)? {
            Some(now) if !now.as_ref().is_some_and(|now| holds(ours, now)) => {
                Err(Error::OwnerGone(ours.id.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Few operators may read Namespaces. But the server refuses a create in a terminating namespace before it
    /// validates the object, so a dry-run create of any child's kind gives the answer. False if there is no way to
    /// tell.
    pub async fn is_owners_namespace_terminating(self, set: &Set<'_>) -> Result<bool> {
        let Some(owner) = &set.owner else { return Ok(false) };
        let Some(namespace) = owner.id.key.namespace() else { return Ok(false) };
        let mut kinds: Vec<_> = set.options.declared().map(|(gvk, _)| gvk.clone()).collect();
        kinds.extend(owner.locations(&set.identity).iter().map(SearchLocation::gvk));
        kinds.retain(|_| set.options.rules.owner_cluster.is_none());
        for gvk in kinds {
            let resource = match self.rest.resolve(&gvk).await {
                Ok(resource) if resource.is_namespaced() => resource,
                Err(error) if !error.is_not_served() => return Err(error.into()),
                _ => continue,
            };
            let blank =
                json!({"apiVersion": gvk.api_version(), "kind": gvk.kind, "metadata": {"name": "probe"}});
            let blank = to_raw_value(&blank).unwrap_or_default();
            let id = ObjectId { resource, key: Key::namespaced(namespace, "probe") };
            let refusal = match self.dry().send(&id, Body::Create(&blank)).await {
                Err(Error::Request(refusal)) => refusal,
                other => return other.map(|_| false),
            };
            match refusal.status().map(|status| status.code) {
                _ if refusal.is_namespace_terminating() => return Ok(true),
                _ if refusal.is_forbidden() || refusal.is_not_served() => {}
                _ if refusal.is_invalid() || refusal.is_already_exists() => return Ok(false),
                Some(400) => {}
                _ => return Err(refusal.into()),
            }
        }
        let id = ObjectId { resource: ResourceType::of::<Namespace>(), key: Key::cluster(namespace) };
        let found = unless_forbidden(self.of_owner().fetch(&id).await)?;
        Ok(found.is_some_and(|live| live.is_none_or(|live| json::is_terminating(&live))))
    }

    /// Fails if the owner has been deleted since the pass's copy was read, or is orphaning its children.
    pub async fn confirm_owner(self, set: &Set<'_>) -> Result<()> {
        self.check_owner(set, |ours, now| {
            now.uid == ours.uid && now.terminating == ours.terminating && !now.orphaning
        })
        .await
    }
}
