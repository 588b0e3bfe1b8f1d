//! [`WatchedKind`]: a kind that is watched only for as long as the program holds a handle.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

use kube::{Resource, api::DynamicObject, core::GroupVersionKind};
use remuda_rest::ResourceType;

use super::{
    Core, SharedControllerFactory, TypedController, kinds::KindHandle, representation_of,
    typed_controller::Handlers,
};
use crate::{
    CacheError, ClientError, ControllerOf, Family, Kind, Object,
    cache::{Purpose, SharedInformer},
};

/// Keeps a kind watched, and dereferences to its controller. Clones count as one handle.
///
/// Dropping a handle unregisters the handlers that were added through it. Dropping the kind's last handle also removes
/// its watch, cache, indexes, event handlers, queued keys and metrics, unless the program has also asked the factory
/// for the kind in the ordinary way. Keys that are running finish, and keys that read the cache run again.
#[derive(Clone)]
#[must_use = "the watch ends when this is dropped"]
pub struct WatchedKind<K: Resource<Scope: Family> + Object> {
    controller: ControllerOf<K>,
    pub(super) hold: Arc<WatchOwner>,
}

/// The fields are dropped in this order.
pub(super) struct WatchOwner {
    _handlers: Arc<Handlers>,
    pub kind: KindHandle,
}

impl Core {
    pub(super) fn watch<K: Resource<Scope: Family> + Object>(
        &self,
        resource: &ResourceType,
    ) -> WatchedKind<K> {
        let settings = self.context.options.cache_settings(resource, representation_of::<K>());
        let kind = self.kinds.acquire(settings, Purpose::Temporary);
        kind.controller.informer.request_watch();
        let handlers = Arc::<Handlers>::default();
        let owner = Some(Arc::downgrade(&handlers));
        let controller = TypedController { owner, ..self.typed(kind.controller.clone()) };
        let hold = Arc::new(WatchOwner { _handlers: handlers, kind });
        WatchedKind { controller: <K::Scope as Family>::controller::<K>(controller), hold }
    }

    /// Asks discovery afresh, since a CRD may have come back with another scope.
    pub(super) async fn rediscover(&self, gvk: &GroupVersionKind) -> Result<ResourceType, ClientError> {
        self.rest.forget(gvk);
        self.rest.resolve(gvk).await
    }
}

impl SharedControllerFactory {
    /// Watches a kind that discovery finds, until the result is dropped.
    ///
    /// If the factory has started, it waits for the cache, and fails if the kind cannot be listed or watched. A CRD that
    /// is deleted later leaves the cache empty and the factory ready.
    #[doc(alias = "RemoveInformer")]
    pub async fn watch(
        &self,
        gvk: impl Borrow<GroupVersionKind>,
    ) -> Result<WatchedKind<DynamicObject>, ClientError> {
        let resource = self.core.rediscover(gvk.borrow()).await?;
        self.core.watch::<DynamicObject>(&resource).filled().await
    }

    /// [`watch`](Self::watch) for a kind that has a Rust type.
    pub async fn watch_kind<K: Kind>(&self) -> Result<WatchedKind<K>, ClientError> {
        self.core.watch::<K>(&ResourceType::of::<K>()).filled().await
    }
}

impl<K: Resource<Scope: Family> + Object> WatchedKind<K> {
    /// The controller, which does not keep the watch alive. A handler should capture this, since capturing the handle
    /// would keep the handler registered for ever.
    pub fn controller(&self) -> ControllerOf<K> {
        self.controller.clone()
    }

    /// Drops the handle of a kind that is no longer served. If no handler is left on it, that is no fault.
    pub(super) fn abandon(self) {
        let controller = self.hold.kind.controller.clone();
        drop(self);
        if !controller.has_handlers() {
            controller.informer.usage.lock().is_abandoned = true;
        }
    }

    async fn filled(self) -> Result<Self, ClientError> {
        let informer = &self.hold.kind.controller.informer;
        let is_filling = |informer: &SharedInformer| {
            matches!(informer.readiness(), Err(CacheError::NotFilled { started: true, .. }))
        };
        informer.wait_until(|informer| !is_filling(informer)).await;
        match informer.readiness() {
            Err(CacheError::Failing { cause, .. })
                if cause.is_not_served() || !informer.store.is_filled() =>
            {
                Err(cause)
            }
            _ => Ok(self),
        }
    }
}

impl<K: Resource<Scope: Family> + Object> Deref for WatchedKind<K> {
    type Target = ControllerOf<K>;

    fn deref(&self) -> &Self::Target {
        &self.controller
    }
}

impl<K: Resource<Scope: Family> + Object> fmt::Debug for WatchedKind<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WatchedKind({})", self.hold.kind.controller.informer.resource)
    }
}
