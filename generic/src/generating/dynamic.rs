//! Caches for the kinds that a generating handler turns out to desire.
//!
//! A run that desires a kind subscribes to it, as to a read. So a kind is held by just the parents whose last run desired
//! it, and one that is deleted or leaves the scope lets go by itself. Where a cache cannot answer, apply lists.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use remuda_apply::{Apply, CacheLender, CacheProvider, CacheSource, ObjectCache};
use remuda_rest::{ResourceType, Rest};
use tokio::time::{Instant, sleep, timeout};

use super::children::Parents;
use crate::{
    CacheError, Registration,
    cache::informer_of,
    context::Context,
    informer::SharedInformer,
    registration::Guard,
    report::announce,
    run::{Cause, Dependents, Run, Topic, wake_all},
};

/// How often the kinds that no parent holds, or that are no longer served, are let go.
const SWEEP_EVERY: Duration = Duration::from_secs(2);

pub(super) struct DynamicCaches {
    provider: Arc<dyn CacheProvider>,
    /// Reaches the children's cluster.
    rest: Rest,
    /// With how long their runs wait for a new cache.
    parents: OnceLock<(Parents, Duration)>,
    /// `None` unless the handler is registered. No entry is made or dropped under the lock.
    kinds: Mutex<Option<HashMap<ResourceType, Arc<Kind>>>>,
}

/// The fields are dropped in this order.
struct Kind {
    informer: Arc<SharedInformer>,
    holders: Arc<Dependents>,
    since: Instant,
    _following: Guard,
    _lease: Box<dyn CacheSource + Send + Sync>,
}

/// No change touches it, but it is woken with all who read the whole cache.
fn whole_cache() -> Topic {
    Topic::Index("".into(), String::new())
}

impl DynamicCaches {
    pub fn new(apply: &Apply) -> Option<Arc<Self>> {
        let Some(provider) = apply.cache_provider().cloned() else {
            announce(format_args!(
                "dynamic_caches has no effect, since the Apply is not from `factory.apply()`"
            ));
            return None;
        };
        let rest = apply.rest().clone();
        Some(Arc::new(Self { provider, rest, parents: OnceLock::new(), kinds: Mutex::default() }))
    }

    /// Lends caches until the result is unregistered.
    pub fn join(self: &Arc<Self>, parents: Parents, context: &Context) -> Registration {
        self.parents.get_or_init(|| (parents, context.options.timeouts.startup));
        self.kinds.lock().get_or_insert_default();
        let caches = self.clone();
        let sweeper = context.caches.spawn(async move {
            loop {
                sleep(SWEEP_EVERY).await;
                caches.sweep();
            }
        });
        let caches = self.clone();
        sweeper.and(Registration::new(move || {
            let _dropped = caches.kinds.lock().take();
        }))
    }

    fn sweep(&self) {
        let is_done = |kind: &Kind| kind.holders.is_empty() || kind.informer.is_unserved();
        let mut kinds = self.kinds.lock();
        let done: Vec<_> =
            kinds.iter_mut().flat_map(|kinds| kinds.extract_if(|_, kind| is_done(kind))).collect();
        drop(kinds);
        for (resource, kind) in done.into_iter().filter(|(_, kind)| !kind.holders.is_empty()) {
            self.rest.forget(&resource.gvk());
            wake_all(kind.holders.all(), &Cause::Unwatched(resource).into());
        }
    }

    /// The kind, with `fresh` for it if it is not held yet. A run subscribes under the lock, so no sweep falls between.
    fn hold(
        &self,
        resource: &ResourceType,
        is_desired: bool,
        fresh: Option<&Arc<Kind>>,
    ) -> Option<Arc<Kind>> {
        let mut kinds = self.kinds.lock();
        let kinds = kinds.as_mut()?;
        let kind = match fresh {
            Some(fresh) => &*kinds.entry(resource.clone()).or_insert_with(|| fresh.clone()),
            None => kinds.get(resource)?,
        };
        if is_desired {
            Run::track(&kind.holders, whole_cache);
        }
        Some(kind.clone())
    }

    fn start(&self, resource: &ResourceType) -> Option<Arc<Kind>> {
        let (parents, _) = self.parents.get()?;
        let lease = self.provider.provide(resource)?;
        let cache = lease.object_cache();
        Some(Arc::new(Kind {
            informer: informer_of(&cache)?,
            holders: Arc::default(),
            since: Instant::now(),
            _following: parents.follow(&cache, &self.rest).guard(),
            _lease: lease,
        }))
    }

    async fn cache_of(&self, resource: &ResourceType, is_desired: bool) -> Option<Arc<dyn ObjectCache>> {
        let kind = match self.hold(resource, is_desired, None) {
            None if is_desired => self.hold(resource, is_desired, Some(&self.start(resource)?))?,
            held => held?,
        };
        let informer = &kind.informer;
        if !is_usable(informer) {
            let patience = self.parents.get()?.1.saturating_sub(kind.since.elapsed());
            let has_tried =
                |cache: &SharedInformer| !matches!(cache.readiness(), Err(CacheError::NotFilled { .. }));
            drop(timeout(patience, informer.wait_until(has_tried)).await);
        }
        if !is_usable(informer) {
            // A child that goes between this pass and the cache's first list shows in neither.
            Run::track(&informer.dependents, whole_cache);
        }
        is_usable(informer).then(|| informer.clone() as _)
    }
}

/// A cache whose namespaces change is used even if it fails, since a list would reach beyond them.
fn is_usable(informer: &SharedInformer) -> bool {
    let can_answer = informer.store.is_changing() || informer.store.is_filled();
    can_answer && !informer.is_unserved() && !informer.is_stopped()
}

impl CacheLender for DynamicCaches {
    fn lend<'a>(
        &'a self,
        resource: &'a ResourceType,
        is_desired: bool,
    ) -> BoxFuture<'a, Option<Arc<dyn ObjectCache>>> {
        self.cache_of(resource, is_desired).boxed()
    }
}
