//! The factory's half of managing other clusters. `remuda-operator` builds its `Clusters` on this.
//!
//! The *home* factory reaches the cluster that has the parents and the Lease. Each [`RemoteCluster`] has a factory of
//! its own, which runs only while the home leads, and reports into the home's metrics.

mod finalizers;
mod names;

use std::sync::{Arc, OnceLock};

pub use finalizers::{ClusterHealth, ClusterHealthFn, manage_cluster_finalizers};
use parking_lot::Mutex;
use remuda_rest::{Key, ResourceType};

use crate::{
    ClientError, ControllerOf, FactoryBuilder, Family, HandlerError, Kind, SharedControllerFactory,
    controller::{Secondary, SharedController},
    explain::explain_cluster_too,
    factory::TypedController,
    handlers::is_shared,
    support::{Tasks, guarded_async},
};

/// A connection to one cluster of a set. Its handlers keep it alive, so it has to be [stopped](Self::stop).
pub struct RemoteCluster {
    home: SharedControllerFactory,
    factory: SharedControllerFactory,
    set: String,
    name: String,
    /// Its controllers on the home's informers. None is stopped under the lock.
    secondaries: Mutex<Vec<Arc<SharedController>>>,
    is_home: OnceLock<bool>,
}

/// Calls a user's function, and turns a panic into an error.
pub async fn catch_panic<T, Fut: Future<Output = Result<T, HandlerError>>>(
    call: impl FnOnce() -> Fut,
) -> Result<T, HandlerError> {
    guarded_async(call).await
}

impl RemoteCluster {
    /// Call it in a [leader's task](crate::When::Leading) of `home`. The cluster's handlers then stop whenever that
    /// task must.
    pub async fn connect(
        home: &SharedControllerFactory,
        set: &str,
        name: &str,
        builder: FactoryBuilder,
        config: kube::Config,
    ) -> Result<Self, ClientError> {
        let metrics = home.core.context.metrics.for_cluster(name);
        let factory = builder.metrics(metrics).connect(config).await?;
        explain_cluster_too(&home.core, name, &factory.core);
        let context = &factory.core.context;
        let leading = Tasks::current();
        context.workers.set_fence(Box::new(move || leading.may_step()));
        let span = tracing::error_span!(parent: None, "cluster", name);
        for tasks in [&context.caches, &context.workers, &context.background] {
            tasks.set_span(span.clone());
        }
        Ok(Self {
            home: home.clone(),
            factory,
            set: set.to_owned(),
            name: name.to_owned(),
            secondaries: Mutex::default(),
            is_home: OnceLock::new(),
        })
    }

    /// The cluster's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The cluster's factory.
    pub fn factory(&self) -> &SharedControllerFactory {
        &self.factory
    }

    /// The home's client and cache of `K`, with a queue, a chain and workers for this cluster alone.
    pub fn parents<K: Kind>(&self) -> ControllerOf<K> {
        let at_home = self.home.core.controller::<K>(&ResourceType::of::<K>());
        let host = &at_home.shared;
        let mut secondaries = self.secondaries.lock();
        let known =
            secondaries.iter().find(|secondary| Arc::ptr_eq(&secondary.informer, &host.informer)).cloned();
        let shared = known.unwrap_or_else(|| {
            let set = self.set.clone();
            let cluster = self.name.clone();
            let rename = move |handler: &str| names::stored_name(&set, &cluster, handler);
            let secondary = Some(Secondary {
                home: host.context.clone(),
                rename: Box::new(rename),
                parts: Mutex::default(),
            });
            let context = &self.factory.core.context;
            let shared = Arc::new(SharedController {
                secondary,
                predecessors: host.predecessors.clone(),
                ..SharedController::new(host.informer.clone(), context.clone())
            });
            context.add_unowned(&shared);
            secondaries.push(shared.clone());
            shared
        });
        K::Scope::controller(TypedController { shared, ..at_home })
    }

    /// Whether this is the cluster that `parent` is in.
    pub async fn is_home_of<K: Kind>(&self, parent: &K) -> Result<bool, HandlerError> {
        if let Some(known) = self.is_home.get() {
            return Ok(*known);
        }
        let resource = ResourceType::of::<K>();
        let shared = is_shared(self.home.rest(), self.factory.rest(), &resource, &Key::of(parent)).await?;
        Ok(*self.is_home.get_or_init(|| shared))
    }

    /// Runs every parent now, whatever backoff an outage has left it with.
    pub fn retry_parents(&self) {
        let secondaries = self.secondaries.lock().clone();
        secondaries.iter().for_each(|secondary| secondary.wake_everything());
    }

    /// Cancels the handlers, and removes all that this cluster added to the home factory.
    pub fn stop(&self) {
        self.factory.abort();
        let secondaries = std::mem::take(&mut *self.secondaries.lock());
        secondaries.iter().for_each(|secondary| secondary.stop());
        self.factory.core.context.metrics.remove_cluster();
    }

    /// After `stop`, waits until none of the user's code is running, even code that blocks its thread.
    pub async fn ended(&self) {
        let context = &self.factory.core.context;
        for tasks in [&context.workers, &context.background, &context.caches] {
            tasks.ended().await;
        }
    }
}
