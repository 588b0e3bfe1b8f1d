//! Runs a parent when one of its cached children changes.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use remuda_apply::{HASH_LABEL, Membership, ObjectCache};
use remuda_rest::{Key, Rest};
use tokio::time::{Instant, sleep};

use super::{child_watch::watch_children, held::whole_cache};
use crate::{
    CacheError, HandlerError, HandlerName, Object, Registration,
    cache::informer_of,
    controller::SharedController,
    informer::SharedInformer,
    run::{Run, Trigger},
    store::{Change, Origin, ordinal},
    wire::only_annotations,
};

/// How long a cache of the user's may lag behind our own watch. The parent is woken then at the latest.
const LONGEST_LAG: Duration = Duration::from_secs(60);

/// Whether the running parent may go on. A cache that is merely slow to fill, there or at all, is no failure of the
/// parent and must not show in its condition. Nothing more is done for one whose namespace has left the scope.
pub(super) fn check_caches(
    parents: Option<&SharedInformer>,
    children: &[Arc<SharedInformer>],
) -> Result<(), HandlerError> {
    let has_left = |parents: &SharedInformer| {
        Run::with(|run| run.key.namespace().is_some_and(|home| parents.has_left(home)))
    };
    if parents.filter(|parents| parents.store.is_changing()).and_then(has_left) == Some(true) {
        return Err(HandlerError::skip());
    }
    for cache in children {
        if cache.is_unserved() {
            // A child that goes between this pass and the cache's first list shows in neither.
            Run::track(&cache.dependents, whole_cache);
        }
        let readable = match cache.store.may_be_partial() {
            true => Run::with(|run| run.key.namespace().map(|home| cache.read_in(home, || ())))
                .flatten()
                .unwrap_or_else(|| cache.readable_in_part()),
            false => cache.readable(),
        };
        if let Err(passing @ (CacheError::NotFilled { .. } | CacheError::LeftScope { .. })) = readable {
            return Err(passing.into());
        }
    }
    Ok(())
}

/// The parents of one generating handler.
#[derive(Clone)]
pub(super) struct Parents {
    pub controller: Weak<SharedController>,
    pub name: Arc<HandlerName>,
}

impl Parents {
    /// Follows the children in `cache` from when the parents' workers start. `rest` reaches the children's cluster.
    ///
    /// Those that are there already count too, which finds the ones whose parent is absent.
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
                let cache = cache.clone();
                let rest = rest.clone();
                working.register(move || parents.watch_beside(cache, rest))
            }
        }
    }

    /// Whether a remove handler of the parent's factory, or of the one that runs the parents, has yet to finish with it.
    pub fn await_remove_handlers(&self, parent: &impl Object) -> bool {
        self.controller.upgrade().is_some_and(|controller| {
            let contexts = [&controller.informer.context, controller.context()];
            contexts
                .iter()
                .any(|context| context.remove_finalizers.hold(&controller.informer.resource, parent))
        })
    }

    /// A cache of the user's tells of no change, so the children's metadata gets a watch of its own.
    fn watch_beside(self, cache: Arc<dyn ObjectCache>, rest: Rest) -> Registration {
        let Some(controller) = self.controller.upgrade() else { return Registration::default() };
        let (informer, watch) = watch_children(&controller, &*cache, &rest);
        let context = controller.informer.context.clone();
        informer.listen_if_served(move |change| {
            let trigger = Trigger::current();
            let keys = self.of(change);
            let Some(child) = change.latest().filter(|_| !keys.is_empty()).cloned() else { return };
            let is_gone = change.new.is_none();
            let may_lag = change.origin == Origin::Live && cache.is_complete();
            let parents = self.clone();
            let cache = cache.clone();
            context.caches.spawn(async move {
                let lags = || match cache.get(child.key()) {
                    Ok(Some(held)) if is_gone => held.uid() == child.uid(),
                    Ok(Some(held)) => ordinal(held.resource_version()) < ordinal(child.version()),
                    Ok(None) => !is_gone,
                    Err(_) => true,
                };
                let started = Instant::now();
                while may_lag && started.elapsed() < LONGEST_LAG && lags() {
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
