//! Starts and stops an informer's list-and-watch tasks as namespaces enter and leave its *scope*, the set that it watches.
//!
//! Each namespace is a [`Partition`] of the store with its own task, and is readable once that task has listed it. The
//! shared list of namespaces changes first, and each informer follows a moment later. So code that must agree with
//! another cache asks the list, and not the store.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{SharedInformer, list_watch::ListWatch, namespace_watch::NamespaceWatch};
use crate::{
    CacheError, Namespaces, Registration,
    cache::{Cause, NamespaceScope, Origin, Partition, Run, wake_all},
    support::announce,
};

/// First lists that keep making progress are awaited for at most this many times
/// [`Timeouts::startup`](crate::Timeouts::startup).
pub(crate) const LONGEST_START: u32 = 12;

/// Whether a cache can answer for a namespace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NamespaceState {
    Readable,
    /// It is in the scope, but not listed yet, or forbidden.
    Unreadable,
    Outside,
}

/// How an informer tells a controller about its namespaces. No method may run a user's code.
pub(crate) trait NamespaceObserver: Send + Sync {
    /// The namespace has left the scope. It cannot enter again until this call returns.
    fn left(&self, namespace: &str);

    /// The namespace has become readable.
    fn filled(&self, namespace: &str);
}

#[derive(Default)]
pub(crate) struct NamespaceTracker {
    /// The list of namespaces that the informer follows. It is set when the informer starts.
    list: OnceLock<Namespaces>,
    /// Where the list comes from, if a selector makes it.
    watch: OnceLock<Weak<NamespaceWatch>>,
    /// The partitions whose first list is still under way, and has neither failed nor stalled.
    loading: Mutex<BTreeSet<Partition>>,
    /// Whether `loading` has ever been empty, after which handlers may start.
    is_open: AtomicBool,
    /// The kind's own controller, and any secondary controllers.
    observers: Mutex<Vec<Weak<dyn NamespaceObserver>>>,
}

impl NamespaceTracker {
    pub(super) fn new(loading: Vec<Partition>) -> Self {
        Self { loading: Mutex::new(loading.into_iter().collect()), ..Self::default() }
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Acquire)
    }

    pub fn is_loading(&self, partition: &Partition) -> bool {
        self.loading.lock().contains(partition)
    }

    pub(super) fn is_settled(&self) -> bool {
        self.loading.lock().is_empty()
    }

    /// Tells `observer` of every change for as long as it lives.
    pub fn observe(&self, observer: Weak<dyn NamespaceObserver>) {
        let mut observers = self.observers.lock();
        observers.retain(|other| other.strong_count() > 0);
        observers.push(observer);
    }

    fn observers(&self) -> Vec<Arc<dyn NamespaceObserver>> {
        self.observers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn watch(&self) -> Option<Arc<NamespaceWatch>> {
        self.watch.get()?.upgrade()
    }
}

impl SharedInformer {
    /// Starts a reflector for each namespace, now and whenever one enters.
    pub(super) fn start_reflectors(self: &Arc<Self>) {
        let list = match &self.settings.namespaces {
            NamespaceScope::All | NamespaceScope::Fixed(_) => {
                // The lock is held while the tasks start, so that each is there for `stop` to end.
                if let Some(running) = &mut *self.running.lock() {
                    let partitions = self.store.partitions().into_iter();
                    running.reflectors.extend(partitions.map(|partition| ListWatch::spawn(self, partition)));
                }
                return;
            }
            NamespaceScope::Listed(list) => list.clone(),
            NamespaceScope::Labelled(selector) => {
                let watch = NamespaceWatch::of(&self.context);
                let list = watch.select(selector);
                self.scope.watch.get_or_init(|| Arc::downgrade(&watch));
                self.bind_lifetime(Registration::new(move || drop(watch)));
                list
            }
        };
        let informer = Arc::downgrade(self);
        let list = self.scope.list.get_or_init(|| list);
        self.bind_lifetime(list.follow(move || informer.upgrade().iter().for_each(Self::sync_partitions)));
        self.sync_partitions();
    }

