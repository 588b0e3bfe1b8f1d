//! Turns label selectors into lists of namespaces, from a factory's one watch of Namespaces.
//!
//! The watch itself has no selector. With a selector, it could not tell a namespace that lost its label from a deleted
//! one, and could not follow a namespace that loses its label while it is terminating.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1::Namespace;
use parking_lot::Mutex;
use remuda_rest::{Key, Representation, ResourceType};
use tokio::sync::Notify;

use super::{CacheContext, Purpose, SharedInformer};
use crate::{
    Namespaces, Selector,
    cache::{Entry, KindSettings},
};

/// Runs until the last informer that follows it has stopped.
pub(super) struct NamespaceWatch {
    pub informer: Arc<SharedInformer>,
    selections: Mutex<HashMap<Selector, Namespaces>>,
}

impl NamespaceWatch {
    pub fn of(context: &Arc<CacheContext>) -> Arc<Self> {
        let mut shared = context.namespace_watch.lock();
        if let Some(watch) = shared.upgrade() {
            return watch;
        }
        let resource = ResourceType::of::<Namespace>();
        let settings = context.options.cache_settings(&resource, Representation::Metadata);
        let settings = KindSettings { resync: None, ..settings.selecting(Selector::everything()) };
        let informer = SharedInformer::new(settings, Purpose::Permanent, context.clone());
        let watch = Arc::new(Self { informer: Arc::new(informer), selections: Mutex::default() });
        *shared = Arc::downgrade(&watch);
        watch
    }

    /// The namespaces that `selector` selects. Its followers also hear when the watch fails or recovers.
    pub fn select(&self, selector: &Selector) -> Namespaces {
        let mut selections = self.selections.lock();
        if let Some(known) = selections.get(selector) {
            return known.clone();
        }
        let selected = Namespaces::unknown();
        selections.insert(selector.clone(), selected.clone());
        drop(selections);

        let changed = Arc::new(Notify::new());
        let notify = changed.clone();
        self.informer.listen(move |_| notify.notify_one());
        let (informer, selector, list) = (self.informer.clone(), selector.clone(), selected.clone());
        let task = async move { keep_selecting(&informer, &selector, &list, &changed).await };
        self.informer.bind_lifetime(self.informer.context.caches.spawn(task));
        selected
    }

    /// Whether a namespace that was selected no longer exists.
    pub fn is_gone(&self, namespace: &str) -> bool {
        self.informer.store.get(&Key::cluster(namespace)).is_none()
    }
}

impl Drop for NamespaceWatch {
    fn drop(&mut self) {
        self.informer.stop();
    }
}

async fn keep_selecting(
    informer: &SharedInformer,
    selector: &Selector,
    selected: &Namespaces,
    changed: &Notify,
) {
    let mut health = informer.health.subscribe();
    // A terminating namespace stays selected whatever its labels, so that the finalizers of its objects are still
    // removed.
    let belongs = |namespace: &&Arc<Entry>| {
        namespace.is_selected(None, selector)
            || namespace.is_deleting() && selected.contains(namespace.key().name())
    };
    loop {
        if informer.store.is_filled() {
            let all = informer.store.all();
            selected.replace(all.iter().filter(belongs).map(|entry| entry.key().name().to_owned()).collect());
        }
        tokio::select! {
            () = changed.notified() => {}
            _ = health.changed() => selected.tell_followers(),
        }
    }
}
