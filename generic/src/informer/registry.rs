//! A factory's informers, and the place where its writes reach them.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::RwLock;
use remuda_rest::{Representation, ResourceType, Write, WriteObserver};

use super::{SharedInformer, own_writes::Effect};
use crate::factory::Context;

pub(crate) struct Informers {
    context: Arc<Context>,
    all: RwLock<Vec<Arc<SharedInformer>>>,
}

impl Informers {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, all: RwLock::default() }
    }

    pub fn get(&self, resource: &ResourceType, representation: Representation) -> Arc<SharedInformer> {
        let mut all = self.all.write();
        let known =
            all.iter().find(|known| known.resource == *resource && known.representation == representation);
        known.cloned().unwrap_or_else(|| {
            let informer =
                Arc::new(SharedInformer::new(resource.clone(), representation, self.context.clone()));
            all.push(informer.clone());
            informer
        })
    }

    /// The informers that somebody has asked to run, of those that pass `keep`.
    pub fn wanted(&self, keep: impl Fn(&SharedInformer) -> bool) -> Vec<Arc<SharedInformer>> {
        self.all.read().iter().filter(|informer| informer.is_wanted() && keep(informer)).cloned().collect()
    }

    pub fn stop(&self) {
        let all = self.all.read().clone();
        all.iter().for_each(|informer| informer.stop());
    }
}

#[async_trait]
impl WriteObserver for Informers {
    async fn wrote(&self, write: Write<'_>) {
        let Some(effect) = Effect::of(&write).filter(|_| self.context.caches.is_running()) else { return };
        let written = write.resource.api();
        let holds_it = |informer: &SharedInformer| {
            let api = informer.resource.api();
            api.plural == written.plural && api.group == written.group
        };
        for informer in self.wanted(holds_it) {
            informer.absorb(write.resource, &effect).await;
        }
    }
}
