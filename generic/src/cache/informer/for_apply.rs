//! Lets apply read a set's children from an informer's store. These reads are not tracked, because a generating handler
//! watches its children by itself.
//!
//! An informer for several namespaces has a watch for each, so some of them may be readable while others are still
//! filling or are forbidden. Apply reads such an informer through a [`NamespacesView`], which needs only the namespaces
//! that matter to one set.

use std::{any::Any, sync::Arc};

use kube::core::GroupVersionKind;
use remuda_apply::{__private::SearchScope, CacheFailure, CachedObject, HASH_LABEL, ObjectCache};
use remuda_rest::{Key, RawObject, Representation, ResourceType};

use super::{NamespaceState, SharedInformer};
use crate::{
    Selector,
    cache::{Entry, NamespaceScope},
    support::Test,
};

/// The informer behind a cache. `None` for a cache that the user implemented.
pub(crate) fn informer_of(cache: &Arc<dyn ObjectCache>) -> Option<Arc<SharedInformer>> {
    (cache.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
}

/// The stored members of the set with this hash, without checking that the cache is readable.
fn members_in(
    informer: &SharedInformer,
    namespace: Option<&str>,
    hash: &str,
) -> Result<Vec<Arc<dyn CachedObject>>, CacheFailure> {
    let members = informer.store.select(namespace, &Selector::everything().equal(HASH_LABEL, hash)?);
    Ok(members.into_iter().map(|entry| entry as _).collect())
}

impl ObjectCache for SharedInformer {
    fn resource_type(&self) -> &ResourceType {
        &self.resource
    }

    fn namespaces(&self) -> Option<&[String]> {
        match &self.settings.namespaces {
            NamespaceScope::All => None,
            NamespaceScope::Fixed(namespaces) => Some(namespaces),
            // These namespaces can change at any time, so the informer claims none. A `NamespacesView` names them.
            NamespaceScope::Listed(_) | NamespaceScope::Labelled(_) => Some(&[]),
        }
    }

    fn view(self: Arc<Self>, scope: &dyn Fn() -> SearchScope) -> Option<Arc<dyn ObjectCache>> {
        Some(Arc::new(NamespacesView::of(self, scope)?))
    }

    fn is_complete(&self) -> bool {
        // Every member has the hash label, so a selector that only requires that label hides no member.
        let mut labels = self.settings.labels.0.iter();
        let keeps_members = labels.all(|wanted| wanted.key == HASH_LABEL && wanted.test == Test::Exists);
        keeps_members
            && self.settings.fields.selects_everything()
            && self.representation == Representation::Whole
    }

    fn label_selector(&self) -> Option<&kube::core::Selector> {
        self.only_selector.as_ref()
    }

    fn is_served(&self) -> bool {
        !self.is_unserved()
    }

    fn other_owner_versions(&self, owner: &GroupVersionKind) -> Option<Vec<String>> {
        self.store.owner_kinds.other_versions(owner)
    }

    fn members(&self, hash: &str) -> Result<Vec<Arc<dyn CachedObject>>, CacheFailure> {
        self.readable()?;
        members_in(self, None, hash)
    }

    fn get(&self, key: &Key) -> Result<Option<Arc<dyn CachedObject>>, CacheFailure> {
        let entry = match key.namespace().filter(|_| self.store.may_be_partly_filled()) {
            Some(namespace) => self.read_in(namespace, || self.store.get(key))?,
            None => self.readable().map(|()| self.store.get(key))?,
        };
        Ok(entry.map(|entry| entry as _))
    }
}

impl CachedObject for Entry {
    fn key(&self) -> &Key {
        self.key()
    }

    fn uid(&self) -> &str {
        self.uid()
    }

    fn resource_version(&self) -> &str {
        self.version()
    }

    fn json(&self) -> Result<RawObject, CacheFailure> {
        Ok(self.with_json(<[u8]>::to_vec).into())
    }
}

/// The part of a multi-namespace cache that apply needs in order to find one set's children.
///
/// The view names the namespaces that the search depends on, and fails if one of them is unreadable or leaves the
/// scope. So an unrelated namespace never blocks the set, and no child is found in a namespace that has left.
struct NamespacesView {
    informer: Arc<SharedInformer>,
    namespaces: Vec<String>,
    /// The set's owner is being deleted or is gone, so no later search will find a child that this one misses.
    is_final: bool,
}

impl NamespacesView {
    /// Chooses the namespaces that must be readable for this search. Returns `None` if apply can read the whole cache.
    fn of(informer: Arc<SharedInformer>, scope: &dyn Fn() -> SearchScope) -> Option<Self> {
        let store = &informer.store;
        if !store.may_be_partly_filled() {
            return None;
        }
        let scope = scope();
        if !store.has_dynamic_namespaces() && !scope.is_confined {
            return None;
        }
        let mut namespaces = scope.namespaces;
        // A namespace that left the informer while this handler was running stays in the view, and fails the search.
        // Otherwise apply would treat it as uncached, list it, and prune there.
        namespaces.retain(|namespace| {
            informer.namespace_state(namespace) != NamespaceState::Outside
                || informer.has_left_in_this_run(namespace)
        });
        if !scope.is_confined {
            let needs_lists = !informer.is_complete();
            // The set may have children in any namespace, so the view takes in more of them:
            // - a readable one, if the cache is filtered, so that apply lists the children there;
            // - an unreadable one while it is filling. After a failure the search goes on without it, since a missed
            //   child wakes its parent when it appears. The final search skips only a namespace that is forbidden.
            let further =
                store.partitions().into_iter().filter(|partition| match store.is_readable(partition) {
                    true => needs_lists,
                    false if scope.is_final => {
                        !informer.failure_of(partition).is_some_and(|it| it.is_forbidden())
                    }
                    false => informer.scope.is_loading(partition),
                });
            namespaces.extend(further.filter_map(|partition| partition.namespace().map(str::to_owned)));
        }
        namespaces.sort_unstable();
        namespaces.dedup();
        Some(Self { informer, namespaces, is_final: scope.is_final })
    }
}

impl ObjectCache for NamespacesView {
    fn resource_type(&self) -> &ResourceType {
        &self.informer.resource
    }

    fn namespaces(&self) -> Option<&[String]> {
        Some(&self.namespaces)
    }

    fn is_complete(&self) -> bool {
        self.informer.is_complete()
    }

    fn is_served(&self) -> bool {
        self.informer.is_served()
    }

    fn other_owner_versions(&self, owner: &GroupVersionKind) -> Option<Vec<String>> {
        self.informer.other_owner_versions(owner)
    }

    fn members(&self, hash: &str) -> Result<Vec<Arc<dyn CachedObject>>, CacheFailure> {
        let informer = &self.informer;
        informer.readable_in_part()?;
        let mut members = Vec::new();
        for namespace in &self.namespaces {
            members.extend(informer.read_in(namespace, || members_in(informer, Some(namespace), hash))??);
        }
        for member in members_in(informer, None, hash)? {
            let is_named = |namespace: &str| {
                self.namespaces.binary_search_by(|named| named.as_str().cmp(namespace)).is_ok()
            };
            let Some(namespace) = member.key().namespace().filter(|namespace| !is_named(namespace)) else {
                continue;
            };
            match informer.namespace_state(namespace) {
                NamespaceState::Readable => {}
                // The child was cached before its namespace became forbidden. Ignoring it would let it outlive its
                // parent.
                NamespaceState::Unreadable if self.is_final => informer.read_in(namespace, || ())?,
                NamespaceState::Unreadable | NamespaceState::Outside => continue,
            }
            members.push(member);
        }
        Ok(members)
    }

    fn get(&self, key: &Key) -> Result<Option<Arc<dyn CachedObject>>, CacheFailure> {
        self.informer.get(key)
    }
}
