//! [`SharedInformer`]: one kind's store, with the tasks that keep it current. All readers and controllers of the kind
//! share it.
//!
//! The informer makes no request until somebody [requests its watch](SharedInformer::request_watch) and its factory has
//! started. Once stopped, it never runs again.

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

use super::{
    CacheContext, annotations::ControlAnnotations, list_watch::ListWatchHandle, namespaces::NamespaceTracker,
};
use crate::{
    CacheError, ClientError, Registration,
    cache::{
        Cause, Change, KindSettings, Listener, Partition, ReadTracker, ReflectorEvent, RequestCounter, Store,
        Trigger, wake_all,
    },
    support::{Guard, RequestSeriesOwner, announce, jittered, next_number},
};

/// How often unused decoded objects and idle key states are freed.
pub(crate) const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct SharedInformer {
    pub resource: ResourceType,
    pub representation: Representation,
    pub settings: KindSettings,
    pub store: Store,
    pub read_tracker: Arc<ReadTracker>,
    pub control_annotations: ControlAnnotations,
    pub context: Arc<CacheContext>,
    pub scope: NamespaceTracker,
    /// No other lock is taken under it.
    pub usage: Mutex<Usage>,
    rest: Rest,
    /// The current failure of each failing partition. Subscribers are also notified whenever a list is committed.
    pub health: watch::Sender<BTreeMap<Partition, ClientError>>,
    /// The informer's tasks hold the informer, so [`stop`](Self::stop) drops them to free it. `None` from then on.
    pub(super) running: Mutex<Option<InformerTasks>>,
    /// Notified after each watch event.
    pub(super) observed: Notify,
    /// When the first list last made progress.
    pub(super) progress: Mutex<Instant>,
    /// Whether some partition is failing because the server does not serve the kind.
    pub(super) unserved: AtomicBool,
    /// The label selector in kube's form, for apply. `None` unless it is the only thing that hides objects from the
    /// cache.
    pub only_selector: Option<kube::core::Selector>,

    stopped: AtomicBool,
}

#[derive(Default)]
pub(super) struct InformerTasks {
    pub reflectors: BTreeMap<Partition, ListWatchHandle>,
    /// Other registrations that end with the informer, by number. None is dropped under the lock.
    parts: BTreeMap<u64, Guard>,
}

/// Why a kind is in a factory. A later variant takes precedence over an earlier one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    /// The cache only saves list requests. Readiness ignores it.
    #[default]
    Optimization,
    /// The kind is watched for a while, and its CRD may be deleted meanwhile.
    Temporary,
    /// The program asked for the kind in the ordinary way, so it stays until the factory stops.
    Permanent,
}

/// How the program uses an informer. That decides how long it lives, and whether its failures make the process unready.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub purpose: Purpose,
    /// Whether the informer was added while its factory was already running.
    pub is_late: bool,
    /// Whether anybody has asked for the list and the watch.
    pub is_wanted: bool,
    /// Whether some reader needs the kind to be served.
    pub is_required: bool,
    /// Whether the handlers were removed together with the kind's CRD.
    pub is_abandoned: bool,
}

impl Usage {
    /// Whether it is no fault if the server does not serve the kind.
    pub fn is_optional(self) -> bool {
        self.is_abandoned || !self.is_required || self.purpose != Purpose::Permanent
    }

    /// Whether a process that was ready stays ready during this informer's first list.
    pub fn may_be_filling(self) -> bool {
        self.is_late && self.purpose != Purpose::Permanent
    }
}

impl SharedInformer {
    pub fn new(settings: KindSettings, purpose: Purpose, context: Arc<CacheContext>) -> Self {
        let (resource, representation) = (settings.resource.clone(), settings.representation);
        let store = Store::new(&settings.namespaces, settings.is_filtered(), settings.managed_fields);
        Self {
            scope: NamespaceTracker::new(store.partitions()),
            usage: Mutex::new(Usage { purpose, is_late: context.caches.is_running(), ..Usage::default() }),
            rest: context.reader.clone(),
            health: watch::Sender::default(),
            running: Mutex::new(Some(InformerTasks::default())),
            observed: Notify::new(),
            progress: Mutex::new(Instant::now()),
            read_tracker: Arc::default(),
            control_annotations: ControlAnnotations::default(),
            unserved: AtomicBool::new(false),
            only_selector: kube::core::Selector::try_from(&settings.labels).ok().filter(|_| {
                settings.is_filtered()
                    && settings.fields.selects_everything()
                    && representation == Representation::Whole
            }),

            stopped: AtomicBool::new(context.caches.is_cancelled()),
            resource,
            representation,
            settings,
            store,
            context,
        }
    }

