//! One handler for every kind that a predicate accepts, including kinds that are installed later.

use std::{collections::HashMap, future::Future, sync::Arc, time::Duration};

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::{api::DynamicObject, core::GroupVersionKind};
use remuda_rest::ResourceType;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Core, SharedControllerFactory};
use crate::{ControllerMeta, Handler, HandlerResult, Registration, report::announce};

/// Discovery is read this long after a CRD or APIService changes, so that the server has caught up.
const SETTLE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(15);

impl SharedControllerFactory {
    /// Calls `handler` for the objects of each kind that `accepts`, in the kind's preferred version. It is never
    /// called without an object. Needs permission to list and watch all CRDs and APIServices, whatever selectors
    /// the factory has. A kind that goes keeps its empty cache, which retries quietly.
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
        let (changed, stop) = (Arc::new(Notify::new()), CancellationToken::new());
        let listeners = [ResourceType::of::<CustomResourceDefinition>(), ResourceType::of::<APIService>()]
            .map(|resource| {
                let changed = changed.clone();
                self.core.informers.unfiltered_metadata(&resource).listen(move |_| changed.notify_one())
            });
        let mut matcher =
            Matcher { core: self.core.clone(), name: name.to_owned(), handler, kinds: HashMap::new() };
        let stopped = stop.clone();
        self.core.context.caches.spawn(async move {
            let follow = async {
                loop {
                    let patience = if matcher.refresh(&accepts).await { Duration::MAX } else { RETRY };
                    drop(timeout(patience, changed.notified()).await);
                    sleep(SETTLE).await;
                }
            };
            stopped.run_until_cancelled(follow).await;
            matcher.kinds.values().for_each(Registration::unregister);
        });
        listeners.into_iter().fold(Registration::new(move || stop.cancel()), Registration::and)
    }
}

struct Matcher {
    core: Arc<Core>,
    name: String,
    handler: Handler<DynamicObject>,
    kinds: HashMap<ResourceType, Registration>,
}

impl Matcher {
    /// False if some API group did not answer.
    async fn refresh(&mut self, accepts: &(impl Fn(&GroupVersionKind) -> bool + Sync)) -> bool {
        let found = self.core.rest.watchable_kinds().await;
        let Ok((served, silent)) = found.inspect_err(|error| announce(format_args!("{error} (retrying)")))
        else {
            return false;
        };
        silent.iter().for_each(|(_, error)| tracing::debug!(%error, "an API group does not answer"));
        let is_silent =
            |resource: &ResourceType| silent.iter().any(|(group, _)| *group == resource.api().group);
        for (resource, registration) in
            self.kinds.extract_if(|known, _| !is_silent(known) && !served.contains(known))
        {
            registration.unregister();
            let shared = self.core.controller::<DynamicObject>(&resource).shared;
            if !shared.has_handlers() {
                shared.informer.excuse_absence();
            }
        }
        for resource in served.into_iter().filter(|resource| !is_silent(resource) && accepts(&resource.gvk()))
        {
            let register = |resource: &ResourceType| {
                self.core.controller(resource).add_handler(&self.name, self.handler.clone())
            };
            self.kinds.entry(resource).or_insert_with_key(register);
        }
        silent.is_empty()
    }
}
