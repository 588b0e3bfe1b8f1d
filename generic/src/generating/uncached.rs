//! Watches the children whose readiness matters, and of which apply has no cache.

use std::sync::Arc;

use remuda_apply::{CacheFailure, CachedObject, ObjectCache, ObjectId};
use remuda_rest::{Key, ResourceType, Rest};

use super::{
    children::Parents,
    held::{HeldWatches, Watch},
};
use crate::{Registration, options::NamespaceScope, registration::Guard};

/// A kind in one namespace or in all. As a cache it holds nothing, so following it starts a watch of metadata.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    resource: ResourceType,
    namespaces: Option<[String; 1]>,
}

impl Watch for Guard {}

pub(super) struct UncachedKinds(HeldWatches<Place, Guard>);

impl UncachedKinds {
    pub fn new() -> Self {
        Self(HeldWatches::new())
    }

    /// Ends the watches.
    pub fn registration(&self) -> Registration {
        self.0.registration()
    }

    /// A new watch runs the parent of each child that it finds, so no change since the pass is missed.
    pub fn follow(&self, children: &[ObjectId], parents: &Parents, rest: &Rest) {
        if children.is_empty() {
            return;
        }
        let Some(controller) = parents.controller.upgrade() else { return };
        // An operator that is confined to some namespaces may have no right to watch them all.
        let is_confined = !matches!(controller.informer.settings.namespaces, NamespaceScope::All);
        for ObjectId { resource, key } in children {
            let namespaces = key.namespace().filter(|_| is_confined).map(|name| [name.to_owned()]);
            let place = Place { resource: resource.clone(), namespaces };
            if self.0.hold(&place).is_some() {
                continue;
            }
            let cache: Arc<dyn ObjectCache> = Arc::new(place.clone());
            let parents = parents.clone();
            let rest = rest.clone();
            // Of the runs that race here, only the one whose watch is kept starts it.
            let (registration, start) = Registration::later(move || parents.follow(&cache, &rest));
            let fresh = Arc::new(registration.guard());
            let held = self.0.hold_or(&place, &fresh, &controller.informer.context.caches);
            if held.is_some_and(|held| Arc::ptr_eq(&held, &fresh)) {
                start();
            }
        }
    }
}

impl ObjectCache for Place {
    fn resource_type(&self) -> &ResourceType {
        &self.resource
    }

    fn namespaces(&self) -> Option<&[String]> {
        self.namespaces.as_ref().map(|only| &only[..])
    }

    fn is_complete(&self) -> bool {
        false
    }

    fn members(&self, _: &str) -> Result<Vec<Arc<dyn CachedObject>>, CacheFailure> {
        Err("the kind is not cached".into())
    }

    fn get(&self, _: &Key) -> Result<Option<Arc<dyn CachedObject>>, CacheFailure> {
        Err("the kind is not cached".into())
    }
}
