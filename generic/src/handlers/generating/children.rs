//! Runs a parent when one of its cached children changes.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use remuda_apply::{HASH_LABEL, Membership, ObjectCache};
use remuda_rest::__private::only_annotations;
use remuda_rest::{Key, ResourceType, Rest};
use tokio::time::{Instant, sleep};

use super::metadata_watch::watch_children;
use crate::{
    HandlerName, Registration,
    cache::{Change, Origin, Trigger, informer_of, version_number},
    controller::SharedController,
};

/// How long to wait for a user's own cache to show a child's change. After that the parent is woken anyway.
const LONGEST_LAG: Duration = Duration::from_secs(60);

/// The parents of one generating handler.
#[derive(Clone)]
pub(super) struct Parents {
    pub controller: Weak<SharedController>,
    pub name: Arc<HandlerName>,
}

impl Parents {
    /// Runs a parent whenever one of its children in `cache` changes, from when the workers start. `rest` reaches the
    /// children's cluster.
    ///
    /// Existing children wake their parents too, which finds children whose parent is absent.
    pub fn follow(&self, cache: &Arc<dyn ObjectCache>, rest: &Rest) -> Registration {
        let Some(controller) = self.controller.upgrade() else { return Registration::default() };
        let parents = self.clone();
        let working = &controller.informer.context.working;
        match informer_of(cache) {
            Some(informer) => working.register(move || {
                informer.listen_if_served(move |change| {
                    parents.of(change).into_iter().for_each(|key| parents.wake(key, &Trigger::current()))
                })
            }),
            None => {
                let (cache, rest) = (cache.clone(), rest.clone());
                working.register(move || {
                    let own_cache = Some(cache.clone());
                    parents.watch_metadata(cache.resource_type(), cache.namespaces(), own_cache, &rest)
                })
            }
        }
    }

    /// Starts a watch of the children's metadata, for a kind that has no informer. If apply reads the children from the
    /// user's own `cache`, the parent is woken only once that cache shows the change.
    pub fn watch_metadata(
        self,
        resource: &ResourceType,
        namespaces: Option<&[String]>,
        cache: Option<Arc<dyn ObjectCache>>,
        rest: &Rest,
    ) -> Registration {
        let Some(controller) = self.controller.upgrade() else { return Registration::default() };
        let (informer, watch) = watch_children(&controller, resource.clone(), namespaces, rest);
        let context = controller.informer.context.clone();
        informer.listen_if_served(move |change| {
            let trigger = Trigger::current();
            let keys = self.of(change);
            let Some(child) = change.latest().filter(|_| !keys.is_empty()).cloned() else { return };
            let is_gone = change.new.is_none();
            let cache = cache.clone().filter(|cache| change.origin == Origin::Live && cache.is_complete());
            let parents = self.clone();
            context.caches.spawn(async move {
                let lags = |cache: &Arc<dyn ObjectCache>| match cache.get(child.key()) {
                    Ok(Some(held)) if is_gone => held.uid() == child.uid(),
                    Ok(Some(held)) => {
                        version_number(held.resource_version()) < version_number(child.version())
                    }
                    Ok(None) => !is_gone,
                    Err(_) => true,
                };
                let started = Instant::now();
                while started.elapsed() < LONGEST_LAG && cache.as_ref().is_some_and(lags) {
                    sleep(started.elapsed().clamp(Duration::from_millis(5), Duration::from_secs(1))).await;
                }
                keys.into_iter().for_each(|key| parents.wake(key, &trigger));
            });
        });
        watch
    }

    /// The parents that the child had before and after the change.
    fn of(&self, change: &Change) -> Vec<Key> {
        let mut keys = Vec::new();
        let mut last_set = None;
        // A child that leaves the scope has not changed.
        for child in change.sides().filter(|_| change.origin != Origin::LeftScope) {
            let set = child.tag(HASH_LABEL).next();
            if set.is_none() || std::mem::replace(&mut last_set, set) == set {
                continue;
            }
            let member = child.with_json(|json| Membership::of_json(&only_annotations(json)));
            let member = member.filter(|member| self.name.all().any(|name| name == member.set_id));
            if let Some((gvk, key)) = member.and_then(|member| member.owner)
                && let Some(controller) = self.controller.upgrade()
            {
                let api = controller.informer.resource.api();
                keys.extend((gvk.group == api.group && gvk.kind == api.kind).then_some(key));
            }
        }
        keys
    }

    fn wake(&self, key: Key, trigger: &Trigger) {
        if let Some(controller) = self.controller.upgrade() {
            controller.wake(key, trigger);
        }
    }
}
