//! Watches the metadata of children for which the factory has no cache, so that their changes run their parents.
//!
//! Such a watch belongs to the factory that runs the parents. It has that factory's timeouts, and shows in its metrics,
//! readiness and explanations. It is not one of the factory's kinds, because the children may be in another cluster.

use std::sync::{Arc, Weak};

use remuda_apply::{HASH_LABEL, ObjectCache};
use remuda_rest::{Representation, Rest};

use crate::{
    FieldSelector, Registration, Selector,
    context::Context,
    controller::SharedController,
    informer::{Claim, SharedInformer, Standing},
    options::{KindSettings, NamespaceScope},
};

/// Makes an informer of the children that `cache` would hold, in the cluster that `rest` reaches. It stops when the
/// registration is unregistered, or the factory stops.
pub(super) fn watch_children(
    parents: &SharedController,
    cache: &dyn ObjectCache,
    rest: &Rest,
) -> (Arc<SharedInformer>, Registration) {
    let context = parents.context();
    let resource = cache.resource_type().clone();
    let namespaces = cache.namespaces().filter(|_| resource.is_namespaced());
    let settings = KindSettings {
        namespaces: namespaces.map_or(NamespaceScope::All, NamespaceScope::fixed),
        labels: Selector::everything().exists(HASH_LABEL).unwrap_or_default(),
        fields: FieldSelector::everything(),
        resync: None,
        ..context.options.cache_settings(&resource, Representation::Metadata)
    };
    // Where namespaces come and go, their tenants control the roles there. One tenant must not make the process unready.
    let is_of_tenant = namespaces.is_some() && parents.informer.store.is_changing();
    let standing = Standing::late(if is_of_tenant { Claim::Auxiliary } else { Claim::Watched });

    let requests = Arc::new(context.metrics.own_requests(&resource));
    let informer = SharedInformer::new(resource, Representation::Metadata, settings, context.clone())
        .with_standing(standing)
        .in_cluster(rest)
        .counted_by(&requests);
    let informer = Arc::new(informer);
    let watch = Arc::new(SharedController::new(informer.clone()));
    let mut watches = context.child_watches.lock();
    watches.retain(|watch| watch.strong_count() > 0);
    watches.push(Arc::<SharedController>::downgrade(&watch));
    drop(watches);

    // The factory ends its tasks when it stops, and this task's end stops the watch.
    let stop = Registration::new(move || watch.stop()).guard();
    let owner = context.caches.spawn(async move {
        let _owned = (stop, requests);
        std::future::pending().await
    });
    (informer, owner)
}

/// The factory's watches of children, each as a controller with no handler.
pub(crate) fn child_watches(context: &Context) -> impl Iterator<Item = Arc<SharedController>> + use<> {
    let watches = context.child_watches.lock().clone();
    let watches = watches.into_iter().filter_map(|watch| Weak::upgrade(&watch)?.downcast().ok());
    watches.filter(|watch: &Arc<SharedController>| !watch.informer.is_stopped())
}
