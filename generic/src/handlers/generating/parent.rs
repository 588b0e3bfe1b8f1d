//! [`Generator`], the part of a generating handler that applies a living parent's children and cleans up after a parent
//! that is already gone. `deletion` has the steps for a parent that is being deleted.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use remuda_apply::{__private::with_cache_lender, Apply, ObjectSet, Report};
use remuda_rest::{Key, ResourceType, Rest};

use super::{
    GeneratingHandlerOptions, children::Parents, cluster, dynamic::DynamicCaches, finalizer::Finalizers,
    metadata_watch::UncachedWatches, shared_watches::whole_cache_query,
};
use crate::{
    CacheError, ClientError, HandlerError, HandlerName, Object, Registration, UpdateClient,
    cache::{ApplyPass, Cause, Departure, Phase, Run, SharedInformer, informer_of},
    controller::SharedController,
    handlers::{Finalizer, latest},
    run,
    support::{Head, OWNER_TAG, Query, announce, report_key},
};

pub(super) struct Generator {
    /// All that is the same for every parent.
    pub apply: Apply,
    pub resource: ResourceType,
    name: Arc<HandlerName>,
    caches: Vec<Arc<SharedInformer>>,
    dynamic: Option<Arc<DynamicCaches>>,
    pub finalizers: Finalizers,
    uncached: UncachedWatches,
    pub options: GeneratingHandlerOptions,
    /// With `unique_apply_for_resource_version`, the resourceVersion of each parent at its last apply.
    applied: Mutex<HashMap<Key, Option<String>>>,
    /// Set when the handler joins a real controller, and not with a mock.
    home: OnceLock<ParentSide>,
    /// Whether the children are in their parents' cluster, once that is known.
    shares_cluster: OnceLock<bool>,
    cannot_add_finalizer: AtomicBool,
}

/// How a pass ended.
pub(super) type Applied = remuda_apply::Result<Report>;

/// The parents' side.
struct ParentSide {
    informer: Arc<SharedInformer>,
    parents: Parents,
    /// One for each cache that apply's cache factory has supplied. `None` once the handler is unregistered.
    supplied: Arc<Mutex<Option<Vec<Registration>>>>,
}

impl Generator {
    pub fn new(
        resource: ResourceType,
        apply: &Apply,
        name: HandlerName,
        options: GeneratingHandlerOptions,
    ) -> Self {
        let mut apply = apply.with_set_id(&name.current);
        if !name.former.is_empty() {
            apply = apply.with_former_set_ids(&name.former);
        }
        if !options.no_owner_reference {
            apply = apply.with_set_owner_reference(true, false);
        }
        if !options.allow_cluster_scoped {
            apply = apply.with_restrict_cluster_scoped();
        }
        if options.dynamic_lookup || options.dynamic_caches {
            apply = apply.with_dynamic_lookup();
        }
        let dynamic = options.dynamic_caches.then(|| DynamicCaches::new(&apply)).flatten();
        if let Some(dynamic) = &dynamic {
            apply = with_cache_lender(&apply, dynamic.clone());
        }
        if options.report_readiness {
            apply = apply.with_readiness();
        }
        if let Some(namespace) = &options.default_namespace {
            apply = apply.with_forced_default_namespace(namespace);
        }
        Self {
            caches: apply.caches().filter_map(informer_of).collect(),
            dynamic,
            apply,
            resource,
            finalizers: Finalizers::new(&name),
            uncached: UncachedWatches::new(),
            name: Arc::new(name),
            options,
            applied: Mutex::default(),
            home: OnceLock::new(),
            shares_cluster: OnceLock::new(),
            cannot_add_finalizer: AtomicBool::new(false),
        }
    }

