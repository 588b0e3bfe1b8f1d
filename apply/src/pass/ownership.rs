//! A pass's dealings with the owner. Our copy of it may be old, so before a step that would outlive or undo
//! its deletion, the server is asked.

use std::{collections::BTreeSet, sync::Arc};

use kube::core::ObjectMeta;
use remuda_rest::Verb;
use serde::Deserialize;
use serde_json::json;

use super::{MOST_ATTEMPTS, Pass, child::Child, requests::decode};
use crate::{
    Error, KINDS_ANNOTATION_PREFIX, ObjectId, Result,
    owner::{Owner, Place},
};

impl Pass<'_> {
    async fn read_owner(&self, id: &ObjectId) -> Result<Option<ObjectMeta>> {
        #[derive(Deserialize)]
        struct Head {
            metadata: ObjectMeta,
        }
        let raw = self.apply.owner_rest().get_opt(&id.resource, &id.key).await?;
        raw.map(|raw| decode(&raw, Verb::Get, &id.resource).map(|Head { metadata }| metadata)).transpose()
    }

    /// Reads an owner of which only the key is known, if its UID or its notes are needed.
    pub(super) async fn complete_owner(&mut self, children: &[Child]) -> Result<()> {
        let Some(id) = self.owner.as_ref().filter(|owner| owner.uid.is_none()).map(|owner| owner.id.clone())
        else {
            return Ok(());
        };
        let needs_uid = children.iter().any(|child| child.referenced);
        if needs_uid || self.apply.accepts_any_kind() {
            match self.read_owner(&id).await {
                Ok(Some(meta)) => self.owner = Some(Arc::new(Owner::new(id, Some(&meta)))),
                Ok(None) if needs_uid => {
                    return Err(Error::invalid(
                        format_args!("a reference to {id}"),
                        "the owner does not exist",
                    ));
                }
                Err(error)
                    if needs_uid || !error.request().is_some_and(remuda_rest::Error::is_not_served) =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds to the places noted on the owner. They are never taken off, so an old copy is never wrong.
    pub(super) async fn note_on_owner(&mut self, needed: BTreeSet<Place>) -> Result<()> {
        let Some(owner) = self.owner.clone() else { return Ok(()) };
        let mut attempts = 1..MOST_ATTEMPTS;
        loop {
            let meta = match (self.read_owner(&owner.id).await?, &owner.uid) {
                (None, None) => return Ok(()),
                (Some(meta), uid) if uid.is_none() || *uid == meta.uid => meta,
                _ => return Err(Error::OwnerGone(owner.id.clone())),
            };
            let mut places = Owner::new(owner.id.clone(), Some(&meta)).places(&self.set);
            self.memory.places.extend(places.iter().cloned());
            if self.dry_run || needed.is_subset(&places) {
                return Ok(());
            }
            places.extend(needed.iter().cloned());
            let key = format!("{KINDS_ANNOTATION_PREFIX}{}", self.set.hash);
            let patch = json!({
                "metadata": {"resourceVersion": meta.resource_version, "annotations": {key: Place::list(&places)}},
            });
            match self.patch_in(self.apply.owner_rest(), &owner.id, &patch).await {
                Err(error) if error.is_conflict() && attempts.next().is_some() => {}
                other => return other.map(drop),
            }
        }
    }

    /// Our copy of the owner and the server's, if references tie the children to it and we may read it.
    async fn current_owner(&self) -> Result<Option<(Arc<Owner>, Option<Owner>)>> {
        let tied = self.owner.clone().filter(|owner| owner.uid.is_some() && self.apply.reference.is_some());
        let Some(ours) = tied else { return Ok(None) };
        match self.read_owner(&ours.id).await {
            Err(Error::Request(error)) if error.is_forbidden() => Ok(None),
            other => {
                let current = other?.map(|meta| Owner::new(ours.id.clone(), Some(&meta)));
                Ok(Some((ours, current)))
            }
        }
    }

    /// Fails if the owner has been deleted since our copy was read, or is orphaning its children.
    pub(super) async fn confirm_owner(&self) -> Result<()> {
        match self.current_owner().await? {
            Some((ours, Some(now)))
                if now.uid == ours.uid && now.terminating == ours.terminating && !now.orphaning =>
            {
                Ok(())
            }
            Some((ours, _)) => Err(Error::OwnerGone(ours.id.clone())),
            None => Ok(()),
        }
    }

    /// Deletes the children that were just created out of the garbage collector's reach, if the owner has gone.
    pub(super) async fn take_back_if_ownerless(&mut self) -> Result<()> {
        if self.unreferenced.is_empty() {
            return Ok(());
        }
        let Some((ours, now)) = self.current_owner().await? else { return Ok(()) };
        // An owner that was created again inherits the children.
        if now.is_some_and(|now| !now.terminating || ours.terminating || now.orphaning) {
            return Ok(());
        }
        for id in std::mem::take(&mut self.unreferenced) {
            if let Some(live) = self.fetch(&id).await? {
                self.remove(&id, live, false).await?;
            }
        }
        Err(Error::OwnerGone(ours.id.clone()))
    }
}
