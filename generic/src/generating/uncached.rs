//! Watches the children whose readiness matters, and of which apply has no cache.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use remuda_apply::{CacheFailure, CachedObject, ObjectCache, ObjectId};
use remuda_rest::{Key, ResourceType, Rest};

use super::children::Parents;
use crate::{Registration, options::NamespaceScope};

/// A kind in one namespace or in all. As a cache it holds nothing, so following it starts a watch of metadata.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    resource: ResourceType,
    namespaces: Option<[String; 1]>,
    /// Whether its namespace was one of the parents' when the watch began. It then ends once that has left.
    was_in_scope: bool,
}

/// The watches of one generating handler. `None` once it is unregistered.
pub(super) struct UncachedKinds(Arc<Mutex<Option<HashMap<Place, Registration>>>>);

impl UncachedKinds {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(HashMap::new()))))
    }

    /// Ends the watches.
    pub fn registration(&self) -> Registration {
        let watches = self.0.clone();
        Registration::new(move || {
            let watches = watches.lock().take();
            watches.iter().flat_map(HashMap::values).for_each(Registration::unregister);
        })
    }

    /// A new watch runs the parent of each child that it finds, so no change since the pass is missed.
    pub fn follow(&self, children: &[ObjectId], parents: &Parents, rest: &Rest) {
        if children.is_empty() {
            return;
        }
        let Some(controller) = parents.controller.upgrade() else { return };
        // An operator that is confined to some namespaces may have no right to watch them all.
        let is_confined = !matches!(controller.informer.settings.namespaces, NamespaceScope::All);
        let has_left = |namespace: &str| controller.informer.has_left(namespace);
        // The lock only claims each new place. The watch starts after it.
        let mut starts = Vec::new();
        let mut ended = Vec::new();
        if let Some(watches) = &mut *self.0.lock() {
            let is_left_behind = |place: &Place| {
                place.was_in_scope && place.namespaces.iter().flatten().any(|name| has_left(name))
            };
            ended.extend(watches.extract_if(|place, _| is_left_behind(place)));
            for ObjectId { resource, key } in children {
                let namespace = key.namespace().filter(|_| is_confined);
                let place = Place {
                    resource: resource.clone(),
                    namespaces: namespace.map(|name| [name.to_owned()]),
                    was_in_scope: !namespace.is_some_and(has_left),
                };
                let Entry::Vacant(vacant) = watches.entry(place) else { continue };
                let cache: Arc<dyn ObjectCache> = Arc::new(vacant.key().clone());
                let parents = parents.clone();
                let rest = rest.clone();
                let (registration, start) = Registration::later(move || parents.follow(&cache, &rest));
                vacant.insert(registration);
                starts.push(start);
            }
        }
        ended.iter().for_each(|(_, watch)| watch.unregister());
        starts.into_iter().for_each(|start| start());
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
