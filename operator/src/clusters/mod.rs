//! Runs handlers in a changing set of other clusters, with one controller factory for each cluster.
//!
//! - Every replica tracks which clusters the set has. The clusters' factories exist only inside one leader-only task of
//!   the operator's own factory, which starts them, stops them when the Lease is lost, and drains them.
//! - Each connection gets a new factory, so its first lists show all that an earlier leader or factory wrote. New
//!   credentials for the same server go into the running factory.
//! - Each cluster has one supervisor, which runs that cluster's factories one after the other.

mod cluster;
mod membership;
mod secrets;
mod status;
mod supervisor;

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

pub use cluster::{Cluster, UndeclaredParents};
use futures::{FutureExt, future::BoxFuture};
use membership::{ClusterAccess, Membership, ReadyGauge};
use prometheus_client::registry::Registry;
use remuda_generic::{
    __private::{ClusterHealthFn, manage_cluster_finalizers},
    FactoryBuilder, HandlerError, Kind, Namespaces, ResourceType, Selector, SharedControllerFactory, When,
};
use secrets::KubeconfigSecrets;
pub use status::{ClusterFault, ClusterStatus};
use supervisor::Supervisors;

use crate::{Error, health::ReadinessCheck};

type Setup = Arc<dyn Fn(Cluster) -> BoxFuture<'static, Result<(), HandlerError>> + Send + Sync>;
type Builder = Arc<dyn Fn() -> FactoryBuilder + Send + Sync>;
type WatchFinalizers = fn(&SharedControllerFactory, &str, Duration, ClusterHealthFn);

/// Clusters that come and go while an [`Operator`](crate::Operator) runs. Clones share the set.
#[derive(Clone)]
#[must_use]
pub struct Clusters {
    name: String,
    setup: Setup,
    builder: Builder,
    secrets: Option<(String, Selector)>,
    parents: Vec<(ResourceType, WatchFinalizers)>,
    grace: Duration,
    membership: Membership,
}

impl Clusters {
    /// An empty set. `setup` registers a cluster's handlers each time that the cluster gets a new factory. If `setup`
    /// fails, it is called again with another factory. It must not block its thread.
    ///
    /// `name` tells this set's finalizers from those of other operators. The finalizers store it, so do not change it.
    pub fn new<F, Fut>(name: &str, setup: F) -> Self
    where
        F: FnOnce(Cluster) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        Self {
            name: name.to_owned(),
            setup: Arc::new(move |cluster| setup.clone()(cluster).boxed()),
            builder: Arc::new(SharedControllerFactory::builder),
            secrets: None,
            parents: Vec::new(),
            grace: Duration::from_secs(30),
            membership: Membership::default(),
        }
    }

    /// Adds a cluster for each selected Secret in `namespace`, under the Secret's name. The Secret's key `kubeconfig`,
    /// or else `value`, must pass [`inline_config`](remuda_rest::inline_config). Of the Secrets that Cluster API labels
    /// for a cluster, only `<cluster>-kubeconfig` counts.
    pub fn secrets(self, namespace: &str, selector: Selector) -> Self {
        Self { secrets: Some((namespace.to_owned(), selector)), ..self }
    }

    /// The settings of each cluster's factory.
    pub fn factories(self, builder: impl Fn() -> FactoryBuilder + Send + Sync + 'static) -> Self {
        Self { builder: Arc::new(builder), ..self }
    }

    /// Declares a kind for [`Cluster::parents`], so that removed clusters' finalizers are taken off its objects even
    /// when no cluster is left.
    pub fn parents<K: Kind>(mut self) -> Self {
        let resource = ResourceType::of::<K>();
        self.parents.retain(|(declared, _)| *declared != resource);
        self.parents.push((resource, manage_cluster_finalizers::<K>));
        self
    }

    /// How long a removed cluster's finalizers stay on parents, in case it comes back. The default is 30 s.
    pub fn removal_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Adds a cluster, or replaces its factory. The cluster takes precedence over a Secret of the same name. `config`
    /// is trusted.
    ///
    /// The name is up to 253 letters, digits, `-`, `_` and `.`, and starts with a letter or digit.
    pub fn insert(&self, name: &str, config: kube::Config) -> Result<(), Error> {
        let is_valid = name.len() <= 253
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
        if !is_valid {
            return Err(Error::InvalidClusterName(name.to_owned()));
        }
        self.membership.insert(name, ClusterAccess::Config(Box::new(config)));
        Ok(())
    }

    /// Removes a cluster that was [inserted](Self::insert), and returns whether there was one. The cluster's running
    /// handlers finish, and its children stay.
    pub fn remove(&self, name: &str) -> bool {
        self.membership.remove(name)
    }

    /// The status of each cluster, by name. A removed cluster is listed until its handlers have ended.
    pub fn statuses(&self) -> BTreeMap<String, ClusterStatus> {
        self.membership.statuses()
    }

    /// The namespace of the clusters' Secrets, if the set watches any.
    pub(crate) fn secrets_namespace(&self) -> Option<&str> {
        self.secrets.as_ref().map(|(namespace, _)| &**namespace)
    }

    pub(crate) fn parent_kinds(&self) -> Vec<ResourceType> {
        self.parents.iter().map(|(resource, _)| resource.clone()).collect()
    }

    /// Adds the set's tasks to `home`, the factory of the operator's own cluster, which has not run yet.
    pub(crate) fn attach(
        self,
        home: &SharedControllerFactory,
        registry: &mut Registry,
        checks: &mut Vec<ReadinessCheck>,
    ) -> Result<(), Error> {
        registry.register_collector(Box::new(ReadyGauge(self.membership.clone())));
        let secrets = self.secrets.clone().map(|(namespace, selector)| {
            Arc::new(KubeconfigSecrets::new(home, namespace, selector, self.membership.clone()))
        });
        if let Some(secrets) = secrets.clone() {
            let checked = secrets.clone();
            checks.push(Box::new(move || checked.readiness().map_err(|why| format!("clusters: {why}"))));
            home.spawn("cluster Secrets", When::Always, async move |stop| Ok(secrets.follow(stop).await?));
        }

        let membership = self.membership.clone();
        let source = secrets.clone();
        let health: ClusterHealthFn = Arc::new(move || {
            source.as_ref().is_none_or(|secrets| secrets.are_known()).then(|| membership.health())
        });
        for (_, watch_finalizers) in &self.parents {
            watch_finalizers(home, &self.name, self.grace, health.clone());
        }

        // This check comes after the parents' caches are requested, so that a factory which never runs is not ready.
        if let Some((namespace, _)) = &self.secrets {
            Namespaces::new().insert(namespace).map_err(Error::InvalidSecretsNamespace)?;
        }
        let home_factory = home.clone();
        home.spawn("clusters", When::Leading, async move |stop| {
            if let Some(secrets) = secrets {
                stop.run_until_cancelled(secrets.catch_up()).await;
            }
            Supervisors { home: home_factory, set: self, stop }.run().await;
            Ok(())
        });
        Ok(())
    }
}

impl fmt::Debug for Clusters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clusters").field("name", &self.name).field("statuses", &self.statuses()).finish()
    }
}
