//! One kind's store, with the tasks that keep it current. Typed readers and controllers all share it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use remuda_rest::{Representation, ResourceType, Rest};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::reflector::Reflector;
use crate::{
    CacheError, ClientError, Registration,
    context::Context,
    options::KindSettings,
    run::{Cause, Dependents, Trigger},
    store::{Change, Listener, Store},
    wire::Query,
};

/// How often objects that nobody reads any more are let go.
pub(crate) const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct SharedInformer {
    pub resource: ResourceType,
    pub representation: Representation,
    pub settings: KindSettings,
    pub store: Store,
    pub dependents: Arc<Dependents>,
    pub context: Arc<Context>,
    /// The present failure of each source. It is also sent to whenever a list is committed.
    pub(super) health: watch::Sender<Vec<Option<ClientError>>>,
    pub(super) relist: Vec<Notify>,
    /// Notified after each watch event.
    pub(super) observed: Notify,
    /// When the first list last moved.
    pub(super) progress: Mutex<Instant>,
    /// Whether some source's failure is that the kind is not served.
    pub(super) unserved: AtomicBool,
    /// The label selector as apply reads it, if nothing else hides an object.
    pub only_selector: Option<kube::core::Selector>,
    wanted: AtomicBool,
    /// Somebody cannot do without the kind.
    required: AtomicBool,
    may_be_absent: AtomicBool,
    stopped: AtomicBool,
}

impl SharedInformer {
    pub fn new(
        resource: ResourceType,
        representation: Representation,
        settings: KindSettings,
        context: Arc<Context>,
    ) -> Self {
        let store = Store::new(settings.namespaces.clone(), settings.is_filtered());
        Self {
            health: watch::Sender::new(vec![None; store.sources()]),
            relist: (0..store.sources()).map(|_| Notify::new()).collect(),
            observed: Notify::new(),
            progress: Mutex::new(Instant::now()),
            dependents: Arc::default(),
            unserved: AtomicBool::new(false),
            only_selector: kube::core::Selector::try_from(&settings.labels).ok().filter(|_| {
                settings.is_filtered()
                    && settings.fields.selects_everything()
                    && representation == Representation::Whole
            }),
            wanted: AtomicBool::new(false),
            required: AtomicBool::new(false),
            may_be_absent: AtomicBool::new(false),
            stopped: AtomicBool::new(context.caches.is_cancelled()),
            resource,
            representation,
            settings,
            store,
            context,
        }
    }

    pub fn rest(&self) -> &Rest {
        &self.context.reader
    }