    /// Lists and watches through `rest`, in place of the factory's connection.
    pub fn in_cluster(self, rest: &Rest) -> Self {
        Self { rest: rest.clone().with_timeout(self.context.options.timeouts.request), ..self }
    }

    /// Counts the requests about the kind only for as long as `owner` lives.
    pub fn counted_by(self, owner: &Arc<RequestSeriesOwner>) -> Self {
        let kind = Some((self.resource.clone(), Arc::downgrade(owner)));
        let observer = Arc::new(RequestCounter { metrics: self.context.metrics.clone(), kind });
        Self { rest: self.rest.with_request_observer(observer), ..self }
    }

    pub fn rest(&self) -> &Rest {
        &self.rest
    }

    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }

    pub fn is_wanted(&self) -> bool {
        self.usage().is_wanted
    }

    /// Asks for the list and the watch. They begin when the factory starts, or now if it has.
    pub fn request_watch(self: &Arc<Self>) {
        self.usage.lock().is_required = true;
        self.request_watch_if_served();
    }

    /// The same, for a reader that treats a kind that is not served as empty.
    pub fn request_watch_if_served(self: &Arc<Self>) {
        if std::mem::replace(&mut self.usage.lock().is_wanted, true) {
            return;
        }
        let read_tracker = self.read_tracker.clone();
        self.listen_if_served(move |change| wake_all(read_tracker.woken_by(change), &Trigger::current()));
        let informer = Arc::downgrade(self);
        self.context.metrics.sample_cache(&self.resource, move || {
            let informer = informer.upgrade().filter(|informer| !informer.is_stopped())?;
            let store = &informer.store;
            Some((store.len(), store.has_separate_namespaces().then(|| store.unreadable_count())))
        });
        if let Err(never @ CacheError::NoNamespaces(_)) = self.readiness() {
            announce(format_args!("{never}"));
        }
        self.start_reflectors();
        let tasks = &self.context.caches;
        self.bind_lifetime(tasks.spawn(self.clone().keep_sweeping()));
        if let Some(period) = self.settings.resync {
            self.bind_lifetime(tasks.spawn(self.clone().keep_resyncing(period)));
        }
    }

    /// Takes over `part`, so that it is unregistered when the informer stops. The result unregisters it sooner.
    pub fn bind_lifetime(self: &Arc<Self>, part: Registration) -> Registration {
        let part = part.guard();
        let mut running = self.running.lock();
        let Some(running) = &mut *running else { return Registration::default() };
        let number = next_number();
        running.parts.insert(number, part);
        let informer = Arc::downgrade(self);
        Registration::new(move || {
            let _dropped =
                informer.upgrade().and_then(|it| it.running.lock().as_mut()?.parts.remove(&number));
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
            sleep(jittered(period, Duration::MAX)).await;
            self.store.resync().await;
        }
    }

    pub(super) fn tell_reflector(&self, partition: &Partition, command: ReflectorEvent<'static>) {
        if let Some(task) = self.running.lock().as_ref().and_then(|running| running.reflectors.get(partition))
        {
            drop(task.commands.send(command));
        }
    }

    /// Runs every key that has read the cache, since any answer may now be another.
    pub fn wake_readers(&self) {
        wake_all(self.read_tracker.all(), &Cause::Filled(self.resource.clone()).into());
    }

    /// Calls `listener` for each cached object and each later change. A key that it enqueues gets the change as its
    /// cause.
    pub fn listen(self: &Arc<Self>, listener: impl Fn(&Change) + Send + Sync + 'static) -> Registration {
        self.usage.lock().is_required = true;
        self.listen_if_served(listener)
    }

    /// The same, for a reader that treats a kind that is not served as empty.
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
        // `stop` sets its flag before it closes the store, so either that call or this one drops the listener.
        if self.is_stopped() {
            self.store.close();
        }
        self.request_watch_if_served();
        Registration::new(move || {
            if let Some((informer, listener)) = informer.upgrade().zip(handle.upgrade()) {
                informer.store.remove_listener(&listener);
            }
        })
    }

    /// Like [`listen`](Self::listen), but only from when the workers start. So a standby replica queues no keys, and
    /// takes over as if it had just started.
    pub fn listen_once_working(
        self: &Arc<Self>,
        listener: impl Fn(&Change) + Send + Sync + 'static,
    ) -> Registration {
        self.request_watch();
        let informer = self.clone();
        self.bind_lifetime(self.context.working.register(move || informer.listen(listener)))
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    /// Ends the tasks, and drops the listeners and indexers. The objects go with the last handle.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        let running = self.running.lock().take();
        drop(running);

        self.store.close();
        self.health.send_modify(|_| {});
    }
}
