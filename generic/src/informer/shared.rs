//! One kind's store, with the tasks that keep it current. Typed readers and controllers all share it.
//!
//! It makes no request until it is wanted and its factory has started. Once stopped it never runs again.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use remuda_rest::{__private::RestInternals, Representation, ResourceType, Rest};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::{Standing, reflector::ReflectorHandle, scope::Scope};
use crate::{
    CacheError, ClientError, Registration,
    context::Context,
    metrics::RequestSeriesOwner,
    options::{KindSettings, NamespaceScope},
    registration::Guard,
    run::{Cause, Dependents, Requests, Trigger},
    store::{Change, Listener, Source, Store},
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
    pub scope: Scope,
    pub standing: Standing,
    rest: Rest,
    /// The present failure of each source that has one. It is also sent to whenever a list is committed.
    pub health: watch::Sender<BTreeMap<Source, ClientError>>,
    /// Its tasks hold the informer, so this is what [`stop`](Self::stop) drops to free it. `None` from then on.
    pub(super) running: Mutex<Option<Running>>,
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
    optional: AtomicBool,
    stopped: AtomicBool,
}

#[derive(Default)]
pub(super) struct Running {
    pub reflectors: BTreeMap<Source, ReflectorHandle>,
    /// What else ends with the informer, by number. None is dropped under the lock.
    parts: BTreeMap<u64, Guard>,
    parts_added: u64,
}

impl SharedInformer {
    pub fn new(
        resource: ResourceType,
        representation: Representation,
        settings: KindSettings,
        context: Arc<Context>,
    ) -> Self {
        let store = match &settings.namespaces {
            NamespaceScope::All => Store::new(None, settings.is_filtered()),
            NamespaceScope::Fixed(namespaces) => Store::new(Some(namespaces), settings.is_filtered()),
            NamespaceScope::Listed(_) | NamespaceScope::Labelled(_) => {
                Store::changing(settings.is_filtered())
            }
        };
        let store = store.showing_managed_fields(settings.managed_fields);
        Self {
            scope: Scope::new(store.sources()),
            standing: Standing::kept(),
            rest: context.reader.clone(),
            health: watch::Sender::default(),
            running: Mutex::new(Some(Running::default())),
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
            optional: AtomicBool::new(false),
            stopped: AtomicBool::new(context.caches.is_cancelled()),
            resource,
            representation,
            settings,
            store,
            context,
        }
    }

    pub fn with_standing(self, standing: Standing) -> Self {
        Self { standing, ..self }
    }

    /// Lists and watches through `rest`, in place of the factory's connection.
    pub fn in_cluster(self, rest: &Rest) -> Self {
        Self { rest: rest.clone().with_timeout(self.context.options.timeouts.request), ..self }
    }

    /// Counts the requests about the kind only for as long as `owner` lives.
    pub fn counted_by(self, owner: &Arc<RequestSeriesOwner>) -> Self {
        let kind = Some((self.resource.clone(), Arc::downgrade(owner)));
        let observer = Arc::new(Requests { metrics: self.context.metrics.clone(), kind });
        Self { rest: self.rest.with_request_observer(observer), ..self }
    }

    pub fn rest(&self) -> &Rest {
        &self.rest
    }