    pub(super) fn query(&self, source: usize) -> Query {
        Query {
            resource: self.resource.clone(),
            namespace: self.store.namespace_of(source).map(str::to_owned),
            labels: self.settings.labels.clone(),
            fields: self.settings.fields.clone(),
            representation: self.representation,
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.load(Ordering::Acquire)
    }

    /// Asks for the list and the watch. They begin when the factory starts, or now if it has.
    pub fn want(self: &Arc<Self>) {
        self.required.store(true, Ordering::Release);
        self.want_if_served();
    }

    /// The same, for a reader to whom a kind that is not served is an empty one.
    pub fn want_if_served(self: &Arc<Self>) {
        if self.wanted.swap(true, Ordering::AcqRel) {
            return;
        }
        let dependents = self.dependents.clone();
        self.listen_if_served(move |change| {
            crate::run::wake_all(dependents.woken_by(change), &Trigger::current())
        });
        let informer = Arc::downgrade(self);
        self.context.metrics.sample_cache(&self.resource, move || Some(informer.upgrade()?.store.len()));
        if let Err(never @ CacheError::NoNamespaces(_)) = self.readiness() {
            crate::report::announce(format_args!("{never}"));
        }
        let tasks = &self.context.caches;
        for source in 0..self.store.sources() {
            tasks.spawn(Reflector::new(self.clone(), source).run());
        }
        tasks.spawn(self.clone().repeat(SWEEP_EVERY, Store::sweep));
        if let Some(period) = self.settings.resync {
            tasks.spawn(self.clone().repeat(period, Store::resync));
        }
    }

    async fn repeat(self: Arc<Self>, period: Duration, chore: fn(&Store)) {
        loop {
            sleep(period).await;
            chore(&self.store);
        }
    }

    pub(super) fn announce_filled(&self) {
        crate::run::wake_all(self.dependents.all(), &Cause::Filled(self.resource.clone()).into());
    }

    /// Calls `listener` for each cached object and each later change. What it enqueues has the change as its cause.
    pub fn listen(self: &Arc<Self>, listener: impl Fn(&Change) + Send + Sync + 'static) -> Registration {
        self.required.store(true, Ordering::Release);
        self.listen_if_served(listener)
    }

    /// The same, for a reader to whom a kind that is not served is an empty one.
    pub fn listen_if_served(
        self: &Arc<Self>,
        listener: impl Fn(&Change) + Send + Sync + 'static,
    ) -> Registration {
        if self.is_stopped() {
            return Registration::default();
        }
        let resource = self.resource.clone();
        let listener: Listener =
            Arc::new(move |change| Trigger::of(&resource, change).during(|| listener(change)));
        let (informer, handle) = (Arc::downgrade(self), Arc::downgrade(&listener));
        self.store.listen(listener);
        self.want_if_served();
        Registration::new(move || {
            if let Some((informer, listener)) = informer.upgrade().zip(handle.upgrade()) {
                informer.store.keep_listeners(|other| !Arc::ptr_eq(other, &listener));
            }
        })
    }

    /// Like [`listen`](Self::listen), from when the workers start. So a standby piles up no keys, and takes over as
    /// if it had just started.
    pub fn listen_at_work(
        self: &Arc<Self>,
        listener: impl Fn(&Change) + Send + Sync + 'static,
    ) -> Registration {
        self.want();
        let informer = self.clone();
        self.context.working.register(move || informer.listen(listener))
    }

    /// From now on it is no fault if the server does not serve the kind.
    pub fn excuse_absence(&self) {
        self.may_be_absent.store(true, Ordering::Release);
    }

    /// Whether the cache fails only for want of a kind that nobody misses.
    pub fn is_excused(&self) -> bool {
        let may_be_absent =
            self.may_be_absent.load(Ordering::Acquire) || !self.required.load(Ordering::Acquire);
        may_be_absent && self.is_unserved()
    }

    pub fn is_unserved(&self) -> bool {
        self.unserved.load(Ordering::Acquire)
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        self.store.close();
        self.health.send_modify(|_| {});
    }

    /// Whether reads can be answered. A filled cache answers through an outage, with the last that it knew.
    /// One that holds objects of a kind that is no longer served has probably missed their end.
    pub fn readable(&self) -> Result<(), CacheError> {
        let doubtful = self.unserved.load(Ordering::Acquire) && self.store.len() > 0;
        if self.store.is_filled() && !self.is_stopped() && !doubtful { Ok(()) } else { self.readiness() }
    }

    /// Whether the cache is filled and watching.
    pub fn readiness(&self) -> Result<(), CacheError> {
        let resource = self.resource.clone();
        if self.is_stopped() {
            return Err(CacheError::Stopped(resource));
        }
        if self.store.sources() == 0 {
            return Err(CacheError::NoNamespaces(resource));
        }
        if let Some(cause) = self.health.borrow().iter().flatten().next() {
            return Err(CacheError::Failing { resource, cause: cause.clone() });
        }
        match self.store.is_filled() {
            true => Ok(()),
            false => Err(CacheError::NotFilled { resource, started: self.context.caches.is_running() }),
        }
    }

    /// How long the first list has stood still.
    pub fn stalled_for(&self) -> Duration {
        self.progress.lock().elapsed()
    }

    /// Waits until `reached` holds. It is asked again after each list, failure and recovery.
    pub async fn wait_until(&self, reached: impl Fn(&Self) -> bool) {
        let mut health = self.health.subscribe();
        while !reached(self) && health.changed().await.is_ok() {}
    }

    /// Waits until the cache is filled and watching, or has stopped.
    pub async fn settled(&self) {
        self.wait_until(|informer| {
            informer.is_stopped() || informer.is_excused() || informer.readiness().is_ok()
        })
        .await;
    }
}
