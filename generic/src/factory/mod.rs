//! The factory, which owns every watch, cache and controller of a process.

mod builder;
mod client;
mod finalizers;
mod kinds;
mod leadership;
mod lifecycle;
mod matching;
mod optional;
mod permission;
mod preview_notes;
mod spawn;
mod subresources;
mod typed_controller;
mod watch;

use std::{
    fmt,
    marker::PhantomData,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

pub use builder::FactoryBuilder;

pub use finalizers::remove_generating_finalizer;
pub(crate) use finalizers::set_finalizers;
use kinds::{Kinds, MemberCaches};
use kube::{api::DynamicObject, core::GroupVersionKind};
pub use leadership::Leadership;
pub use lifecycle::shutdown_signal;
use parking_lot::Mutex;
pub use permission::Permission;
pub(crate) use permission::{NamespaceSet, namespaces_of};
use preview_notes::PreviewNotes;
use prometheus_client::{encoding::EncodeMetric, registry::Registry};
use remuda_apply::{__private::with_cache_provider, Apply};
use remuda_rest::{__private::RestInternals, Representation, ResourceType, Rest};
pub use spawn::When;
pub(crate) use typed_controller::TypedController;
pub use watch::WatchedKind;

use crate::{
    Backoff, ClientError, ControllerOf, Family, Kind, Object, Timeouts, WriteOptions,
    cache::{CacheContext, Handover, Options},
    controller::{ControllerContext, SharedController},
    support::{Queue, QueueKey, Recorder},
};

/// Hands out controllers. However many ask for a kind, it has one watch, one cache and one handler chain.
///
/// A kind is watched from when its cache or its chain is first used, so a controller that only writes needs no
/// permission to list. Clones share everything. Dropping the last one stops the caches.
#[derive(Clone)]
#[doc(alias = "ControllerManager")]
pub struct SharedControllerFactory {
    pub(crate) core: Arc<Core>,
    _owner: Arc<StopOnDrop>,
}

pub(crate) struct Core {
    pub context: Arc<ControllerContext>,
    pub kinds: Arc<Kinds>,
    pub rest: Rest,
    apply: Apply,
    ran: AtomicBool,
    /// Taken at shutdown, after the handlers have finished and before the caches stop.
    last_handover: OnceLock<Handover>,
    /// For an offline factory, the optional kinds whose handlers were registered as if the kind were served, each with
    /// any error from that.
    pub assumed_kinds: Mutex<Vec<(ResourceType, Option<String>)>>,
    /// For an offline factory, the permissions that the program has declared.
    pub declared: Mutex<Vec<Permission>>,
    /// Set for a factory that is built for a preview.
    pub preview: Option<PreviewNotes>,
}

struct StopOnDrop(Arc<Core>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

fn representation_of<K: Object>() -> Representation {
    if K::metadata_api() { Representation::Metadata } else { Representation::Whole }
}

impl Core {
    pub fn controller<K: Object>(&self, resource: &ResourceType) -> TypedController<K> {
        self.typed(self.kinds.keep(resource, representation_of::<K>()))
    }

    /// The requests share the informer's way of being counted, which ends when the kind is removed.
    fn typed<K: Object>(&self, shared: Arc<SharedController>) -> TypedController<K> {
        self.preview.iter().for_each(|notes| notes.note_type::<K>(&shared));
        let rest = shared.informer.rest().clone().with_write_observer(self.kinds.clone());
        TypedController { shared, rest, options: WriteOptions::default(), owner: None, object: PhantomData }
    }
}

impl SharedControllerFactory {
    /// A factory with default settings; see [`FactoryBuilder::try_default`].
    pub async fn try_default() -> Result<Self, ClientError> {
        Self::builder().try_default().await
    }

    /// A factory with default settings on `client`. It makes no request yet.
    pub fn new(client: kube::Client) -> Self {
        Self::builder().build(client)
    }

    /// Starts setting up a factory.
    pub fn builder() -> FactoryBuilder {
        FactoryBuilder::default()
    }

    fn assemble(rest: Rest, options: Options) -> Self {
        let context = Arc::new(ControllerContext::new(CacheContext::new(rest, options)));
        let kinds = Arc::new(Kinds::new(context.clone()));
        let rest = context.reader.clone().with_write_observer(kinds.clone());
        let apply =
            with_cache_provider(&Apply::new(rest.clone()), Arc::new(MemberCaches(Arc::downgrade(&kinds))));
        let core = Arc::new(Core {
            preview: context.options.is_preview.then(PreviewNotes::default),
            context,
            kinds,
            rest,
            apply,
            ran: AtomicBool::new(false),
            last_handover: OnceLock::new(),
            assumed_kinds: Mutex::default(),
            declared: Mutex::default(),
        });
        Self { _owner: Arc::new(StopOnDrop(core.clone())), core }
    }

    /// The controller of any kind, with or without a group crate.
    ///
    /// With `K` as `PartialObjectMeta<T>` it has a cache of its own that holds only metadata, and
    /// [`KindOptions`](crate::KindOptions) of its own.
    #[doc(alias = "ForKind", alias = "ForObject")]
    pub fn controller<K: Kind>(&self) -> ControllerOf<K> {
        K::Scope::controller(self.core.controller(&ResourceType::of::<K>()))
    }

    /// The untyped controller of a kind. It shares the watch, the cache and the chain with the typed one.
    pub fn dynamic_controller(&self, resource: &ResourceType) -> ControllerOf<DynamicObject> {
        Arc::new(self.core.controller(resource))
    }

    /// [`dynamic_controller`](Self::dynamic_controller) for a kind that discovery finds. It stays for the
    /// factory's life; [`watch`](Self::watch) is the same for a time.
    pub async fn discover_controller(
        &self,
        gvk: &GroupVersionKind,
    ) -> Result<ControllerOf<DynamicObject>, ClientError> {
        Ok(self.dynamic_controller(&self.core.rest.resolve(gvk).await?))
    }

    /// An [`Apply`] whose writes show in this factory's caches at once.
    pub fn apply(&self) -> Apply {
        self.core.apply.clone()
    }

    /// The connection. Its writes, too, show in the caches at once.
    pub fn rest(&self) -> &Rest {
        &self.core.rest
    }

    /// Whether the factory was built [for a preview](FactoryBuilder::for_preview). The program must then change nothing by other
    /// means.
    pub fn is_preview(&self) -> bool {
        self.core.preview.is_some()
    }

    /// A queue for a loop of your own, which reports the `workqueue_*` metrics under `name`.
    pub fn queue<T: QueueKey>(&self, name: &str, backoff: Backoff) -> Queue<T> {
        Queue::metered(name, backoff, &self.core.context.metrics)
    }

    /// A recorder whose events name `component` as their source. They are written while the caches run.
    #[doc(alias = "NewRecorder", alias = "GetEventRecorderFor")]
    pub fn recorder(&self, component: &str) -> Recorder {
        self.core.context.recorder(component)
    }

    /// Adds `metric` to the factory's own metrics, and returns it. If an earlier call added one of this name and type, that
    /// one is returned instead, so that a library can call this for each handler that it registers.
    pub fn metric<M>(&self, name: &'static str, help: &'static str, metric: M) -> Arc<M>
    where
        M: EncodeMetric + Send + Sync + 'static,
    {
        self.core.context.metrics.get_or_add(name, help, metric)
    }

    /// Adds the factory's metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        registry.register_collector(Box::new(self.core.context.metrics.clone()));
    }
}

impl fmt::Debug for SharedControllerFactory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedControllerFactory")
            .field("kinds", &self.core.kinds.controllers().len())
            .field("options", &self.core.context.options)
            .finish_non_exhaustive()
    }
}

/// Whether the factory was made by [`FactoryBuilder::offline`].
pub fn is_offline(factory: &SharedControllerFactory) -> bool {
    factory.core.context.options.offline
}

/// The timeouts that the factory was built with.
pub fn timeouts_of(factory: &SharedControllerFactory) -> &Timeouts {
    &factory.core.context.options.timeouts
}
