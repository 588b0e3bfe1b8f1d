//! `on_change` and `on_remove`, which make handlers of async closures.

use std::sync::Arc;

use remuda_rest::Key;

use super::remove_handler;
use crate::{
    ControllerMeta, Handler, HandlerName, HandlerResult, InvalidHandlerName, Object, Registration,
    RemoveScope, UpdateClient,
};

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
    /// No other handler of this controller gets a living object until the finalizer is saved, in whichever order they were
    /// registered. Another version of the kind and its `PartialObjectMeta` have controllers of their own.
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

    /// Like [`on_remove`](Self::on_remove), but `scope` says whether this process manages an object, as a `bool` or a
    /// [`RemoveScope`]. If `scope` returns `false`, the object is cleaned up and released as if it were being deleted.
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
        let name = name.into().stored_by(&**self);
        let handler = remove_handler(self.clone(), &name, move |object| scope(object).into(), cleanup)?;
        Ok(self.add_handler(&name.current, handler))
    }
}
