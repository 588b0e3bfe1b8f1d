//! Watches the metadata of children for which the factory has no cache, so that their changes run their parents.
//!
//! Such a watch belongs to the factory that runs the parents. It has that factory's timeouts, and shows in its metrics,
//! readiness and explanations. It is not one of the factory's kinds, because the children may be in another cluster.

use remuda_apply::{HASH_LABEL, ObjectId};
use remuda_rest::{Representation, ResourceType, Rest};
use std::sync::Arc;

use super::{children::Parents, shared_watches::SharedWatches};
use crate::{
    Registration, Selector,
    cache::{KindSettings, NamespaceScope, Purpose, SharedInformer},
    controller::SharedController,
    support::Guard,
};

/// Makes an informer of the children in `namespaces`, or in all, in the cluster that `rest` reaches. The informer stops when
/// the registration is unregistered, or when the factory stops.
pub(super) fn watch_children(
    parents: &SharedController,
    resource: ResourceType,
    namespaces: Option<&[String]>,
    rest: &Rest,
) -> (Arc<SharedInformer>, Registration) {
    let context = &parents.context;
    let namespaces = namespaces.filter(|_| resource.is_namespaced());
    let members = Selector::everything().exists(HASH_LABEL).unwrap_or_default();
    let settings = KindSettings {
        namespaces: namespaces.map_or(NamespaceScope::All, NamespaceScope::fixed),
        resync: None,
        ..context.options.cache_settings(&resource, Representation::Metadata).selecting(members)
    };
    // If the namespaces can change, tenants control the roles in them. One tenant must not make the process unready.
    let is_of_tenant = namespaces.is_some() && parents.informer.store.has_dynamic_namespaces();
    let purpose = if is_of_tenant { Purpose::Optimization } else { Purpose::Temporary };

    let requests = Arc::new(context.metrics.own_requests(&resource));
    let informer = SharedInformer::new(settings, purpose, context.cache.clone());
    // Its first list must not fail readiness, even if it starts together with the factory.
    informer.usage.lock().is_late = true;
    let informer = Arc::new(informer.in_cluster(rest).counted_by(&requests));
    let watch = Arc::new(SharedController::new(informer.clone(), context.clone()));
    context.add_unowned(&watch);
    // This task only holds the watch. When the factory stops, it drops the task, which stops the watch.
    let stop = Registration::new(move || watch.stop()).guard();
    let owner = context.caches.spawn(async move {
        let _owned = (stop, requests);
        std::future::pending().await
    });
    (informer, owner)
}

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
            let held = self.hold_or(&id, &fresh, |_| None, &controller.informer.context.caches);
            if held.is_some_and(|held| Arc::ptr_eq(&held, &fresh)) {
                start();
            }
        }
    }
}
