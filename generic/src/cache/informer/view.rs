//! The part of a multi-namespace cache that apply needs in order to find one set's children.
//!
//! The view names the namespaces that the search depends on, and fails if one of them is unreadable or leaves the
//! scope. So an unrelated namespace never blocks the set, and no child is found in a namespace that has left.

use std::sync::Arc;

use kube::core::GroupVersionKind;
use remuda_apply::{__private::SearchScope, CacheFailure, CachedObject, ObjectCache};
use remuda_rest::{Key, ResourceType};

use super::{NamespaceState, SharedInformer, for_apply::members_in};

pub(super) struct NamespacesView {
    informer: Arc<SharedInformer>,
    namespaces: Vec<String>,
    is_last_look: bool,
}

impl NamespacesView {
    /// `None` if apply can simply read the whole cache.
    pub fn of(informer: Arc<SharedInformer>, reach: &dyn Fn() -> SearchScope) -> Option<Self> {
        let store = &informer.store;
        if !store.may_be_partly_filled() {
            return None;
        }
        let reach = reach();
        if !store.has_dynamic_namespaces() && !reach.is_confined {
            return None;
        }
        let mut namespaces = reach.namespaces;
        // A namespace that left during this run stays in the view, and fails the search. Otherwise apply would treat it
        // as uncached, list it, and prune there.
        namespaces.retain(|namespace| {
            informer.namespace_state(namespace) != NamespaceState::Outside
                || informer.has_left_in_this_run(namespace)
        });
        if !reach.is_confined {
            let needs_lists = !informer.is_complete();
            // A child that this search misses wakes its parent when it appears. But a parent that is being deleted gets
            // no later search.
            let further =
                store.partitions().into_iter().filter(|partition| match store.is_readable(partition) {
                    true => needs_lists,
                    false if reach.is_last_look => !informer.is_forbidden(partition),
                    false => informer.scope.is_loading(partition),
                });
            namespaces.extend(further.filter_map(|partition| partition.namespace().map(str::to_owned)));
        }
        namespaces.sort_unstable();
        namespaces.dedup();
        Some(Self { informer, namespaces, is_last_look: reach.is_last_look })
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
                NamespaceState::Unreadable if self.is_last_look => informer.read_in(namespace, || ())?,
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
