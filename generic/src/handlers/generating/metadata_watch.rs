//! Watches the metadata of children for which the factory has no cache, so that their changes run their parents.
//!
//! Such a watch belongs to the factory that runs the parents. It has that factory's timeouts, and shows in its metrics,
//! readiness and explanations. It is not one of the factory's kinds, because the children may be in another cluster.

use std::sync::Arc;

use remuda_apply::HASH_LABEL;
use remuda_rest::{Representation, ResourceType, Rest};

use crate::{
    Registration, Selector,
    cache::{KindSettings, NamespaceScope, Purpose, SharedInformer},
    controller::SharedController,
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
    // Where namespaces come and go, their tenants control the roles there. One tenant must not make the process unready.
    let is_of_tenant = namespaces.is_some() && parents.informer.store.has_dynamic_namespaces();
    let purpose = if is_of_tenant { Purpose::Optimization } else { Purpose::Temporary };

    let requests = Arc::new(context.metrics.own_requests(&resource));
    let informer =
        SharedInformer::new(resource, Representation::Metadata, settings, purpose, context.cache.clone())
            .in_cluster(rest)
            .counted_by(&requests);
    let informer = Arc::new(informer);
    let watch = Arc::new(SharedController::new(informer.clone(), context.clone()));
    context.add_unowned(&watch);
    // The factory ends its tasks when it stops, and this task's end stops the watch.
    let stop = Registration::new(move || watch.stop()).guard();
    let owner = context.caches.spawn(async move {
        let _owned = (stop, requests);
        std::future::pending().await
    });
    (informer, owner)
}
