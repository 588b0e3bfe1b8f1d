//! Handlers for an optional kind, which are registered when its CRD appears and removed when it is deleted.
//!
//! Discovery tells whether a kind is served, and needs no permission. It is polled while the kind is absent. While the
//! kind is served, discovery is asked only after the kind's watch has failed or relisted, which the deletion of a CRD
//! causes.

use std::{borrow::Borrow, sync::Arc, time::Duration};

use kube::{
    Resource,
    api::DynamicObject,
    core::{ApiResource, GroupVersionKind},
};
use remuda_rest::ResourceType;
use tokio::time::{sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Core, SharedControllerFactory};
use crate::{
    ClientError, ControllerOf, Family, HandlerError, Kind, Object, Registration,
    cache::SharedInformer,
    handler_transaction,
    support::{announce, guarded},
};

const POLL: Duration = Duration::from_secs(2);
const FASTEST_POLL: Duration = Duration::from_millis(100);

impl SharedControllerFactory {
    /// Calls `register` each time that the server begins to serve `K`, within about 2 s. The handlers that it adds to
    /// the controller go when the kind does, as with a [`WatchedKind`](crate::WatchedKind).
    ///
    /// The factory is ready with the kind and without it, and needs no permission on CRDs. If `register` fails, that is
    /// logged, none of its handlers is added, and it is called again later.
    pub fn while_served<K: Kind>(
        &self,
        register: impl Fn(&ControllerOf<K>) -> Result<(), HandlerError> + Send + Sync + 'static,
    ) -> Registration {
        let resource = ResourceType::of::<K>();
        if self.core.context.options.offline {
            return self.assume_served::<K>(&resource, register);
        }
        let kind = OptionalKind::new(&self.core, resource.gvk(), Some(resource));
        self.core.context.caches.spawn(kind.follow::<K>(register))
    }

    /// [`while_served`](Self::while_served) for a kind that has no Rust type. It may come back with another scope.
    pub fn while_served_dynamic(
        &self,
        gvk: impl Borrow<GroupVersionKind>,
        register: impl Fn(&ControllerOf<DynamicObject>) -> Result<(), HandlerError> + Send + Sync + 'static,
    ) -> Registration {
        if self.core.context.options.offline {
            let guessed = ResourceType::new(ApiResource::from_gvk(gvk.borrow()), true);
            return self.assume_served::<DynamicObject>(&guessed, register);
        }
        let kind = OptionalKind::new(&self.core, gvk.borrow().clone(), None);
        self.core.context.caches.spawn(kind.follow::<DynamicObject>(register))
    }

    /// Registers an optional kind's handlers at once, as if it were served.
    fn assume_served<K: Resource<Scope: Family> + Object>(
        &self,
        resource: &ResourceType,
        register: impl Fn(&ControllerOf<K>) -> Result<(), HandlerError>,
    ) -> Registration {
        let controller = self.core.controller::<K>(resource);
        controller.shared.informer.request_watch();
        let outcome = guarded(|| register(&<K::Scope as Family>::controller::<K>(controller)));
        self.core.assumed_kinds.lock().push((resource.clone(), outcome.err().map(|error| error.to_string())));
        Registration::default()
    }
}

struct OptionalKind {
    core: Arc<Core>,
    gvk: GroupVersionKind,
    /// The kind as its Rust type defines it, if it has one.
    typed: Option<ResourceType>,
    /// Makes a preview wait until the handlers are registered, or the kind is known to be absent.
    undecided: Option<TaskTrackerToken>,
}

impl OptionalKind {
    fn new(core: &Arc<Core>, gvk: GroupVersionKind, typed: Option<ResourceType>) -> Self {
        let undecided = core.preview.as_ref().map(|notes| notes.undecided_kinds.token());
        Self { core: core.clone(), gvk, typed, undecided }
    }

    /// The task owns the watch and the handlers, so ending the task unregisters them.
    async fn follow<K: Resource<Scope: Family> + Object>(
        mut self,
        register: impl Fn(&ControllerOf<K>) -> Result<(), HandlerError>,
    ) {
        let timeouts = self.core.context.options.timeouts.clone();
        loop {
            let resource = self.arrival().await;
            let watched = self.core.watch::<K>(&resource);
            if let Err(error) = guarded(|| handler_transaction(|| register(&watched))) {
                announce(format_args!("cannot add the handlers of {resource}: {error} (retrying)"));
                drop(watched);
                sleep(timeouts.reconnect.max(FASTEST_POLL)).await;
                continue;
            }
            self.undecided = None;
            tracing::info!(%resource, "the kind is served, so its handlers run");
            let controller = &watched.hold.kind.controller;
            self.departure(&controller.informer).await;
            // The objects were deleted with their CRD. Let the handlers see those deletions first.
            drop(timeout(timeouts.shutdown, controller.idle()).await);
            watched.abandon();
            tracing::info!(%resource, "the kind is no longer served, so its handlers are disabled");
        }
    }

    async fn pause(&self) {
        sleep(self.core.context.options.timeouts.reconnect.clamp(FASTEST_POLL, POLL)).await;
    }

    async fn discover(&self) -> Result<Option<ResourceType>, ClientError> {
        match self.core.rediscover(&self.gvk).await {
            Err(error) if error.is_not_served() => Ok(None),
            found => found.map(Some),
        }
    }

    /// Waits until the kind is served. A run of failures is reported once.
    async fn arrival(&mut self) -> ResourceType {
        let mut has_complained = false;
        loop {
            let complaint = match (self.discover().await, &self.typed) {
                (Ok(Some(found)), Some(typed)) if found != *typed => Some(format!(
                    "the handlers for {typed} are disabled, because its CRD has another scope or plural than its Rust type"
                )),
                (Ok(Some(found)), _) => return found,
                (Ok(None), _) => {
                    self.undecided = None;
                    None
                }
                (Err(error), _) => Some(format!("{error} (retrying)")),
            };
            if let Some(complaint) = complaint.as_ref().filter(|_| !has_complained) {
                announce(format_args!("{complaint}"));
            }
            has_complained = complaint.is_some();
            self.pause().await;
        }
    }

    /// Waits until the kind is no longer served as `informer` knows it.
    async fn departure(&self, informer: &SharedInformer) {
        let mut health = informer.health.subscribe();
        let mut is_in_doubt = informer.is_unserved();
        loop {
            if !is_in_doubt && health.changed().await.is_err() {
                return;
            }
            is_in_doubt = match self.discover().await {
                // Discovery may still list a CRD that was just deleted.
                Ok(Some(found)) if found == informer.resource => informer.is_unserved(),
                Ok(_) => return,
                Err(_) => true,
            };
            self.pause().await;
        }
    }
}