    /// Starts following the children for `controller`.
    pub fn join(&self, controller: &Arc<SharedController>) -> Registration {
        let home = self.home.get_or_init(|| ParentSide {
            informer: controller.informer.clone(),
            parents: Parents { controller: Arc::downgrade(controller), name: self.name.clone() },
            supplied: Arc::new(Mutex::new(Some(Vec::new()))),
        });
        if home.informer.rest().shares_connection_with(self.apply.rest()) {
            self.shares_cluster.get_or_init(|| true);
        }
        // A remote cluster's children are always deleted through the finalizer, even if it turns out to be the parent's
        // cluster.
        if controller.secondary.is_some() {
            self.shares_cluster.get_or_init(|| false);
        }
        let supplied = home.supplied.clone();
        let leave = Registration::new(move || {
            let following = supplied.lock().take();
            following.iter().flatten().for_each(Registration::unregister);
        });
        let dynamic =
            self.dynamic.iter().map(|caches| caches.join(home.parents.clone(), &home.informer.context));
        let declared = self.apply.caches().map(|cache| home.parents.follow(cache, self.apply.rest()));
        declared.chain(dynamic).fold(leave.and(self.uncached.registration()), Registration::and)
    }

    fn follow_supplied_caches(&self) {
        let supplied = self.apply.supplied_caches();
        let Some(home) = self.home.get().filter(|_| !supplied.is_empty()) else { return };
        // Starting to follow a cache reads all its children, so that happens after the lock is released.
        let mut starts = Vec::new();
        if let Some(following) = &mut *home.supplied.lock() {
            for cache in supplied.into_iter().skip(following.len()) {
                let parents = home.parents.clone();
                let rest = self.apply.rest().clone();
                let (registration, start) = Registration::later(move || parents.follow(&cache, &rest));
                following.push(registration);
                starts.push(start);
            }
        }
        starts.into_iter().for_each(|start| start());
    }

    /// Makes sure that a change of any child that a pass touched runs the parent. Then tells the run's observer, if there
    /// is one, what became of the children.
    pub fn after_pass(&self, phase: Phase, desired: &ObjectSet, result: &Applied) {
        self.follow_supplied_caches();
        if let (Some(home), Ok(report)) = (self.home.get(), result) {
            self.uncached.follow(report.uncached(), &home.parents, self.apply.rest());
        }
        Run::observe(|observer| {
            let judges_all = self.options.report_readiness || phase != Phase::Rollout;
            let is_secondary = self.controller().is_some_and(|controller| controller.secondary.is_some());
            let is_local = is_secondary || self.shares_cluster.get() == Some(&true);
            let default_namespace = self.options.default_namespace.as_deref();
            observer.applied(&ApplyPass { phase, desired, default_namespace, result, judges_all, is_local });
        });
    }

    /// Whether the parent still has the finalizer of a remove handler, in its own factory or in the one that runs this
    /// handler.
    pub fn awaits_remove_handlers(&self, parent: &impl Object) -> bool {
        let Some(controller) = self.controller() else { return false };
        let homes = controller.secondary.iter().map(|secondary| &secondary.home);
        homes
            .chain([&controller.context])
            .any(|context| context.remove_finalizers.hold(&self.resource, parent))
    }

    fn controller(&self) -> Option<Arc<SharedController>> {
        self.home.get()?.parents.controller.upgrade()
    }

    fn parents_rest(&self) -> &Rest {
        self.home.get().map_or(self.apply.rest(), |home| home.informer.rest())
    }

    /// Makes apply read the parent in the parent's own cluster, unless the children are known to be in the same one.
    fn in_cluster(&self, apply: Apply) -> Apply {
        match self.home.get().filter(|_| self.shares_cluster.get() != Some(&true)) {
            Some(home) => apply.with_owner_cluster(home.informer.rest().clone()),
            None => apply,
        }
    }

    pub fn apply_for(&self, parent: &impl Object) -> Apply {
        let apply = self.in_cluster(self.apply.with_dynamic_owner(parent, self.resource.clone()));
        match parent.meta().namespace.as_deref() {
            Some(namespace) if self.options.allow_cross_namespace => apply.with_default_namespace(namespace),
            Some(namespace) => apply.with_default_namespace(namespace).with_restrict_namespace(namespace),
            None => apply,
        }
    }

