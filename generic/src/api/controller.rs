//! The controller traits: adding handlers to a kind's chain, and queueing its keys.

use std::{sync::Arc, time::Duration};

use kube::{api::DynamicObject, core::GroupVersionKind};
use remuda_apply::CacheSource;
use remuda_rest::{Key, ResourceType};

use crate::{
    CacheInterface, ClientInterface, Handler, Informer, InvalidHandlerName, NonNamespacedCacheInterface,
    NonNamespacedClientInterface, Object, Registration, UpdateClient,
};

/// The calls of a controller that are the same for namespaced and cluster-scoped kinds.
///
/// A kind has one queue of keys and one chain of handlers, however many callers ask for its controller. For each key the
/// handlers run in the order of registration. A failure does not stop the chain, and retries all of it.
pub trait ControllerMeta<K: Object>: CacheSource + Send + Sync {
    /// The kind's informer.
    fn informer(&self) -> Informer<K>;

    /// The kind, with its plural and scope.
    fn resource_type(&self) -> ResourceType;

    /// The kind's group, version and name.
    fn group_version_kind(&self) -> GroupVersionKind;

    /// Appends a handler to the chain, and queues every cached key.
    /// [`ControllerExt::on_change`](crate::ControllerExt::on_change) takes a plain closure.
    fn add_handler(&self, name: &str, handler: Handler<K>) -> Registration;

    /// Appends an untyped handler. It also sees objects that do not fit `K`.
    fn add_generic_handler(&self, name: &str, handler: Handler<DynamicObject>) -> Registration;

    /// The untyped form of [`ControllerExt::on_remove`](crate::ControllerExt::on_remove).
    fn add_generic_remove_handler(
        &self,
        name: &str,
        handler: Handler<DynamicObject>,
    ) -> Result<Registration, InvalidHandlerName>;

    /// Saves untyped objects of this kind.
    fn updater(&self) -> Arc<dyn UpdateClient<DynamicObject>>;

    /// Queues a key now. A key queued before start is kept.
    fn enqueue_key(&self, key: Key);

    /// Queues a key after `delay`. Of several delays, the earliest wins.
    fn enqueue_key_after(&self, key: Key, delay: Duration);

    /// Queues every cached key, behind fresh changes.
    fn enqueue_all(&self);

    /// A handler's name in finalizers and on children. A remote cluster's controller adds the cluster to it.
    #[doc(hidden)]
    fn stored_name(&self, handler: &str) -> String {
        handler.to_owned()
    }

    /// If this controller came from a [`WatchedKind`](crate::WatchedKind), dropping that will unregister `part`.
    #[doc(hidden)]
    fn bind_lifetime(&self, part: Registration) -> Registration {
        part
    }
}

/// The client, cache, queue and handler chain of a namespaced kind.
pub trait ControllerInterface<K: Object>: ControllerMeta<K> + ClientInterface<K> {
    /// Queues an object's key now.
    fn enqueue(&self, namespace: &str, name: &str);

    /// Queues an object's key after `delay`.
    fn enqueue_after(&self, namespace: &str, name: &str, delay: Duration);

    /// The cache. The first call starts the kind's watch. Call it before the factory runs, so that handlers wait for it.
    fn cache(&self) -> Arc<dyn CacheInterface<K>>;
}

/// [`ControllerInterface`] for a cluster-scoped kind.
pub trait NonNamespacedControllerInterface<K: Object>:
    ControllerMeta<K> + NonNamespacedClientInterface<K>
{
    /// Queues an object's key now.
    fn enqueue(&self, name: &str);

    /// Queues an object's key after `delay`.
    fn enqueue_after(&self, name: &str, delay: Duration);

    /// The cache. The first call starts the kind's watch. Call it before the factory runs, so that handlers wait for it.
    fn cache(&self) -> Arc<dyn NonNamespacedCacheInterface<K>>;
}
