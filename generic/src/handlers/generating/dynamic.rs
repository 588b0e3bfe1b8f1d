//! The `dynamic_caches` option: starts a cache for each kind of child that a generating handler returns.
//!
//! A cache lasts while the last run of some parent needed it. Where a cache cannot answer, apply lists from the server.

use std::sync::{Arc, OnceLock};

use futures::{FutureExt, future::BoxFuture};
use remuda_apply::{
    __private::{CacheLender, CacheProvider, cache_provider},
    Apply, CacheSource, ObjectCache,
};
use remuda_rest::{ResourceType, Rest};
use tokio::time::{Instant, timeout};

use super::{
    children::Parents,
    shared_watches::{SharedWatches, whole_cache_query},
};
use crate::{
    Registration,
    cache::{CacheContext, Cause, Run, SharedInformer, informer_of},
    support::{Guard, announce},
};

pub(super) struct DynamicCaches {
    provider: Arc<dyn CacheProvider>,
    /// Reaches the children's cluster.
    rest: Rest,
    /// With their factory.
    parents: OnceLock<(Parents, Arc<CacheContext>)>,
    kinds: SharedWatches<ResourceType, ChildCache>,
}

/// The fields are dropped in this order.
struct ChildCache {
    informer: Arc<SharedInformer>,
    since: Instant,
    _following: Guard,
    _handle: Box<dyn CacheSource + Send + Sync>,
}

impl ChildCache {
    fn must_end(&self) -> Option<Cause> {
        let resource = &self.informer.resource;
        self.informer.is_unserved().then(|| {
            self.informer.rest().forget(&resource.gvk());
            Cause::Unwatched(resource.clone())
        })
    }
}

impl DynamicCaches {
    pub fn new(apply: &Apply) -> Option<Arc<Self>> {
        let Some(provider) = cache_provider(apply).cloned() else {
            announce(format_args!(
                "dynamic_caches has no effect, since the Apply is not from `factory.apply()`"
            ));
            return None;
        };
        let rest = apply.rest().clone();
        Some(Arc::new(Self { provider, rest, parents: OnceLock::new(), kinds: SharedWatches::new() }))
    }

    /// Lends caches until the result is unregistered.
    pub fn join(&self, parents: Parents, context: &Arc<CacheContext>) -> Registration {
        self.parents.get_or_init(|| (parents, context.clone()));
        self.kinds.registration()
    }

    fn start(&self, resource: &ResourceType, parents: &Parents) -> Option<Arc<ChildCache>> {
        let handle = self.provider.provide(resource)?;
        let cache = handle.object_cache();
        Some(Arc::new(ChildCache {
            informer: informer_of(&cache)?,
            since: Instant::now(),
            _following: parents.follow(&cache, &self.rest).guard(),
            _handle: handle,
        }))
    }

    async fn cache_of(&self, resource: &ResourceType, is_needed: bool) -> Option<Arc<dyn ObjectCache>> {
        let (parents, context) = self.parents.get()?;
        let start = || {
            let fresh = self.start(resource, parents)?;
            self.kinds.hold_or(resource, &fresh, ChildCache::must_end, &context.caches)
        };
        let kind =
            if is_needed { self.kinds.hold(resource).or_else(start) } else { self.kinds.peek(resource) }?;
        let informer = &kind.informer;
        if !is_usable(informer) {
            let time_limit = context.options.timeouts.startup.saturating_sub(kind.since.elapsed());

            drop(timeout(time_limit, informer.wait_until(|cache| !cache.is_filling())).await);
        }
        if !is_usable(informer) {
            // Run the parent again when the cache fills, since a child that is deleted before then causes no event.
            Run::track(&informer.read_tracker, whole_cache_query);
        }
        is_usable(informer).then(|| informer.clone() as _)
    }
}

/// A cache with dynamic namespaces is used even while it fails, because a list would reach outside those namespaces.
fn is_usable(informer: &SharedInformer) -> bool {
    let can_answer = informer.store.has_dynamic_namespaces() || informer.store.is_filled();
    can_answer && !informer.is_unserved() && !informer.is_stopped()
}

impl CacheLender for DynamicCaches {
    fn lend<'a>(
        &'a self,
        resource: &'a ResourceType,
        is_needed: bool,
    ) -> BoxFuture<'a, Option<Arc<dyn ObjectCache>>> {
        self.cache_of(resource, is_needed).boxed()
    }
}
