//! The controller traits.

use std::{future::Future, sync::Arc, time::Duration};

use kube::{api::DynamicObject, core::GroupVersionKind};
use remuda_apply::CacheSource;
use remuda_rest::{Key, ResourceType};

use crate::{
    CacheInterface, ClientInterface, Handler, HandlerName, HandlerResult, Informer, InvalidHandlerName,
    NonNamespacedCacheInterface, NonNamespacedClientInterface, Object, Registration, RemoveScope,
    UpdateClient, handler::remove_handler,
};

/// The calls of a controller that are the same in both scopes.
///
/// A kind has one queue of keys and one chain of handlers, however many ask for its controller. For each key the
/// handlers run in the order of registration. A failure does not stop the chain, and retries all of it.
pub trait ControllerMeta<K: Object>: CacheSource + Send + Sync {
    /// The kind's informer.
    fn informer(&self) -> Informer<K>;

    /// The kind, with its plural and scope.
    fn resource_type(&self) -> ResourceType;

    /// The kind's group, version and name.
    fn group_version_kind(&self) -> GroupVersionKind;

    /// Appends a handler to the chain, and queues every cached key. [`ControllerExt::on_change`] takes a plain closure.
    fn add_handler(&self, name: &str, handler: Handler<K>) -> Registration;

    /// Appends an untyped handler. It also sees objects that do not fit `K`.
    fn add_generic_handler(&self, name: &str, handler: Handler<DynamicObject>) -> Registration;

    /// The untyped form of [`ControllerExt::on_remove`].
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
}

/// The client, cache, queue and handler chain of a namespaced kind.
pub trait ControllerInterface<K: Object>: ControllerMeta<K> + ClientInterface<K> {
    /// Queues an object's key now.
    fn enqueue(&self, namespace: &str, name: &str);

    /// Queues an object's key after `delay`.
    fn enqueue_after(&self, namespace: &str, name: &str, delay: Duration);

    /// The cache. The first call starts the kind's watch, so make it before the factory runs.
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

    /// The cache. The first call starts the kind's watch, so make it before the factory runs.
    fn cache(&self) -> Arc<dyn NonNamespacedCacheInterface<K>>;
}

/// Registers async closures on any controller.
pub trait ControllerExt<K: Object> {
    /// Calls `handler` whenever a key runs: after an add, update, delete, resync or enqueue, or after a change to
    /// something that the key's last run read from a cache. It gets no object if the cache has none.
    fn on_change<F, Fut>(&self, name: &str, handler: F) -> Registration
    where
        F: FnOnce(Key, Option<Arc<K>>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<K>> + Send + 'static;

    /// Puts the finalizer `wrangler.cattle.io/<name>` on every object of the kind, and calls `handler` for one that is
    /// being deleted. The finalizer comes off when the handler succeeds, so it may be called more than once.
    ///
    /// To rename the handler, see [`HandlerName`]. To retire it, give it the scope [`RemoveScope::Release`] for a while.
    fn on_remove<F, Fut>(
        &self,
        name: impl Into<HandlerName>,
        handler: F,
    ) -> Result<Registration, InvalidHandlerName>
    where
        F: FnOnce(Key, Arc<K>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<K>> + Send + 'static,
    {
        self.on_remove_scoped(name, |_| true, handler)
    }

    /// Like [`on_remove`](Self::on_remove), but `scope` says of each object whether it is this process's, as a `bool` or
    /// a [`RemoveScope`]. One that answers `false` is cleaned up and released as if it were being deleted.
    fn on_remove_scoped<F, Fut, Answer: Into<RemoveScope>>(
        &self,
        name: impl Into<HandlerName>,
        scope: impl Fn(&K) -> Answer + Send + Sync + 'static,
        handler: F,
    ) -> Result<Registration, InvalidHandlerName>
    where
        F: FnOnce(Key, Arc<K>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<K>> + Send + 'static;
}

impl<K: Object, C: ControllerMeta<K> + UpdateClient<K> + ?Sized + 'static> ControllerExt<K> for Arc<C> {
    fn on_change<F, Fut>(&self, name: &str, handler: F) -> Registration
    where
        F: FnOnce(Key, Option<Arc<K>>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<K>> + Send + 'static,
    {
        self.add_handler(name, Handler::new(handler))
    }

    fn on_remove_scoped<F, Fut, Answer: Into<RemoveScope>>(
        &self,
        name: impl Into<HandlerName>,
        scope: impl Fn(&K) -> Answer + Send + Sync + 'static,
        handler: F,
    ) -> Result<Registration, InvalidHandlerName>
    where
        F: FnOnce(Key, Arc<K>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<K>> + Send + 'static,
    {
        let cleanup = Handler::new(async move |key, object| match object {
            Some(object) => handler(key, object).await,
            None => Ok(None),
        });
        let name = name.into();
        let handler = remove_handler(self.clone(), &name, move |object| scope(object).into(), cleanup)?;
        Ok(self.add_handler(&name.current, handler))
    }
}
