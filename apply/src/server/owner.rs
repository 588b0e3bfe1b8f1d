//! Requests about the owner. Our copy of it may be old, so before a step that would outlive or undo its deletion, the
//! server is asked.

use std::collections::BTreeSet;

use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Namespace;
use remuda_rest::{Key, ResourceType};
use serde::Deserialize;
use serde_json::{Value, json, value::to_raw_value};

use super::{Body, Edit, Edited, Head, Server};
use crate::{
    Error, KINDS_ANNOTATION_PREFIX, ObjectId, Result,
    format::owner::{Owner, Place},
    json,
    set::Set,
};

fn owner_from(id: &ObjectId, live: &Value) -> Owner {
    Owner::new(id.clone(), Head::deserialize(live).ok().map(|head| head.metadata).as_ref())
}

impl Server<'_> {
    pub async fn read_owner(self, id: &ObjectId) -> Result<Option<Owner>> {
        Ok(self.of_owner().fetch(id).await?.map(|live| owner_from(id, &live)))
    }

    /// Adds to the places noted on the owner, and returns those that were there. They are never taken off, so an old copy
    /// is never wrong.
    pub async fn note_on_owner(self, set: &Set<'_>, needed: &BTreeSet<Place>) -> Result<BTreeSet<Place>> {
        let mut noted = BTreeSet::new();
        let Some(owner) = &set.owner else { return Ok(noted) };
        let live = match (self.of_owner().fetch(&owner.id).await?, &owner.uid) {
            (None, None) => return Ok(noted),
            (Some(live), uid) if uid.as_ref().is_none_or(|uid| uid == json::meta(&live, "uid")) => live,
            _ => return Err(Error::OwnerGone(owner.id.clone())),
        };
        let mut note = |live: &Value| {
            noted = owner_from(&owner.id, live).places(&set.identity);
            let key = format!("{KINDS_ANNOTATION_PREFIX}{}", set.identity.hash);
            let patch = json!({"metadata": {"annotations": {key: Place::list(&(&noted | needed))}}});
            (!self.dry_run && !needed.is_subset(&noted)).then_some(Edit::Patch(patch))
        };
        match self.of_owner().edit(&owner.id, &live, &mut note).await? {
            Edited::Done => Ok(noted),
            Edited::Left if self.dry_run || needed.is_subset(&noted) => Ok(noted),
            Edited::Left | Edited::Gone => Err(Error::OwnerGone(owner.id.clone())),
        }
    }

    /// Fails with [`Error::OwnerGone`] unless `holds` for our copy of the owner and the server's. It is asked only if
    /// references tie the children to the owner, and we may read it.
    pub async fn check_owner(self, set: &Set<'_>, holds: fn(&Owner, &Owner) -> bool) -> Result<()> {
        let tied = set.owner.as_ref().filter(|owner| owner.uid.is_some() && set.options.reference.is_some());
        let Some(ours) = tied else { return Ok(()) };
        match self.read_owner(&ours.id).await {
            Err(Error::Request(error)) if error.is_forbidden() => Ok(()),
            Ok(Some(now)) if holds(ours, &now) => Ok(()),
            Ok(_) => Err(Error::OwnerGone(ours.id.clone())),
            Err(error) => Err(error),
        }
    }

    /// Few operators may read Namespaces. But the server refuses a create in a terminating one before it looks at the
    /// object, so a dry run with any kind of child tells. False if nothing does.
    pub fn is_owners_namespace_terminating<'f>(self, set: &'f Set<'_>) -> BoxFuture<'f, Result<bool>>
    where
        Self: 'f,
    {
        Box::pin(async move {
            let Some(owner) = &set.owner else { return Ok(false) };
            let Some(namespace) = owner.id.key.namespace() else { return Ok(false) };
            let mut kinds: Vec<_> = set.options.declared().map(|(gvk, _)| gvk.clone()).collect();
            kinds.extend(owner.places(&set.identity).iter().map(Place::gvk));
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
                match self.dry().send(&id, Body::Create(&blank)).await {
                    Err(Error::Request(error)) if error.is_namespace_terminating() => return Ok(true),
                    Err(Error::Request(error)) if error.is_forbidden() || error.is_not_served() => {}
                    Err(Error::Request(error)) if error.is_invalid() || error.is_already_exists() => {
                        return Ok(false);
                    }
                    Err(Error::Request(error)) if error.status().is_some_and(|status| status.code == 400) => {
                    }
                    other => return other.map(|_| false),
                }
            }
            let id = ObjectId { resource: ResourceType::of::<Namespace>(), key: Key::cluster(namespace) };
            match self.of_owner().fetch(&id).await {
                Err(Error::Request(error)) if error.is_forbidden() => Ok(false),
                found => Ok(found?.is_none_or(|live| json::is_terminating(&live))),
            }
        })
    }

    /// Fails if the owner has been deleted since our copy was read, or is orphaning its children.
    pub async fn confirm_owner(self, set: &Set<'_>) -> Result<()> {
        self.check_owner(set, |ours, now| {
            now.uid == ours.uid && now.terminating == ours.terminating && !now.orphaning
        })
        .await
    }
}