    pub(super) fn query(&self, source: &Source) -> Query {
        Query {
            resource: self.resource.clone(),
            namespace: source.namespace().map(str::to_owned),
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
        let metrics = &self.context.metrics;
        metrics.sample_cache(&self.resource, self.sampler(Store::len));
        if self.store.is_split() {
            metrics.sample_unreadable(&self.resource, self.sampler(Store::unreadable_count));
        }
        if let Err(never @ CacheError::NoNamespaces(_)) = self.readiness() {
            crate::report::announce(format_args!("{never}"));
        }
        self.start_reflectors();
        let tasks = &self.context.caches;
        self.own(tasks.spawn(self.clone().keep_sweeping()));
        if let Some(period) = self.settings.resync {
            self.own(tasks.spawn(self.clone().keep_resyncing(period)));
        }
    }

    fn sampler(self: &Arc<Self>, read: fn(&Store) -> usize) -> impl Fn() -> Option<usize> + Send + use<> {
        let informer = Arc::downgrade(self);
        move || {
            informer.upgrade().filter(|informer| !informer.is_stopped()).map(|informer| read(&informer.store))
        }
    }

    /// Has `part` unregistered when the informer stops, or sooner through what this returns.
    pub fn own(self: &Arc<Self>, part: Registration) -> Registration {
        let part = part.guard();
        let mut running = self.running.lock();
        let Some(running) = &mut *running else { return Registration::default() };
        running.parts_added += 1;
        let number = running.parts_added;
        running.parts.insert(number, part);
        let informer = Arc::downgrade(self);
        Registration::new(move || {
            let _dropped = informer
                .upgrade()
                .and_then(|informer| informer.running.lock().as_mut()?.parts.remove(&number));
        })
    }

    async fn keep_sweeping(self: Arc<Self>) {
        loop {
            sleep(SWEEP_EVERY).await;
            self.store.sweep();
        }
    }

    async fn keep_resyncing(self: Arc<Self>, period: Duration) {
        loop {
            sleep(period).await;
            self.store.resync().await;
        }
    }

    pub(super) fn request_list(&self, source: &Source) {
        if let Some(reflector) =
            self.running.lock().as_ref().and_then(|running| running.reflectors.get(source))
        {
            reflector.request_list();
        }
    }

    /// Runs every key that has read the cache, since any answer may now be another.
    pub fn wake_readers(&self) {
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
        let informer = Arc::downgrade(self);
        let handle = Arc::downgrade(&listener);
        self.store.listen(listener);
        // `stop` sets the flag before it closes the store, so one of the two drops the listener.
        if self.is_stopped() {
            self.store.close();
        }
        self.want_if_served();
        Registration::new(move || {
            if let Some((informer, listener)) = informer.upgrade().zip(handle.upgrade()) {
                informer.store.remove_listener(&listener);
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
        self.own(self.context.working.register(move || informer.listen(listener)))
    }

    /// From now on it is no fault if the server does not serve the kind.
    pub fn make_optional(&self) {
        self.optional.store(true, Ordering::Release);
    }

    /// Whether nobody misses the kind if the server does not serve it.
    pub(super) fn is_optional(&self) -> bool {
        self.optional.load(Ordering::Acquire)
            || !self.required.load(Ordering::Acquire)
            || !self.standing.is_kept()
    }

    /// Whether the cache fails only for want of a kind that nobody misses.
    pub fn is_optional_and_absent(&self) -> bool {
        self.is_optional() && self.is_unserved()
    }

    /// Notes or clears the failure of a source, and tells whether it had one. One that has left can have none.
    pub(super) fn set_problem(&self, source: &Source, problem: Option<ClientError>) -> bool {
        let mut failed = false;
        self.health.send_if_modified(|problems| {
            let problem = problem.filter(|_| self.store.has_source(source));
            let failing = problem.is_some();
            failed = problems.remove(source).is_some();
            problems.extend(problem.map(|problem| (source.clone(), problem)));
            self.unserved.store(problems.values().any(ClientError::is_not_served), Ordering::Release);
            failed || failing
        });
        failed
    }

    pub fn is_unserved(&self) -> bool {
        self.unserved.load(Ordering::Acquire)
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    /// Ends the tasks, and drops the listeners and indexers. The objects go with the last handle.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        let running = self.running.lock().take();
        drop(running);
        self.standing.workers.close();
        self.store.close();
        self.health.send_modify(|_| {});
    }

    /// One that holds objects of a kind that is no longer served has probably missed their end.
    pub(super) fn is_doubtful(&self) -> bool {
        self.is_unserved() && self.store.len() > 0
    }

    /// Whether reads of all namespaces can be answered. A filled cache answers through an outage, with the last that it knew.
    pub fn readable(&self) -> Result<(), CacheError> {
        match self.store.is_filled() && !self.is_stopped() && !self.is_doubtful() {
            true => Ok(()),
            false => self.wholly_ready(),
        }
    }

    /// Whether the cache is filled and watching, as far as its process is to answer for that.
    pub fn readiness(&self) -> Result<(), CacheError> {
        match self.store.is_changing() && !self.is_stopped() {
            true => self.changing_readiness(),
            false => self.wholly_ready(),
        }
    }

    /// Whether the cache is filled and watching in each of its namespaces.
    pub(super) fn wholly_ready(&self) -> Result<(), CacheError> {
        let resource = self.resource.clone();
        if self.is_stopped() {
            return Err(CacheError::Stopped(resource));
        }
        if !self.store.knows_its_sources() {
            self.scope_readiness()?;
        }
        if !self.store.is_changing() && self.store.source_count() == 0 {
            return Err(CacheError::NoNamespaces(resource));
        }
        if let Some(cause) = self.health.borrow().values().next() {
            return Err(CacheError::Failing { resource, cause: cause.clone() });
        }
        if self.store.is_filled() { Ok(()) } else { Err(self.not_filled()) }
    }

    pub(super) fn not_filled(&self) -> CacheError {
        CacheError::NotFilled { resource: self.resource.clone(), started: self.context.caches.is_running() }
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
            let is_ready = || informer.readiness().is_ok() && informer.scope.is_settled();
            informer.is_stopped() || informer.is_optional_and_absent() || is_ready()
        })
        .await;
    }
}
