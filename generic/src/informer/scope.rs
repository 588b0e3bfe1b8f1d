//! An informer's namespaces: how they come and go, and what can be read while some are not filled.
//!
//! Each namespace has a reflector of its own, and is readable once that has listed it. The list of namespaces is the
//! truth, and each informer follows it a moment later. So whoever must agree with another cache asks the list.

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

use super::{SharedInformer, namespace_watch::NamespaceWatch, reflector::Reflector};
use crate::{
    CacheError, Namespaces, Registration,
    options::NamespaceScope,
    report::announce,
    run::{Cause, Run, wake_all},
    store::{Origin, Source},
};

/// Lists that keep moving are waited for at most this many times [`Timeouts::startup`](crate::Timeouts::startup).
pub(crate) const LONGEST_START: u32 = 12;

/// How a namespace stands in a cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Readable,
    /// It is in the scope, but not listed yet, or forbidden.
    Unreadable,
    Outside,
}

/// A controller, as its informer sees it. No method may run a user's code.
pub(crate) trait ScopeObserver: Send + Sync {
    /// The namespace has left. It cannot return until this does.
    fn left(&self, namespace: &str);

    /// The namespace has become readable.
    fn filled(&self, namespace: &str);
}

#[derive(Default)]
pub(crate) struct Scope {
    /// The list that is followed, from when the informer is wanted.
    list: OnceLock<Namespaces>,
    /// Where the list comes from, if a selector makes it.
    watch: OnceLock<Weak<NamespaceWatch>>,
    /// The sources whose first list has neither ended, nor failed, nor stood still.
    loading: Mutex<BTreeSet<Source>>,
    /// Whether there has been a moment with no source loading.
    is_open: AtomicBool,
    /// The kind's own controller, and that of each cluster whose parents these are.
    observers: Mutex<Vec<Weak<dyn ScopeObserver>>>,
}

