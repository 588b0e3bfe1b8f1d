//! A factory's informers, each with its controller, and the place where its writes reach them.
//!
//! Handles own nothing, since a program may ask for one, use it and drop it. A kind that the program has asked for
//! stays until it is removed. One that only the factory's own features need stays while a [`Lease`] on it does.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::RwLock;
use remuda_rest::{Key, Representation, ResourceType, Write, WriteKind, WriteObserver};

use crate::{
    context::Context,
    controller::SharedController,
    informer::{Effect, SharedInformer},
    options::KindSettings,
};

pub(crate) struct Kinds {
    context: Arc<Context>,
    /// No entry is dropped under this lock, since that drops handlers.
    all: RwLock<Vec<Entry>>,
}

/// Owns a controller and its informer. Dropping it stops both.
struct Entry {
    controller: Arc<SharedController>,
    /// Whether the program has asked for the kind.
    is_kept: bool,
    leases: usize,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.controller.stop();
    }
}

/// Keeps a kind in the factory until it is dropped.
pub(super) struct Lease {
    kinds: Weak<Kinds>,
    pub controller: Arc<SharedController>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(kinds) = self.kinds.upgrade() else { return };
        kinds.remove_if(&self.controller.informer, |entry| {
            entry.leases -= 1;
            entry.leases == 0 && !entry.is_kept
        });
    }
}

impl Kinds {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, all: RwLock::default() }
    }

    /// The controller that the program's options describe. It stays until it is removed.
    pub fn keep(&self, resource: &ResourceType, representation: Representation) -> Arc<SharedController> {
        let settings = self.context.options.cache_settings(resource, representation);
        self.get(resource, representation, settings, |entry| entry.is_kept = true)
    }

    /// The controller is the program's own, unless just one of the two has a selector.
    pub(super) fn lease(
        self: &Arc<Self>,
        resource: &ResourceType,
        representation: Representation,
        settings: KindSettings,
    ) -> Lease {
        let controller = self.get(resource, representation, settings, |entry| entry.leases += 1);
        Lease { kinds: Arc::downgrade(self), controller }
    }

    /// `claim` runs under the lock that finds the entry, so that no removal falls between the two.
    fn get(
        &self,
        resource: &ResourceType,
        representation: Representation,
        settings: KindSettings,
        claim: impl FnOnce(&mut Entry),
    ) -> Arc<SharedController> {
        let mut all = self.all.write();
        let known = all.iter().map(|entry| &entry.controller.informer).position(|known| {
            known.resource == *resource
                && known.representation == representation
                && known.settings.is_filtered() == settings.is_filtered()
        });
        let position = known.unwrap_or_else(|| {
            let informer =
                SharedInformer::new(resource.clone(), representation, settings, self.context.clone());
            let controller = Arc::new(SharedController::new(Arc::new(informer)));
            all.push(Entry { controller, is_kept: false, leases: 0 });
            all.len() - 1
        });
        claim(&mut all[position]);
        all[position].controller.clone()
    }

    /// False if the informer is not here.
    pub fn remove(&self, informer: &Arc<SharedInformer>) -> bool {
        self.remove_if(informer, |_| true)
    }

    fn remove_if(&self, informer: &Arc<SharedInformer>, is_done: impl FnOnce(&mut Entry) -> bool) -> bool {
        let mut all = self.all.write();
        let position = all.iter().position(|entry| Arc::ptr_eq(&entry.controller.informer, informer));
        let removed =
            position.filter(|position| is_done(&mut all[*position])).map(|position| all.remove(position));
        drop(all);
        removed.is_some()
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
        let Some(effect) = Effect::of(&write).filter(|_| self.context.caches.is_running()) else { return };
        let written = write.resource.api();
        let holds_it = |informer: &SharedInformer| {
            let api = informer.resource.api();
            api.plural == written.plural && api.group == written.group
        };
        for informer in self.wanted(holds_it) {
            informer.show_write(write.resource, &effect).await;
        }
    }
}
