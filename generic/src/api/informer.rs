//! [`Informer`], the typed view of a kind's shared watch, with its event handlers.

use std::{fmt, future::Future, marker::PhantomData, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use remuda_rest::{Key, ResourceType};
use tokio_util::sync::CancellationToken;

use super::events::OnNamespaceExit;
use crate::{
    CacheError, CacheOf, Event, EventStream, Family, Object, Registration,
    api::Cache,
    cache::{SharedInformer, in_event_handler},
    support::report,
};

/// A typed view of the factory's one watch of a kind. Clones share it.
#[doc(alias = "SharedIndexInformer", alias = "SharedInformer")]
pub struct Informer<K> {
    pub(crate) shared: Arc<SharedInformer>,
    object: PhantomData<fn() -> K>,
}

impl<K: Object> Informer<K> {
    pub(crate) fn new(shared: Arc<SharedInformer>) -> Self {
        shared.request_watch();
        Self { shared, object: PhantomData }
    }

    /// The kind that it watches.
    pub fn resource_type(&self) -> &ResourceType {
        &self.shared.resource
    }

    /// Reads the cache.
    pub fn lister(&self) -> CacheOf<K>
    where
        K::Scope: Family,
    {
        K::Scope::cache(Cache::new(self.shared.clone()))
    }

    /// Whether the first list is complete. If the set of watched namespaces can change, those that fail or are slow do
    /// not count.
    pub fn has_synced(&self) -> bool {
        let store = &self.shared.store;
        store.is_filled()
            || store.has_dynamic_namespaces()
                && self.shared.scope.is_open()
                && self.shared.readiness().is_ok()
    }

    /// Waits until the cache is filled and watching. After `timeout`, fails with the reason why it is not.
    pub async fn wait_for_sync(&self, timeout: Duration) -> Result<(), CacheError> {
        drop(tokio::time::timeout(timeout, self.shared.wait_for_first_lists()).await);
        self.shared.readiness()
    }

    /// The cached objects and each later change, as a stream.
    pub fn events(&self) -> EventStream<K> {
        EventStream::new(&self.shared, OnNamespaceExit::SendDeletes)
    }

    /// Calls `handler` for each of [`events`](Self::events), one at a time. A namespace that stops being watched
    /// causes no call.
    ///
    /// It runs on the blocking pool of the factory's runtime, so it holds up nothing else even if it blocks. It
    /// runs while the caches do, so also on a standby replica. A panic loses only that event.
    #[doc(alias = "AddEventHandler")]
    pub fn add_event_handler<F, Fut>(&self, handler: F) -> Registration
    where
        F: FnOnce(Event<K>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = ()> + Send,
    {
        let mut events = EventStream::<K>::new(&self.shared, OnNamespaceExit::SendNothing);
        let unregistered = CancellationToken::new();
        let unregister = unregistered.clone();
        let tasks = self.shared.context.caches.clone();
        let same_tasks = tasks.clone();
        let task = tasks.spawn_blocking(async move {
            while let Some(Some(event)) = unregistered.run_until_cancelled(events.next()).await {
                // `run_until_cancelled` prefers an event that became ready at the same time as the cancellation.
                if unregistered.is_cancelled() {
                    break;
                }
                let key = Key::of(&**event.object());
                let handler = handler.clone();
                let call = AssertUnwindSafe(in_event_handler(async move { handler(event).await }));
                if call.catch_unwind().await.is_err() {
                    report!(ERROR, key, { %key, }, "an event handler panicked");
                }
                same_tasks.stop_if_cancelled().await;
            }
        });
        self.shared.bind_lifetime(Registration::new(move || {
            unregister.cancel();
            // A task that is running ends by itself after its current call.
            if !tasks.is_running() {
                task.unregister();
            }
        }))
    }
}

impl<K> Clone for Informer<K> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), object: PhantomData }
    }
}

impl<K> fmt::Debug for Informer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Informer({})", self.shared.resource)
    }
}