impl Scope {
    pub(super) fn new(loading: Vec<Source>) -> Self {
        Self { loading: Mutex::new(loading.into_iter().collect()), ..Self::default() }
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Acquire)
    }

    pub fn is_loading(&self, source: &Source) -> bool {
        self.loading.lock().contains(source)
    }

    pub(super) fn is_settled(&self) -> bool {
        self.loading.lock().is_empty()
    }

    /// Tells `observer` of every change for as long as it lives.
    pub fn observe(&self, observer: Weak<dyn ScopeObserver>) {
        let mut observers = self.observers.lock();
        observers.retain(|other| other.strong_count() > 0);
        observers.push(observer);
    }

    fn observers(&self) -> Vec<Arc<dyn ScopeObserver>> {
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
                    for source in self.store.sources() {
                        running.reflectors.insert(source.clone(), Reflector::spawn(self.clone(), source));
                    }
                }
                return;
            }
            NamespaceScope::Listed(list) => list.clone(),
            NamespaceScope::Labelled(selector) => {
                let watch = NamespaceWatch::of(&self.context);
                let list = watch.select(selector);
                self.scope.watch.get_or_init(|| Arc::downgrade(&watch));
                self.own(Registration::new(move || drop(watch)));
                list
            }
        };
        let informer = Arc::downgrade(self);
        let list = self.scope.list.get_or_init(|| list);
        self.own(list.follow(move || informer.upgrade().iter().for_each(Self::follow_list)));
        self.follow_list();
    }

    /// Makes the sources match the list.
    fn follow_list(self: &Arc<Self>) {
        let watch = self.scope.watch();
        // The list is read under this lock, so that the last to hold it leaves the latest list in force.
        let mut lock = self.running.lock();
        let Some((running, stays)) = lock.as_mut().zip(self.scope.list.get().and_then(Namespaces::stays))
        else {
            drop(lock);
            return self.health.send_modify(|_| {});
        };
        let was_known = self.store.knows_its_sources();
        let wanted: BTreeSet<_> =
            stays.iter().map(|(namespace, stay)| Source::of(namespace, *stay)).collect();
        let left: Vec<_> = running.reflectors.extract_if(.., |source, _| !wanted.contains(source)).collect();
        for (source, _) in &left {
            let namespace = source.namespace().unwrap_or_default();
            // The objects of a namespace that is gone were deleted, even if their own watch has yet to say so.
            let is_gone = watch.as_ref().is_some_and(|watch| watch.is_gone(namespace));
            self.store.remove_source(source, if is_gone { Origin::Live } else { Origin::LeftScope });
            self.set_problem(source, None);
            self.scope.loading.lock().remove(source);
            self.scope.observers().iter().for_each(|observer| observer.left(namespace));
        }
        let entered: Vec<_> =
            wanted.into_iter().filter(|source| !running.reflectors.contains_key(source)).collect();
        self.scope.loading.lock().extend(entered.iter().cloned());
        self.store.add_sources(&entered);
        for source in entered {
            running.reflectors.insert(source.clone(), Reflector::spawn(self.clone(), source));
        }
        drop(lock);

        self.store.deliver();
        for (source, _reflector) in left {
            self.wake_readers_in(&source, Cause::Unwatched(self.resource.clone()));
        }
        if !was_known {
            self.wake_readers();
        }
        self.open_if_settled();
    }

    fn open_if_settled(&self) {
        // The first sources are loading before the store knows them, so this order misses none.
        if self.store.knows_its_sources() && self.scope.is_settled() {
            self.scope.is_open.store(true, Ordering::Release);
        }
        self.health.send_modify(|_| {});
    }

    /// From now on nothing waits for the source's first list.
    pub(super) fn stop_waiting_for(&self, source: &Source) {
        if self.scope.loading.lock().remove(source) {
            self.open_if_settled();
        }
    }

    /// Runs the keys that have read this namespace, or all.
    pub(super) fn wake_readers_in(&self, source: &Source, cause: Cause) {
        let readers = match source.namespace().filter(|_| self.store.is_split()) {
            Some(namespace) => self.dependents.within(namespace),
            None => self.dependents.all(),
        };
        wake_all(readers, &cause.into());
    }

    /// Call when a source has become readable.
    pub(super) fn note_filled(&self, source: &Source) {
        self.wake_readers_in(source, Cause::Filled(self.resource.clone()));
        if let Some(namespace) = source.namespace() {
            self.scope.observers().iter().for_each(|observer| observer.filled(namespace));
        }
        self.stop_waiting_for(source);
    }

    /// Lets the other namespaces go ahead if this one's first list stands still.
    pub(super) async fn give_up_waiting_for(self: Arc<Self>, source: Source) {
        let patience = self.context.options.timeouts.startup.max(Duration::from_millis(10));
        let started = Instant::now();
        while self.store.is_split() && self.scope.is_loading(&source) {
            let stalled_for = self.stalled_for();
            if stalled_for < patience && started.elapsed() < patience.saturating_mul(LONGEST_START) {
                sleep(patience - stalled_for).await;
                continue;
            }
            let namespace = source.namespace().unwrap_or_default();
            announce(format_args!(
                "the list of {} in namespace {namespace:?} is slow, so the other namespaces go ahead",
                self.resource
            ));
            self.stop_waiting_for(&source);
        }
    }

    pub fn presence(&self, namespace: &str) -> Presence {
        let source = self.store.source_of(Some(namespace));
        let stay = match self.scope.list.get() {
            Some(list) => list.stay_of(namespace),
            None => source.as_ref().map(Source::stay),
        };
        match (stay, source) {
            (Some(stay), Some(source)) if stay == source.stay() && self.store.is_readable(&source) => {
                Presence::Readable
            }
            (None, _) if self.store.knows_its_sources() => Presence::Outside,
            _ => Presence::Unreadable,
        }
    }

    /// Whether its namespaces come and go, and this one is not among them.
    pub fn has_left(&self, namespace: &str) -> bool {
        self.store.is_changing() && self.presence(namespace) == Presence::Outside
    }

    /// Whether the running handler may have seen the namespace in the scope, before it left.
    pub fn has_left_in_this_run(&self, namespace: &str) -> bool {
        let asked = self.scope.list.get().zip(Run::with(|run| run.began));
        asked.is_some_and(|(list, began)| list.has_left_since(namespace, began))
    }

    /// Whether a split store can answer for those namespaces that are readable.
    pub fn readable_in_part(&self) -> Result<(), CacheError> {
        match self.store.knows_its_sources() && !self.is_stopped() && !self.is_doubtful() {
            true => Ok(()),
            false => self.wholly_ready(),
        }
    }

    /// Calls `read` if a split store can answer for `namespace`, and could all the while.
    pub fn read_in<T>(&self, namespace: &str, read: impl FnOnce() -> T) -> Result<T, CacheError> {
        self.readable_in_part()?;
        let source = self.store.source_of(Some(namespace));
        if let Some(source) = source.as_ref().filter(|source| self.store.is_readable(source)) {
            let answer = read();
            if self.store.has_source(source) {
                return Ok(answer);
            }
        }
        let resource = self.resource.clone();
        let problem = source.and_then(|source| self.health.borrow().get(&source).cloned());
        Err(match (self.presence(namespace), problem) {
            (Presence::Outside, _)
                if Run::is_left_behind_in(namespace) || self.has_left_in_this_run(namespace) =>
            {
                CacheError::LeftScope { resource, namespace: namespace.into() }
            }
            (Presence::Outside, _) => CacheError::NotWatched { resource, namespace: namespace.into() },
            (_, Some(cause)) => CacheError::Failing { resource, cause },
            (_, None) => self.not_filled(),
        })
    }

    /// Whether the watch of Namespaces works, if the informer has one.
    pub(super) fn scope_readiness(&self) -> Result<(), CacheError> {
        self.scope.watch().map_or(Ok(()), |watch| watch.informer.readiness())
    }

    /// Namespaces that come and go are their tenants' doing, so only a fault of all of them is the process's own.
    pub(super) fn changing_readiness(&self) -> Result<(), CacheError> {
        self.scope_readiness()?;
        let problems = self.health.borrow();
        let fault = problems.values().find(|problem| !problem.is_forbidden());
        if let Some(cause) = fault.filter(|_| problems.len() >= self.store.source_count()) {
            return Err(CacheError::Failing { resource: self.resource.clone(), cause: cause.clone() });
        }
        if self.scope.is_open() { Ok(()) } else { Err(self.not_filled()) }
    }

    /// Whether handlers may start. The keys of an unreadable namespace still wait.
    pub fn is_open(&self) -> bool {
        let has_readable = || self.store.unreadable_count() < self.store.source_count();
        self.store.is_filled() || self.scope.is_open() && (self.store.is_changing() || has_readable())
    }

    /// Whether the source answers no read, and is not expected to soon.
    pub fn is_set_aside(&self, source: &Source) -> bool {
        !self.store.is_readable(source) && !self.scope.is_loading(source)
    }

    pub fn is_forbidden(&self, source: &Source) -> bool {
        self.health.borrow().get(source).is_some_and(crate::ClientError::is_forbidden)
    }
}
