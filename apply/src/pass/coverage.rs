//! Decides whether a cache with a label selector shows all the members of a set.
//!
//! It does if each desired child has the labels, and no member is known to lack them. One list of metadata for each such cache
//! finds the sets that had such a member before this process began.

use std::collections::{BTreeMap, hash_map::Entry};

use foldhash::HashSet;
use kube::core::{ObjectMeta, Selector, SelectorExt};
use remuda_rest::{RawObject, Representation};
use serde::Deserialize;

use super::{Pass, child::Child, requests::each_listed};
use crate::{HASH_LABEL, Membership, ObjectCache, Result, kind::Kinded};

#[derive(Deserialize)]
struct Head {
    metadata: ObjectMeta,
}

fn labels_of(json: &[u8]) -> BTreeMap<String, String> {
    remuda_rest::decode::<Head>(json).ok().and_then(|head| head.metadata.labels).unwrap_or_default()
}

impl Pass<'_> {
    pub(super) async fn is_covered(&self, cache: &dyn ObjectCache, children: &[Child]) -> Result<bool> {
        // A parent may have been handed over in mid-deletion, and this is the last look for its children.
        let is_last_look = self.owner.as_ref().is_some_and(|owner| owner.terminating);
        let Some(selector) = cache.label_selector().filter(|_| !is_last_look) else {
            return Ok(cache.is_complete());
        };
        // Held during the list, so that it is made once.
        let mut all = self.apply.shared.memory.uncovered.lock().await;
        let uncovered = match all.entry(self.name_of(cache, selector)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => room.insert(self.find_uncovered(cache, selector).await?),
        };
        if self.missed_a_member || !self.selects_children(cache, selector, children) {
            uncovered.extend(self.set_names().next());
        }
        Ok(!self.set_names().any(|name| uncovered.contains(&name)))
    }

    /// Trusts the cache again if it selects all that is desired, and all the `members` that the server listed.
    pub(super) async fn review_coverage(
        &self,
        cache: &dyn ObjectCache,
        children: &[Child],
        members: &[RawObject],
    ) {
        let Some(selector) = cache.label_selector() else { return };
        if self.selects_children(cache, selector, children)
            && members.iter().all(|member| selector.matches(&labels_of(member.as_bytes())))
            && let Some(uncovered) =
                self.apply.shared.memory.uncovered.lock().await.get_mut(&self.name_of(cache, selector))
        {
            for name in self.set_names() {
                uncovered.remove(&name);
            }
        }
    }

    fn selects_children(&self, cache: &dyn ObjectCache, selector: &Selector, children: &[Child]) -> bool {
        children.iter().filter(|child| child.kind() == cache.resource_type().group_kind()).all(|child| {
            let mut labels = labels_of(&child.entry.json);
            labels.insert(HASH_LABEL.to_owned(), self.set.hash.clone());
            selector.matches(&labels)
        })
    }

    async fn find_uncovered(&self, cache: &dyn ObjectCache, selector: &Selector) -> Result<HashSet<u64>> {
        let resource = cache.resource_type();
        let namespaces: Vec<_> = match cache.namespaces().filter(|_| resource.is_namespaced()) {
            Some(watched) => watched.iter().map(|namespace| Some(&**namespace)).collect(),
            None => vec![None],
        };
        let mut uncovered = HashSet::default();
        let mut note = |item: RawObject| {
            let Ok(Head { metadata }) = item.decode() else { return };
            if !metadata.labels.as_ref().is_some_and(|labels| selector.matches(labels)) {
                let set = Membership::of(&metadata);
                uncovered.extend(set.map(|set| self.set_name(&set.set_id, set.owner.as_ref())));
            }
        };
        for namespace in namespaces {
            each_listed(
                self.apply.rest(),
                resource,
                namespace,
                HASH_LABEL,
                Representation::Metadata,
                &mut note,
            )
            .await?;
        }
        Ok(uncovered)
    }

    fn name_of(&self, cache: &dyn ObjectCache, selector: &Selector) -> u64 {
        self.apply.shared.memory.fingerprint((
            cache.resource_type(),
            cache.namespaces(),
            selector.to_string(),
        ))
    }

    /// The set under its id, and then under each former one.
    fn set_names(&self) -> impl Iterator<Item = u64> {
        let owner = self.owner.as_ref().map(|owner| (owner.id.resource.gvk(), owner.id.key.clone()));
        self.set.ids().map(move |id| self.set_name(id, owner.as_ref()))
    }

    fn set_name(&self, id: &str, owner: Option<&(kube::core::GroupVersionKind, remuda_rest::Key)>) -> u64 {
        self.apply.shared.memory.fingerprint((id, owner.map(|(gvk, key)| (gvk.group_kind(), key))))
    }
}