    /// Fails if the running parent cannot go on. A cache that is still filling gives an error that is retried and does
    /// not show in the parent's condition. A parent whose namespace has left the scope is skipped.
    pub fn check_caches(&self) -> Result<(), HandlerError> {
        let parents = self.home.get().map(|home| &*home.informer);
        let has_left = |parents: &SharedInformer| {
            Run::with(|run| run.key.namespace().is_some_and(|home| parents.has_left(home)))
        };
        if parents.filter(|parents| parents.store.has_dynamic_namespaces()).and_then(has_left) == Some(true) {
            return Err(HandlerError::skip());
        }
        for cache in &self.caches {
            if cache.is_unserved() {
                // Run the parent again when the cache fills, since a child that is deleted before then causes no event.
                Run::track(&cache.read_tracker, whole_cache_query);
            }
            let readable = match cache.store.may_be_partly_filled() {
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

    /// Finds out once whether the children are in the parents' cluster. If so, they get owner references. If not, they
    /// get an annotation that names the parents' cluster. Skips if that cannot be told because the parent has been
    /// deleted.
    pub async fn learn_cluster(&self, parent: &Key) -> Result<(), HandlerError> {
        if self.shares_cluster.get().is_none() && self.home.get().is_some() {
            let shared = cluster::is_shared(self.parents_rest(), self.apply.rest(), &self.resource, parent);
            let shared = Box::pin(shared).await?;
            self.shares_cluster.get_or_init(|| shared);
        }
        Ok(())
    }

    /// Applies the children once. The outer error is from updating the parent's finalizers, and means that nothing was
    /// applied.
    pub async fn apply<K: Object>(
        &self,
        client: &(impl UpdateClient<K> + ?Sized),
        mut parent: Arc<K>,
        children: &ObjectSet,
        has_teardown: bool,
    ) -> Result<Applied, HandlerError> {
        let is_unique = self.options.unique_apply_for_resource_version;
        let unique = is_unique.then(|| (Key::of(&*parent), parent.meta().resource_version.clone()));
        if unique.as_ref().is_some_and(|(key, version)| self.applied.lock().get(key) == Some(version)) {
            let inspected = match self.options.report_readiness {
                true => Box::pin(self.apply_for(&*parent).inspect(children)).await,
                false => Ok(Report::default()),
            };
            self.after_pass(Phase::Rollout, children, &inspected);
            return Ok(inspected);
        }
        self.learn_cluster(&Key::of(&*parent)).await?;
        // The namespace may have left while the handler ran.
        self.check_caches()?;
        let mut apply = self.apply_for(&*parent);
        let needs_finalizer = match apply.needs_finalizer(children).await {
            Ok(needs_finalizer) => needs_finalizer,
            Err(error) => return Ok(Err(error)),
        };
        let Finalizers { cleanup, teardown, ordered } = &self.finalizers;
        // Old children may still need the cleanup finalizer, so it is removed only after they are pruned.
        let wanted = [(teardown, has_teardown), (ordered, has_teardown), (cleanup, true)];
        let adds_cleanup = needs_finalizer && !self.cannot_add_finalizer.load(Ordering::Relaxed);
        let wanted = if adds_cleanup { &wanted[..] } else { &wanted[..2] };
        if wanted.iter().any(|(finalizer, held)| !finalizer.is_set(&*parent, *held)) {
            match Finalizer::set_each(client, &*latest(parent.clone()), wanted).await {
                Ok(saved) => parent = saved,
                Err(error) if !has_teardown && self.can_do_without_finalizer(&error) => {}
                Err(error) => return Err(error),
            }
            apply = self.apply_for(&*parent);
        }
        if has_teardown {
            apply = apply.with_ordered_deletion();
        }
        let applied = apply.apply(children).await;
        self.after_pass(Phase::Rollout, children, &applied);
        if applied.as_ref().is_ok_and(|report| report.is_complete() && report.recheck_after().is_none()) {
            if !needs_finalizer && cleanup.holds(&*parent) {
                cleanup.set(client, &*latest(parent), false).await?;
            }
            self.applied.lock().extend(unique);
        }
        Ok(applied)
    }

    /// Whether the operator may not update parents, and only CRDs lack an owner reference. Without the finalizer, the worst
    /// that can happen is that a CRD stays after a deletion during downtime.
    fn can_do_without_finalizer(&self, error: &HandlerError) -> bool {
        let refers_from_everywhere = !self.resource.is_namespaced()
            && !self.options.no_owner_reference
            && self.shares_cluster.get() == Some(&true);
        let lacks_permission = |error: &ClientError| error.is_forbidden() && !error.is_denied_by_webhook();
        let can = refers_from_everywhere && error.find().is_some_and(lacks_permission);
        if can && !self.cannot_add_finalizer.swap(true, Ordering::Relaxed) {
            announce(format_args!(
                "a CRD may outlive its parent, since the parent can get no finalizer: {error}"
            ));
        }
        can
    }

    /// Adds the finalizers for a teardown, without touching the children.
    pub async fn hold_for_teardown<K: Object>(
        &self,
        client: &(impl UpdateClient<K> + ?Sized),
        parent: Arc<K>,
    ) -> Result<(), HandlerError> {
        let wanted = [(&self.finalizers.teardown, true), (&self.finalizers.ordered, true)];
        if wanted.iter().any(|(finalizer, held)| !finalizer.is_set(&*parent, *held)) {
            Finalizer::set_each(client, &*latest(parent), &wanted).await?;
        }
        Ok(())
    }

    /// Handles a key whose parent is not in the cache. The children are deleted only if the parent's deletion was seen
    /// and the server confirms it.
    pub async fn run_without_parent(&self, key: &Key) -> Result<(), HandlerError> {
        self.applied.lock().remove(key);
        let is_gone = run::departure() == Some(Departure::Deleted);
        if key.namespace().is_some() != self.resource.is_namespaced()
            || !is_gone && !self.may_have_found_orphan()
        {
            return Ok(());
        }
        self.check_caches()?;
        match Query::live_uid(self.parents_rest(), &self.resource, key).await {
            Ok(None) => {}
            // A kind that is not served says nothing about its objects. Owner references still do their work.
            Err(error) if !error.is_not_served() => return Err(error.into()),
            _ => return Ok(()),
        }
        self.learn_cluster(key).await.or_else(|error| if error.is_skip() { Ok(()) } else { Err(error) })?;
        let apply = self.in_cluster(self.apply.with_owner_key(key.clone(), self.resource.clone()));
        if is_gone && !self.was_lost_in_restore() {
            return apply.clean_up().await.map(drop).map_err(handler_error);
        }
        for child in apply.members().await.map_err(handler_error)? {
            report_key!(
                WARN,
                self.resource,
                key,
                "the parent of {child} is absent; the child stays, and is taken back if the parent appears"
            );
        }
        Ok(())
    }

    /// Whether the parent disappeared while it had our finalizer. A deletion cannot cause that, but a restore from a
    /// backup can.
    fn was_lost_in_restore(&self) -> bool {
        let last = Run::with(Run::departed).flatten().filter(|last| !last.is_deleting());
        let holds = |json: &[u8]| {
            let is_ours = |name: &str| self.finalizers.all().iter().any(|finalizer| finalizer.is(name));
            Head::parse(json).is_ok_and(|head| head.finalizers().any(is_ours))
        };
        last.is_some_and(|last| last.with_json(holds))
    }

    /// Whether this run may be the first to meet a child whose parent is not in the cache.
    fn may_have_found_orphan(&self) -> bool {
        let is_filtered = self.home.get().is_some_and(|home| home.informer.store.is_filtered());
        match run::cause().filter(|_| run::departure().is_none()) {
            Some(Cause::Backlog | Cause::Retry) => true,
            // Other replicas create children all the time. A child with an owner reference is left to the garbage
            // collector.
            Some(Cause::Created(resource, key)) if is_filtered => {
                let cache = self.caches.iter().find(|cache| cache.resource == resource);
                let child = cache.and_then(|cache| cache.store.get(&key));
                child.is_some_and(|child| child.tag(OWNER_TAG).next().is_none())
            }
            Some(Cause::Created(..)) => true,
            _ => false,
        }
    }
}

pub(super) fn handler_error(error: remuda_apply::Error) -> HandlerError {
    match error.retry_after() {
        Some(delay) if error.is_pending() => HandlerError::retry_after(delay),
        Some(delay) => HandlerError::from(error).with_retry_after(delay),
        None => error.into(),
    }
}
