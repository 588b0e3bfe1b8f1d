//! One handler for every kind that a predicate accepts, including kinds that are installed later.

use std::{collections::HashMap, future::Future, sync::Arc, time::Duration};

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::{api::DynamicObject, core::GroupVersionKind};
use remuda_rest::{Representation, ResourceType};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{Core, SharedControllerFactory, WatchedKind, kinds::KindHandle};
use crate::{
    Handler, HandlerResult, Registration, Selector,
    cache::Purpose,
    support::{Guard, announce, guarded, report},
};

/// Discovery is read this long after a CRD or APIService changes, so that the server has caught up.
const SETTLE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(15);

impl SharedControllerFactory {
    /// Calls `handler` for the objects of each kind that `accepts`, in the kind's preferred version. It is never
    /// called without an object. Needs permission to list and watch all CRDs and APIServices, whatever selectors
    /// the factory has. When a kind goes, so do its watch and its cache, unless the program has asked the factory for
    /// that kind itself. A panic in `accepts` is logged, and counts as "no" for that kind alone.
    #[doc(alias = "DynamicController")]
    pub fn on_change_matching<F, Fut>(
        &self,
        name: &str,
        accepts: impl Fn(&GroupVersionKind) -> bool + Send + Sync + 'static,
        handler: F,
    ) -> Registration
    where
        F: FnOnce(Arc<DynamicObject>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<DynamicObject>> + Send + 'static,
    {
        let handler = Handler::new(async move |_, object| match object {
            Some(object) => handler(object).await,
            None => Ok(None),
        });
        let changed = Arc::new(Notify::new());
        let followed = [ResourceType::of::<CustomResourceDefinition>(), ResourceType::of::<APIService>()]
            .map(|resource| self.core.follow(&resource, changed.clone()));
        let mut matcher =
            Matcher { core: self.core.clone(), name: name.to_owned(), handler, kinds: HashMap::new() };
        // The task owns all that it registers, so ending the task unregisters it.
        self.core.context.caches.spawn(async move {
            let _followed = followed;
            // A busy server's discovery may lag for longer, so it is read once more when the changes have ceased.
            let mut is_settled = true;
            loop {
                let time_limit =
                    if matcher.refresh(&accepts).await && is_settled { Duration::MAX } else { RETRY };
                is_settled = timeout(time_limit, changed.notified()).await.is_err();
                sleep(SETTLE).await;
            }
        })
    }
}

struct Matcher {
    core: Arc<Core>,
    name: String,
    handler: Handler<DynamicObject>,
    kinds: HashMap<ResourceType, WatchedKind<DynamicObject>>,
}

impl Core {
    /// Notifies `changed` at each change to the kind, whatever selectors the program has, until the result is dropped.
    fn follow(&self, resource: &ResourceType, changed: Arc<Notify>) -> (Guard, KindHandle) {
        let settings = self.context.options.cache_settings(resource, Representation::Metadata);
        let kind = self.kinds.acquire(settings.selecting(Selector::everything()), Purpose::Temporary);
        let listener = kind.controller.informer.listen(move |_| changed.notify_one());
        (listener.guard(), kind)
    }
}

impl Matcher {
    /// False if some API group did not answer.
    async fn refresh(&mut self, accepts: &(impl Fn(&GroupVersionKind) -> bool + Sync)) -> bool {
        let found = self.core.rest.watchable_kinds().await;
        let Ok((served, failed_groups)) =
            found.inspect_err(|error| announce(format_args!("{error} (retrying)")))
        else {
            return false;
        };
        failed_groups.iter().for_each(|(_, error)| tracing::debug!(%error, "an API group does not answer"));
        let has_failed =
            |resource: &ResourceType| failed_groups.iter().any(|(group, _)| *group == resource.api().group);
        for (_, watched) in self.kinds.extract_if(|known, _| !has_failed(known) && !served.contains(known)) {
            watched.abandon();
        }
        let name = &self.name;
        let is_accepted = |resource: &ResourceType| {
            guarded(|| Ok(accepts(&resource.gvk()))).unwrap_or_else(|error| {
                report!(
                    ERROR,
                    "factory",
                    {},
                    "the predicate of handler {name}, asked about {resource}, {error}"
                );
                false
            })
        };
        for resource in served.into_iter().filter(|resource| !has_failed(resource) && is_accepted(resource)) {
            self.kinds.entry(resource).or_insert_with_key(|resource| {
                let watched = self.core.watch::<DynamicObject>(resource);
                watched.add_handler(name, self.handler.clone());
                watched
            });
        }
        failed_groups.is_empty()
    }
}
