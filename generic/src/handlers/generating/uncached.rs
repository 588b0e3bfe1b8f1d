//! Watches the children whose readiness matters, and of which apply has no cache.

use std::sync::Arc;

use remuda_apply::ObjectId;
use remuda_rest::{ResourceType, Rest};

use super::{
    children::Parents,
    shared_watches::{SharedWatch, SharedWatches},
};
use crate::{Registration, cache::NamespaceScope, support::Guard};

impl SharedWatch for Guard {}

/// The watches of metadata, each for a kind in one namespace or in all.
pub(super) type UncachedWatches = SharedWatches<(ResourceType, Option<String>), Guard>;

impl UncachedWatches {
    /// A new watch runs the parent of each child that it finds, so no change since the apply is missed.
    pub fn follow(&self, children: &[ObjectId], parents: &Parents, rest: &Rest) {
        let Some(controller) = parents.controller.upgrade().filter(|_| !children.is_empty()) else { return };
        // An operator that is confined to some namespaces may not be allowed to watch them all.
        let is_confined = !matches!(controller.informer.settings.namespaces, NamespaceScope::All);
        for ObjectId { resource, key } in children {
            let id = (resource.clone(), key.namespace().filter(|_| is_confined).map(str::to_owned));
            if self.hold(&id).is_some() {
                continue;
            }
            let ((resource, namespace), parents, rest) = (id.clone(), parents.clone(), rest.clone());
            // Several runs may race here. Only the one whose watch is kept starts it.
            let (registration, start) = Registration::later(move || {
                parents.watch_metadata(&resource, namespace.as_ref().map(std::slice::from_ref), None, &rest)
            });
            let fresh = Arc::new(registration.guard());
            let held = self.hold_or(&id, &fresh, &controller.informer.context.caches);
            if held.is_some_and(|held| Arc::ptr_eq(&held, &fresh)) {
                start();
            }
        }
    }
}
