//! A factory's informers, and the place where its writes reach them.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::RwLock;
use remuda_rest::{Key, Representation, ResourceType, Write, WriteKind, WriteObserver};

use super::{SharedInformer, own_writes::Effect};
use crate::{FieldSelector, Selector, context::Context, options::KindSettings};

pub(crate) struct Informers {
    context: Arc<Context>,
    all: RwLock<Vec<Arc<SharedInformer>>>,
}

impl Informers {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, all: RwLock::default() }
    }

    /// The informer that the program's options describe.
    pub fn get(&self, resource: &ResourceType, representation: Representation) -> Arc<SharedInformer> {
        self.get_with(resource, representation, self.context.options.cache_settings(resource, representation))
    }

    /// An informer of a kind's metadata that no selector of the program's narrows. It is the program's own if that has none.
    pub fn unfiltered_metadata(&self, resource: &ResourceType) -> Arc<SharedInformer> {
        let settings = KindSettings {
            labels: Selector::everything(),
            fields: FieldSelector::everything(),
            ..self.context.options.cache_settings(resource, Representation::Metadata)
        };
        self.get_with(resource, Representation::Metadata, settings)
    }

    fn get_with(
        &self,
        resource: &ResourceType,
        representation: Representation,
        settings: KindSettings,
    ) -> Arc<SharedInformer> {
        let mut all = self.all.write();
        let known = all.iter().find(|known| {
            known.resource == *resource
                && known.representation == representation
                && known.settings.is_filtered() == settings.is_filtered()
        });
        known.cloned().unwrap_or_else(|| {
            let informer = Arc::new(SharedInformer::new(
                resource.clone(),
                representation,
                settings,
                self.context.clone(),
            ));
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
            informer.absorb(write.resource, &effect).await;
        }
    }
}
