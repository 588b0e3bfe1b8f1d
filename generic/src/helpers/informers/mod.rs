//! Informers without a handler chain: a cache, a lister and events for each kind.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use remuda_generic::{informers::SharedInformerFactory, prelude::*};
//!
//! async fn count_pods(client: kube::Client) -> Result<usize, HandlerError> {
//!     let factory = SharedInformerFactory::new(client, None);
//!     let pods = factory.pods().lister();
//!     factory.pods().informer().add_event_handler(async |event| println!("{event:?}"));
//!
//!     factory.start().await;
//!     factory.wait_for_cache_sync(Duration::from_secs(60)).await?;
//!     Ok(pods.list(None, &Selector::everything())?.len())
//! }
//! ```

mod kinds;

use std::{fmt, marker::PhantomData, ops::Deref, sync::Arc, time::Duration};

pub use kinds::*;
use kube::api::{DynamicObject, PartialObjectMeta};
use remuda_rest::{Representation, ResourceType};

use crate::{
    CacheOf, ClientError, Family, Indexer, Informer, Kind, KindOptions, NotReady, Object,
    SharedControllerFactory, cache::SharedInformer,
};

/// Hands out informers. However many ask for a kind, typed or untyped, it has one watch and one cache.
///
/// Clones share everything. Dropping the last one stops the informers, unless their controller factory lives on.
#[derive(Clone, Debug)]
pub struct SharedInformerFactory(SharedControllerFactory);

impl SharedControllerFactory {
    /// The informers under this factory's controllers. They have the same watches, caches and [`KindOptions`].
    pub fn informers(&self) -> SharedInformerFactory {
        SharedInformerFactory(self.clone())
    }
}

impl SharedInformerFactory {
    /// A factory for all namespaces. It makes no request yet.
    ///
    /// Every `resync`, handlers get an update for each cached object; `None` or zero is never. For further options,
    /// build a [`SharedControllerFactory`] and take its [`informers`](SharedControllerFactory::informers).
    #[doc(alias = "NewSharedInformerFactory")]
    pub fn new(client: kube::Client, resync: impl Into<Option<Duration>>) -> Self {
        SharedControllerFactory::builder()
            .defaults(KindOptions::new().resync(resync))
            .build(client)
            .informers()
    }

    /// The controller factory with the same watches, for its clients, queues and metrics.
    pub fn controllers(&self) -> &SharedControllerFactory {
        &self.0
    }

    /// The informer and lister of any kind.
    #[doc(alias = "InformerFor")]
    pub fn for_kind<K: Kind>(&self) -> KindInformer<K> {
        self.lazy(&ResourceType::of::<K>())
    }

    /// The untyped informer and lister of a resource, such as `("apps", "deployments")` or `("", "pods")`.
    ///
    /// It takes the version that the factory already watches, or else asks discovery for the preferred one. Fails with
    /// [`is_not_served`](ClientError::is_not_served) if the server has no such resource.
    #[doc(alias = "ForResource")]
    pub async fn for_resource(&self, group: &str, plural: &str) -> Result<GenericInformer, ClientError> {
        let watched = self.0.core.kinds.wanted(|informer| {
            let api = informer.resource.api();
            api.group == group && api.plural == plural && informer.representation == Representation::Whole
        });
        Ok(match watched.first() {
            Some(informer) => self.lazy(&informer.resource),
            None => self.lazy(&self.0.rest().resolve_plural(group, plural).await?),
        })
    }

    /// The untyped informer and lister of exactly this version of a kind. It makes no request.
    pub fn for_resource_type(&self, resource: &ResourceType) -> GenericInformer {
        self.lazy(resource)
    }

    fn lazy<K: Object>(&self, resource: &ResourceType) -> KindInformer<K> {
        KindInformer {
            shared: self.0.core.controller::<K>(resource).shared.informer.clone(),
            object: PhantomData,
        }
    }

    /// Starts the informers in use, and returns at once. Those first used later start by themselves. Repeating it is
    /// harmless.
    pub async fn start(&self) {
        self.0.start().await;
    }

    /// Waits until every informer in use is filled and watching. After `timeout`, fails with those that are not, and why.
    #[doc(alias = "WaitForCacheSync")]
    pub async fn wait_for_cache_sync(&self, timeout: Duration) -> Result<(), NotReady> {
        self.0.wait_for_cache_sync(timeout).await
    }

    /// Starts the informers, and [shuts down](Self::shut_down) when `stop` ends.
    pub async fn run(&self, stop: impl Future<Output = ()>) {
        self.start().await;
        tokio::select! {
            () = stop => {}
            () = self.0.core.context.caches.cancelled() => {}
        }
        self.shut_down();
    }

    /// Stops the watches and event handlers for good, and with them any controllers that share them.
    pub fn shut_down(&self) {
        self.0.abort();
    }
}

/// The way to one kind's informer and lister. The kind is watched from when either is first asked for.
pub struct KindInformer<K> {
    shared: Arc<SharedInformer>,
    object: PhantomData<fn() -> K>,
}

/// The informer and lister of a kind that is known only at run time. For a cluster-scoped one, the lister takes the
/// empty namespace.
pub type GenericInformer = KindInformer<DynamicObject>;

impl<K: Object> KindInformer<K> {
    /// The informer, for events and readiness.
    pub fn informer(&self) -> Informer<K> {
        Informer::new(self.shared.clone())
    }

    /// Reads the cache.
    pub fn lister(&self) -> CacheOf<K>
    where
        K::Scope: Family,
    {
        self.informer().lister()
    }
}

impl<K> Clone for KindInformer<K> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), object: PhantomData }
    }
}

impl<K> fmt::Debug for KindInformer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KindInformer({})", self.shared.resource)
    }
}

/// An [`Informer`] with a watch and a cache of its own, which stop when it is dropped.
///
/// For a namespaced kind it has an index called `namespace`.
#[derive(Debug)]
pub struct StandaloneInformer<K> {
    informer: Informer<K>,
    factory: SharedInformerFactory,
}

impl<K: Kind> StandaloneInformer<K> {
    /// Takes what [`SharedInformerFactory::new`] takes, and makes no request yet.
    pub fn new(client: kube::Client, resync: impl Into<Option<Duration>>) -> Self {
        let factory = SharedInformerFactory::new(client, resync);
        let informer = factory.for_kind::<K>().informer();
        if informer.resource_type().is_namespaced() {
            let by_namespace: Indexer<PartialObjectMeta<DynamicObject>> =
                Box::new(|object| Ok(object.metadata.namespace.iter().cloned().collect()));
            informer.shared.store.add_indexer("namespace", by_namespace);
        }
        Self { informer, factory }
    }

    /// Starts to list and watch, and returns at once.
    pub async fn start(&self) {
        self.factory.start().await;
    }

    /// Lists and watches until `stop` ends.
    pub async fn run(&self, stop: impl Future<Output = ()>) {
        self.factory.run(stop).await;
    }
}

impl<K> Deref for StandaloneInformer<K> {
    type Target = Informer<K>;

    fn deref(&self) -> &Informer<K> {
        &self.informer
    }
}
