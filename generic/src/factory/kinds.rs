//! The registry of a factory's kinds, each with its informer and controller. It also passes our own writes to the right
//! caches.
//!
//! A kind that the program asks for in the ordinary way stays until the factory stops, even if the program drops the
//! controller. Any other kind stays while a [`KindHandle`] for it exists.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::{Mutex, RwLock};
use remuda_apply::{__private::CacheProvider, CacheSource, HASH_LABEL, ObjectCache};
use remuda_rest::{
    __private::{Write, WriteKind, WriteObserver},
    Key, Representation, ResourceType,
};
use tokio_util::task::TaskTracker;

use crate::{
    Selector,
    cache::{Cause, KindSettings, Purpose, SharedInformer, WriteEffect, wake_all},
    controller::{ControllerContext, SharedController},
    support::RequestSeriesOwner,
};

pub(crate) struct Kinds {
    context: Arc<ControllerContext>,
    /// No entry is dropped under this lock, since that drops handlers.
    all: RwLock<Vec<KindEntry>>,
    /// The workers of kinds that were removed, until their last keys have ended. Taken under the lock above.
    ending: Mutex<Vec<(ResourceType, TaskTracker)>>,
}

/// Owns a controller, its informer and the series that count their requests. Dropping it ends all three.
struct KindEntry {
    controller: Arc<SharedController>,
    handles: usize,
    _requests: Arc<RequestSeriesOwner>,
}

impl Drop for KindEntry {
    fn drop(&mut self) {
        self.controller.stop();
    }
}

/// Keeps a kind in the factory until it is dropped.
pub(super) struct KindHandle {
    kinds: Weak<Kinds>,
    pub controller: Arc<SharedController>,
}

impl Drop for KindHandle {
    fn drop(&mut self) {
        if let Some(kinds) = self.kinds.upgrade() {
            kinds.release(&self.controller.informer);
        }
    }
}

impl CacheSource for KindHandle {
    fn object_cache(&self) -> Arc<dyn ObjectCache> {
        self.controller.informer.request_watch_if_served();
        self.controller.informer.clone()
    }
}

/// Whether the two are one kind, in whichever version and scope.
fn is_same_kind(a: &ResourceType, b: &ResourceType) -> bool {
    a.api().plural == b.api().plural && a.api().group == b.api().group
}

impl Kinds {
    pub fn new(context: Arc<ControllerContext>) -> Self {
        Self { context, all: RwLock::default(), ending: Mutex::default() }
    }

    /// The controller of a kind, with the program's options. It stays until the factory stops.
    pub fn keep(&self, resource: &ResourceType, representation: Representation) -> Arc<SharedController> {
        self.get(self.context.options.cache_settings(resource, representation), Purpose::Permanent)
    }

    /// A temporary handle. It shares the program's own controller of the kind, unless their selectors differ.
    pub(super) fn acquire(self: &Arc<Self>, settings: KindSettings, purpose: Purpose) -> KindHandle {
        KindHandle { kinds: Arc::downgrade(self), controller: self.get(settings, purpose) }
    }

    /// Finds or adds the entry, and counts its use under the same lock, so that it cannot be removed in between.
    fn get(&self, settings: KindSettings, purpose: Purpose) -> Arc<SharedController> {
        let (resource, representation) = (&settings.resource.clone(), settings.representation);
        let mut all = self.all.write();
        let known = all.iter().map(|entry| &entry.controller.informer).position(|known| {
            let is_alike =
                known.settings.labels == settings.labels && known.settings.fields == settings.fields;
            let will_do = purpose == Purpose::Optimization && known.is_wanted() && known.is_complete();
            known.resource == *resource && known.representation == representation && (is_alike || will_do)
        });
        let position = known.unwrap_or_else(|| {
            let ending = self.ending.lock();
            let predecessors = ending.iter().filter(|(ended, _)| is_same_kind(ended, resource));
            let predecessors = predecessors.map(|(_, workers)| workers.clone()).collect();
            let requests = Arc::new(self.context.metrics.own_requests(resource));
            let informer =
                SharedInformer::new(settings, purpose, self.context.cache.clone()).counted_by(&requests);
            let controller = Arc::new(SharedController {
                predecessors,
                ..SharedController::new(Arc::new(informer), self.context.clone())
            });
            all.push(KindEntry { controller, handles: 0, _requests: requests });
            all.len() - 1
        });
        let entry = &mut all[position];
        entry.handles += usize::from(purpose != Purpose::Permanent);
        let mut usage = entry.controller.informer.usage.lock();
        usage.purpose = usage.purpose.max(purpose);
        entry.controller.clone()
    }

    /// Counts one handle as dropped. The last one removes the kind, unless the program asked for it permanently.
    fn release(&self, informer: &Arc<SharedInformer>) {
        let mut all = self.all.write();
        let position = all.iter().position(|entry| Arc::ptr_eq(&entry.controller.informer, informer));
        let Some(position) = position else { return };
        all[position].handles -= 1;
        if all[position].handles > 0 || informer.usage().purpose == Purpose::Permanent {
            return;
        }
        let removed = all.remove(position);
        let resource = &informer.resource;
        let mut ending = self.ending.lock();
        ending.retain(|(_, workers)| !(workers.is_closed() && workers.is_empty()));
        ending.push((resource.clone(), removed.controller.workers.clone()));
        drop(ending);
        let is_last = !all.iter().any(|entry| is_same_kind(&entry.controller.informer.resource, resource));
        drop(all);

        drop(removed);
        if is_last {
            self.context.reader.forget(&resource.gvk());
        }
        wake_all(informer.read_tracker.all(), &Cause::Unwatched(resource.clone()).into());
    }

    pub fn controllers(&self) -> Vec<Arc<SharedController>> {
        self.all.read().iter().map(|entry| entry.controller.clone()).collect()
    }

    /// The informers that somebody has asked to run, of those that pass `keep`.
    pub fn wanted(&self, keep: impl Fn(&SharedInformer) -> bool) -> Vec<Arc<SharedInformer>> {
        let all = self.all.read();
        let informers = all.iter().map(|entry| &entry.controller.informer);
        informers.filter(|informer| informer.is_wanted() && keep(informer)).cloned().collect()
    }
}

/// Gives apply a cache of only the objects that belong to some set, unless the program already has a cache that shows
/// them.
pub(super) struct MemberCaches(pub Weak<Kinds>);

impl CacheProvider for MemberCaches {
    fn provide(&self, resource: &ResourceType) -> Option<Box<dyn CacheSource + Send + Sync>> {
        let kinds = self.0.upgrade().filter(|kinds| !kinds.context.caches.is_cancelled())?;
        let members = Selector::everything().exists(HASH_LABEL).ok()?;
        let settings = kinds.context.options.settings_for(resource).selecting(members);
        Some(Box::new(kinds.acquire(settings, Purpose::Optimization)))
    }
}

#[async_trait]
impl WriteObserver for Kinds {
    fn writing(
        &self,
        resource: &ResourceType,
        key: Option<&Key>,
        kind: WriteKind<'_>,
    ) -> Option<Box<dyn Send>> {
        Some(Box::new(self.context.writes.begin(resource, key, kind)?))
    }

    async fn wrote(&self, write: Write<'_>) {
        let Some(effect) = WriteEffect::of(&write).filter(|_| self.context.caches.is_running()) else {
            return;
        };
        for informer in self.wanted(|informer| is_same_kind(&informer.resource, write.resource)) {
            informer.show_write(write.resource, &effect).await;
        }
    }
}
