//! [`SharedController`], the untyped controller of one kind: how handlers join its chain, and how keys get into its
//! queue.
//!
//! A *wake* is a request to run a key. A wake of a running key is kept until that run ends. Only then can the
//! controller tell whether it was the *echo* of the run's own write, or somebody else's change.

use std::{
    collections::HashSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use remuda_rest::Key;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::{
    ControllerContext, Departed, KeyGate, KeyState,
    chain::ChainedHandler,
    keys::{Keys, Wake},
};
use crate::{
    Handler, HandlerError, Object, Registration,
    cache::{
        Cause, Change, Departure, Entry, KeyRunner, Origin, SharedInformer, Trigger, Wakeup, is_enqueue_local,
    },
    run::TestClock,
    support::{Guard, Queue, guarded_async, report_key, resource_label},
};

pub(crate) struct SharedController {
    /// A unique id, by which features keep this controller's keys apart from other controllers' keys.
    pub number: u64,
    pub informer: Arc<SharedInformer>,
    /// The context of the factory that runs the keys.
    pub context: Arc<ControllerContext>,
    /// Set if the informer belongs to another factory.
    pub secondary: Option<Secondary>,
    /// Counts the workers. It closes when the controller stops.
    pub workers: TaskTracker,
    /// The workers of the kind's earlier controllers, whose keys may still be running.
    pub predecessors: Vec<TaskTracker>,
    /// Made when first needed, so that a kind that is only written to has no queue metrics.
    pub queue: OnceLock<Queue<Key>>,
    /// The handlers, in order. `None` until the first one is added, which starts the workers.
    pub links: Mutex<Option<Arc<[Arc<ChainedHandler>]>>>,
    /// This lock is taken after the store's writer lock, and before the queue's lock.
    pub keys: Mutex<Keys>,
    /// The keys that wait for their namespace to be readable.
    pub parked: Mutex<HashSet<Key>>,
}

/// What makes a controller *secondary*: a second controller on a kind's informer, whose keys another factory runs.
///
/// It shares the watch and the cache with the kind's own controller, and has its own queue, handlers and workers. So however
/// slow its handlers are, they hold up no other controller of the kind.
pub(crate) struct Secondary {
    /// The context of the factory that owns the informer.
    pub home: Arc<ControllerContext>,
    /// Makes a handler's name unique to this controller, so that it has its own finalizer and its own set of children.
    pub rename: Box<dyn Fn(&str) -> String + Send + Sync>,
    /// What the controller has added to the informer, which outlives the controller. None is dropped under the lock.
    pub parts: Mutex<Vec<Guard>>,
}

impl Secondary {
    fn detach(&self) {
        let _parts = std::mem::take(&mut *self.parts.lock());
    }
}

impl KeyRunner for SharedController {
    fn wake(self: Arc<Self>, key: Key, trigger: &Trigger) {
        SharedController::wake(&self, key, trigger);
    }

    fn wake_from_outside(&self, key: Key, trigger: Trigger) {
        self.take_wake(key, Wake { trigger, lineage: None });
    }

    fn cached(&self, key: &Key) -> Option<Arc<Entry>> {
        self.informer.store.get(key)
    }

    fn has_left(&self, namespace: &str) -> bool {
        self.informer.has_left(namespace)
    }

    fn test_clock(&self) -> Option<TestClock> {
        self.informer.context.options.clock.clone()
    }

    fn run_in_background(self: Arc<Self>, key: Key, work: BoxFuture<'static, ()>) {
        let context = self.context.clone();
        context.background_runs.fetch_add(1, Ordering::Relaxed);
        context.workers.spawn_from_task(async move {
            if guarded_async(|| work.map(Ok::<_, HandlerError>)).await.is_err() {
                report_key!(
                    ERROR,
                    self.informer.resource,
                    key,
                    "a handler's work in the background panicked"
                );
            }
            self.enqueue(Some(key));
            self.context.background_runs.fetch_sub(1, Ordering::Relaxed);
        });
    }
}

impl SharedController {
    pub fn new(informer: Arc<SharedInformer>, context: Arc<ControllerContext>) -> Self {
        static CONTROLLERS: AtomicU64 = AtomicU64::new(0);
        Self {
            number: CONTROLLERS.fetch_add(1, Ordering::Relaxed),
            informer,
            context,
            secondary: None,
            workers: TaskTracker::new(),
            predecessors: Vec::new(),
            queue: OnceLock::new(),
            links: Mutex::default(),
            keys: Mutex::default(),
            parked: Mutex::default(),
        }
    }

    /// Takes over `part`, so that it is unregistered when the controller stops. The result unregisters it sooner.
    fn bind_lifetime(&self, part: Registration) -> Registration {
        let part = self.informer.bind_lifetime(part);
        if let Some(secondary) = &self.secondary {
            secondary.parts.lock().push(part.clone().guard());
            // The factory stops before its secondary controllers do, so either this call or `stop` drops the part.
            if self.is_stopped() {
                secondary.detach();
            }
        }
        part
    }

    fn is_stopped(&self) -> bool {
        self.informer.is_stopped() || self.secondary.is_some() && self.context.caches.is_cancelled()
    }

    pub fn queue(&self) -> &Queue<Key> {
        let SharedInformer { resource, settings, .. } = &*self.informer;
        self.queue.get_or_init(|| {
            let prefix = if self.secondary.is_some() { "parents/" } else { "" };
            let name = format!("{prefix}{}", resource_label(resource));
            Queue::metered(&name, settings.backoff.clone(), &self.context.metrics)
        })
    }

    pub fn register<K: Object>(self: &Arc<Self>, name: &str, handler: Handler<K>) -> Registration {
        let metrics = self.context.metrics.handler(&self.informer.resource, name);
        let controller = self.clone();
        let link = Arc::new(ChainedHandler::new(name, handler, metrics));
        Registration::staged(move || controller.append(link))
    }

    fn append(self: Arc<Self>, link: Arc<ChainedHandler>) -> Registration {
        if self.is_stopped() {
            return Registration::default();
        }
        // The queue exists before the first worker does, so that `stop` always finds it and wakes the workers.
        self.queue();
        link.control.iter().for_each(|annotation| self.informer.control_annotations.add(annotation));
        let handle = Arc::downgrade(&link);
        let joined =
            link.hooks.as_ref().map(|hooks| self.bind_lifetime(hooks.joined(&self))).unwrap_or_default();
        let earlier = {
            let mut links = self.links.lock();
            let mut longer: Vec<_> =
                links.iter().flat_map(|links| links.iter().cloned()).chain([link]).collect();
            longer.sort_by_key(|link| (!link.reports_pause(), link.gives_receipt()));
            links.replace(longer.into())
        };
        // `stop` marks the controller as stopped before it drops the handlers, so either that call or this one drops
        // the new handler.
        if self.is_stopped() {
            self.stop();
        }
        match earlier {
            Some(_) => self.wake_everything(),
            None => {
                let controller = Arc::downgrade(&self);
                let listener = self.informer.listen_once_working(move |change| {
                    controller.upgrade().into_iter().for_each(|controller| controller.changed(change))
                });
                let controller = self.clone();
                let workers = self.context.working.register(move || controller.spawn_workers());
                self.bind_lifetime(listener.and(workers));
            }
        }
        let controller = Arc::downgrade(&self);
        Registration::new(move || {
            joined.unregister();
            if let Some((controller, link)) = controller.upgrade().zip(handle.upgrade()) {
                // `link` outlives the lock, so the handler is not dropped under it.
                let mut links = controller.links.lock();
                *links = links
                    .as_ref()
                    .map(|links| links.iter().filter(|other| !Arc::ptr_eq(other, &link)).cloned().collect());
            }
        })
    }

    pub fn has_handlers(&self) -> bool {
        self.links.lock().as_ref().is_some_and(|links| !links.is_empty())
    }

    fn changed(self: &Arc<Self>, change: &Change) {
        let Some(entry) = change.latest().filter(|_| change.origin != Origin::LeftScope) else { return };
        if self.context.gate.get().is_some_and(|gate| gate.diverts_change(self, change)) {
            return;
        }
        if change.new.is_none() {
            let how = (!self.informer.store.is_filtered()).then_some(Departure::Deleted);
            let mut keys = self.keys.lock();
            // Reset the backoff under the lock, so that a run that is failing right now cannot count its failure
            // afterwards.
            self.queue().forget(entry.key());
            let state = keys.entry(entry.key().clone()).or_default();
            state.departed = Some(Departed { last: entry.clone(), how });
            state.limiter.wake(None);
        }
        let SharedInformer { settings, control_annotations, .. } = &*self.informer;
        if settings
            .filter
            .as_ref()
            .is_none_or(|filter| filter.passes(change) || control_annotations.differ_in(change))
        {
            self.wake(entry.key().clone(), &Trigger::current());
        }
    }

    pub fn wake(self: &Arc<Self>, key: Key, trigger: &Trigger) {
        let is_diverted =
            || self.context.gate.get().is_some_and(|gate| gate.diverts_wake(self, &key, &trigger.cause));
        if self.is_outside_scope(&key, &trigger.cause) || is_diverted() {
            return;
        }
        if trigger.cause == Cause::Backlog {
            return self.queue().add_to_backlog(key);
        }
        let wakeup = || Wakeup {
            controller: Arc::<Self>::downgrade(self),
            key: key.clone(),
            trigger: trigger.clone(),
        };
        let author = self.informer.context.writes.author_of(trigger, wakeup);
        if let Some(author) = author.as_ref().filter(|author| author.history.is_long_failure()) {
            author.on_recovery(wakeup());
        }
        let lineage = author.map(|author| author.history.lineage.next_lap());
        self.take_wake(key, Wake { trigger: trigger.clone(), lineage });
    }

    fn take_wake(&self, key: Key, wake: Wake) {
        // After a stop, nothing would run the key or free its state.
        if self.informer.is_stopped() {
            return;
        }
        let mut keys = self.keys.lock();
        let state = keys.entry(key.clone()).or_default();
        if let Some(wake) = state.defer(wake) {
            state.limiter.wake(wake.lineage);
            // The state keeps only its first cause, and none while the key is failing or slowed down.
            if let Some(observer) = self.context.observer.get()
                && (state.causes().next().is_some() || state.limiter.is_troubled())
            {
                observer.note_cause(self.number, &key, &wake.trigger.cause, false);
            }
            self.schedule_woken(state, key, &wake.trigger);
        }
    }

    /// Queues a key that was woken: at once, unless it is in a loop. A failing key in a loop waits for its retry,
    /// if one is coming.
    pub(super) fn schedule_woken(&self, state: &mut KeyState, key: Key, trigger: &Trigger) {
        if let Some(warning) = state.limiter.loop_warning() {
            report_key!(WARN, self.informer.resource, key, "{warning}");
        }
        match state.limiter.loop_delay() {
            Some(_) if state.awaits_retry => {}
            delay => self.schedule(state, key, trigger, delay.unwrap_or_default()),
        }
    }

    /// Queues the key after `delay`. A key that an object's change woke waits longer if it writes too often.
    pub fn schedule(&self, state: &mut KeyState, key: Key, trigger: &Trigger, delay: Duration) {
        let delay =
            delay.max(trigger.revision.map_or(Duration::ZERO, |_| state.limiter.write_delay(Instant::now())));
        state.expect(&trigger.cause, delay);
        self.queue().add_after(key, delay);
    }

    /// Whether this process may run the key.
    pub fn owns(&self, key: &Key) -> bool {
        self.context.gate.get().is_none_or(|gate| gate.owns(key))
    }

    /// The gate, if an `enqueue` of `key` that is made now must go to another replica. `None` stands for every key.
    fn gate_to_forward(&self, key: Option<&Key>) -> Option<&Arc<dyn KeyGate>> {
        let gate = self.context.gate.get().filter(|gate| key.is_none_or(|key| !gate.owns(key)))?;
        // Before the workers start, every key is still going to be queued.
        (self.context.working.is_open() && is_enqueue_local()).then_some(gate)
    }

    /// Queues a key, or with `None` all keys, on whichever replica owns it.
    pub fn enqueue(self: &Arc<Self>, key: Option<Key>) {
        if let Some(gate) = self.gate_to_forward(key.as_ref()) {
            gate.forward_enqueue(self, key.as_ref());
        }
        match key {
            Some(key) => self.wake(key, &Trigger::current()),
            None => self.wake_everything(),
        }
    }

    /// The name of the handler that removes `finalizer`.
    pub fn owner_of(&self, finalizer: &str) -> Option<Arc<str>> {
        let links = self.links.lock().clone()?;
        let owner =
            links.iter().find(|link| link.hooks.as_ref().is_some_and(|hooks| hooks.owns(finalizer)))?;
        Some(owner.name.clone())
    }

    pub fn wake_after(&self, key: Key, delay: Duration) {
        if self.informer.is_stopped() {
            return;
        }
        let forwards_timer = self.gate_to_forward(Some(&key)).is_some();
        let mut keys = self.keys.lock();
        let state = keys.entry(key.clone()).or_default();
        state.forwards_timer |= forwards_timer;
        self.schedule(state, key, &Cause::Enqueued.into(), delay);
    }

    pub fn wake_everything(&self) {
        self.informer.request_watch();
        // Before the workers start, every key is still going to be queued.
        if !self.informer.context.working.is_open() {
            return;
        }
        for entry in self.informer.store.all().iter().filter(|entry| self.owns(entry.key())) {
            self.queue().add_to_backlog(entry.key().clone());
        }
    }

    /// The keys that are running, each with its kind.
    pub fn running(&self) -> Vec<String> {
        let keys = self.keys.lock();
        let running = keys.iter().filter(|(_, state)| state.wakes.is_some());
        running.map(|(key, _)| format!("{} {key}", self.informer.resource.api().kind)).collect()
    }

    /// Stops the informer, which owns the controller's tasks, and drops the handlers, which often hold their own
    /// controller. Keys that are running finish. A secondary controller leaves the informer running.
    pub fn stop(&self) {
        match &self.secondary {
            Some(secondary) => secondary.detach(),
            None => self.informer.stop(),
        }
        self.workers.close();
        let _links = self.links.lock().replace(Arc::new([]));
        self.queue.get().into_iter().for_each(Queue::shut_down);
        let _keys = std::mem::take(&mut *self.keys.lock());
        let _parked = std::mem::take(&mut *self.parked.lock());
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use k8s_openapi::api::core::v1::ConfigMap;
    use remuda_rest::ResourceType;

    use crate::{Handler, SharedControllerFactory};

    #[tokio::test]
    async fn a_worker_that_first_asks_for_a_key_after_the_stop_does_not_wait() {
        let factory = SharedControllerFactory::builder().offline();
        let controller = factory.core.controller::<ConfigMap>(&ResourceType::of::<ConfigMap>()).shared;
        controller.register("idle", Handler::<ConfigMap>::new(async |_, _| Ok(None)));
        controller.stop();
        assert!(matches!(controller.queue().next().now_or_never(), Some(None)));
    }
}