    /// Adds and removes partitions so that they match the list of namespaces.
    fn sync_partitions(self: &Arc<Self>) {
        let watch = self.scope.watch();
        // The list is read under this lock, so that the last to hold it leaves the latest list in force.
        let mut lock = self.running.lock();
        let Some((running, epochs)) = lock.as_mut().zip(self.scope.list.get().and_then(Namespaces::epochs))
        else {
            drop(lock);
            return self.health.send_modify(|_| {});
        };
        let was_known = self.store.knows_its_partitions();
        let wanted: BTreeSet<_> =
            epochs.iter().map(|(namespace, epoch)| Partition::of(namespace, *epoch)).collect();
        let left: Vec<_> =
            running.reflectors.extract_if(.., |partition, _| !wanted.contains(partition)).collect();
        for (partition, _) in &left {
            let namespace = partition.namespace().unwrap_or_default();
            // If the namespace itself was deleted, so were its objects, even if their watch has not said so yet.
            let is_gone = watch.as_ref().is_some_and(|watch| watch.is_gone(namespace));
            self.store.remove_partition(partition, if is_gone { Origin::Live } else { Origin::LeftScope });
            self.set_failure(partition, None);
            self.scope.loading.lock().remove(partition);
            self.scope.observers().iter().for_each(|observer| observer.left(namespace));
        }
        let entered: Vec<_> =
            wanted.into_iter().filter(|partition| !running.reflectors.contains_key(partition)).collect();
        self.scope.loading.lock().extend(entered.iter().cloned());
        self.store.add_partitions(&entered);
        running.reflectors.extend(entered.into_iter().map(|partition| ListWatch::spawn(self, partition)));
        drop(lock);

        self.store.deliver();
        for (partition, _reflector) in left {
            self.wake_readers_in(&partition, Cause::Unwatched(self.resource.clone()));
        }
        if !was_known {
            self.wake_readers();
        }
        self.open_if_settled();
    }

    fn open_if_settled(&self) {
        // The first partitions are added to `loading` before the store knows them, so checking in this order misses
        // none.
        if self.store.knows_its_partitions() && self.scope.is_settled() {
            self.scope.is_open.store(true, Ordering::Release);
        }
        self.health.send_modify(|_| {});
    }

    /// Stops the partition's first list from holding back the handlers and readiness.
    pub(super) fn stop_waiting_for(&self, partition: &Partition) {
        if self.scope.loading.lock().remove(partition) {
            self.open_if_settled();
        }
    }

    /// Runs the keys that have read this namespace, or all.
    pub(super) fn wake_readers_in(&self, partition: &Partition, cause: Cause) {
        let readers = match partition.namespace().filter(|_| self.store.has_separate_namespaces()) {
            Some(namespace) => self.read_tracker.within(namespace),
            None => self.read_tracker.all(),
        };
        wake_all(readers, &cause.into());
    }

    /// Call when a partition has become readable.
    pub(super) fn note_filled(&self, partition: &Partition) {
        self.wake_readers_in(partition, Cause::Filled(self.resource.clone()));
        if let Some(namespace) = partition.namespace() {
            self.scope.observers().iter().for_each(|observer| observer.filled(namespace));
        }
        self.stop_waiting_for(partition);
    }

    /// Lets the other namespaces go ahead if this one's first list stands still.
    pub(super) async fn stop_waiting_if_slow(self: Arc<Self>, partition: Partition) {
        let time_limit = self.context.options.timeouts.startup.max(Duration::from_millis(10));
        let started = Instant::now();
        while self.store.has_separate_namespaces() && self.scope.is_loading(&partition) {
            let stalled_for = self.stalled_for();
            if stalled_for < time_limit && started.elapsed() < time_limit.saturating_mul(LONGEST_START) {
                sleep(time_limit - stalled_for).await;
                continue;
            }
            let namespace = partition.namespace().unwrap_or_default();
            announce(format_args!(
                "the list of {} in namespace {namespace:?} is slow, so the other namespaces go ahead",
                self.resource
            ));
            self.stop_waiting_for(&partition);
        }
    }

    pub fn namespace_state(&self, namespace: &str) -> NamespaceState {
        let partition = self.store.partition_of(Some(namespace));
        let epoch = match self.scope.list.get() {
            Some(list) => list.epoch_of(namespace),
            None => partition.as_ref().map(|partition| partition.epoch),
        };
        match (epoch, partition) {
            (Some(epoch), Some(held)) if epoch == held.epoch && self.store.is_readable(&held) => {
                NamespaceState::Readable
            }
            (None, _) if self.store.knows_its_partitions() => NamespaceState::Outside,
            _ => NamespaceState::Unreadable,
        }
    }

    /// Whether the informer's namespaces can change, and this one is currently outside them.
    pub fn has_left(&self, namespace: &str) -> bool {
        self.store.has_dynamic_namespaces() && self.namespace_state(namespace) == NamespaceState::Outside
    }

    /// Whether the running handler may have seen the namespace in the scope, before it left.
    pub fn has_left_in_this_run(&self, namespace: &str) -> bool {
        let asked = self.scope.list.get().zip(Run::with(|run| run.began));
        asked.is_some_and(|(list, began)| list.has_left_since(namespace, began))
    }

    /// Whether the watch of Namespaces works, if the informer has one.
    pub(super) fn scope_readiness(&self) -> Result<(), CacheError> {
        self.scope.watch().map_or(Ok(()), |watch| watch.informer.readiness())
    }
}
