//! Decides whether a cache with a label selector shows every live object of a set, or the API server must be asked.
//!
//! The cache is enough if every desired object matches the selector, and no member is known not to match. One list of
//! metadata for each such cache finds the sets that already had a non-matching member when this process started.

use std::{
    collections::{BTreeMap, hash_map::Entry},
    sync::Arc,
};

use foldhash::HashSet;
use kube::{
    api::ListParams,
    core::{GroupVersionKind, Selector, SelectorExt},
};
use remuda_rest::{Key, RawObject, Representation};

use super::Search;
use crate::{CachedObject, HASH_LABEL, Membership, ObjectCache, Result, kind::Kinded, server::MetadataOnly};

fn labels_of(json: &[u8]) -> BTreeMap<String, String> {
    let object = remuda_rest::decode::<MetadataOnly>(json).ok();
    object.and_then(|object| object.metadata.labels).unwrap_or_default()
}

impl Search<'_> {
    pub(super) async fn cache_shows_all_members(&self, cache: &dyn ObjectCache) -> Result<bool> {
        // An owner's deletion may have begun under another process, and no later pass would find a missed member.
        let is_terminating = self.set.owner.as_ref().is_some_and(|owner| owner.terminating);
        let Some(selector) = cache.label_selector().filter(|_| !is_terminating) else {
            return Ok(cache.is_complete());
        };
        // The lock is held during the list, so that concurrent passes list only once.
        let mut by_cache = self.set.shared.partly_cached_sets.lock().await;
        let sets = match by_cache.entry(self.cache_key(cache, selector)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(self.find_partly_cached_sets(cache, selector).await?),
        };
        if !self.missed_hashes.is_empty() || !self.selects_children(cache, selector) {
            sets.extend(self.set_keys().next());
        }
        Ok(!self.set_keys().any(|set_key| sets.contains(&set_key)))
    }

    /// Trusts the cache again if its selector matches every child, and all the `members` that the server listed.
    pub(super) async fn trust_cache_again_if_complete(
        &self,
        cache: &dyn ObjectCache,
        members: &[Arc<dyn CachedObject>],
    ) {
        let Some(selector) = cache.label_selector() else { return };
        let matches = |json: RawObject| selector.matches(&labels_of(json.as_bytes()));
        if self.selects_children(cache, selector)
            && members.iter().all(|member| member.json().is_ok_and(matches))
            && let Some(sets) =
                self.set.shared.partly_cached_sets.lock().await.get_mut(&self.cache_key(cache, selector))
        {
            for set_key in self.set_keys() {
                sets.remove(&set_key);
            }
        }
    }

    fn selects_children(&self, cache: &dyn ObjectCache, selector: &Selector) -> bool {
        self.children.iter().filter(|child| child.kind() == cache.resource_type().group_kind()).all(|child| {
            let mut labels = labels_of(&child.entry.json);
            labels.insert(HASH_LABEL.to_owned(), self.set.identity.hash.clone());
            selector.matches(&labels)
        })
    }

    async fn find_partly_cached_sets(
        &self,
        cache: &dyn ObjectCache,
        selector: &Selector,
    ) -> Result<HashSet<u64>> {
        let resource = cache.resource_type();
        let namespaces: Vec<_> = match cache.namespaces().filter(|_| resource.is_namespaced()) {
            Some(watched) => watched.iter().map(|namespace| Some(&**namespace)).collect(),
            None => vec![None],
        };
        let mut sets = HashSet::default();
        let mut check = |item: RawObject| {
            if let Ok(MetadataOnly { metadata }) = item.decode()
                && !metadata.labels.as_ref().is_some_and(|labels| selector.matches(labels))
            {
                let set = Membership::of(&metadata);
                sets.extend(set.map(|set| self.set_key(&set.set_id, set.owner.as_ref())));
            }
            None::<()>
        };
        for namespace in namespaces {
            let selection = ListParams::default().labels(HASH_LABEL);
            self.server.each(resource, namespace, selection, Representation::Metadata, &mut check).await?;
        }
        Ok(sets)
    }

    fn cache_key(&self, cache: &dyn ObjectCache, selector: &Selector) -> u64 {
        self.set.shared.fingerprint((cache.resource_type(), cache.namespaces(), selector.to_string()))
    }

    /// The fingerprints of the set: under its id, and then under each former id.
    fn set_keys(&self) -> impl Iterator<Item = u64> {
        let owner = self.set.owner.as_ref().map(|owner| (owner.id.resource.gvk(), owner.id.key.clone()));
        self.set.identity.ids().map(move |id| self.set_key(id, owner.as_ref()))
    }

    fn set_key(&self, id: &str, owner: Option<&(GroupVersionKind, Key)>) -> u64 {
        self.set.shared.fingerprint((id, owner.map(|(gvk, key)| (gvk.group_kind(), key))))
    }
}
