//! The handle through which a program's setup function registers handlers for one cluster of a set.

use std::{fmt, sync::Arc};

use remuda_generic::{
    __private::RemoteCluster, ControllerOf, HandlerError, Kind, ResourceType, SharedControllerFactory,
};

/// One connection to a cluster of a [`Clusters`](crate::Clusters). Clones share it.
///
/// Every handler, cache and task that is registered through this handle stops when the cluster is replaced or removed.
#[derive(Clone)]
pub struct Cluster {
    pub(super) remote: Arc<RemoteCluster>,
    pub(super) parent_kinds: Arc<[ResourceType]>,
}

/// A kind that [`Clusters::parents`](crate::Clusters::parents) was not called for.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0} is not among the set's kinds of parents; declare it with Clusters::parents")]
pub struct UndeclaredParents(pub ResourceType);

impl Cluster {
    /// The name of the cluster's Secret, or the name that the cluster was inserted under.
    pub fn name(&self) -> &str {
        self.remote.name()
    }

    /// The factory that reaches this cluster. The operator runs it.
    pub fn factory(&self) -> &SharedControllerFactory {
        self.remote.factory()
    }

    /// A controller for the objects of `K` in the operator's own cluster, for handlers that act on this cluster.
    ///
    /// The controller shares the watch and the cache of the operator's factory. Its queue, handler chain and workers
    /// belong to this cluster, and so do the finalizers and object sets of its generating and remove handlers. Children
    /// get no owner reference.
    pub fn parents<K: Kind>(&self) -> Result<ControllerOf<K>, UndeclaredParents> {
        let resource = ResourceType::of::<K>();
        match self.parent_kinds.contains(&resource) {
            true => Ok(self.remote.parents::<K>()),
            false => Err(UndeclaredParents(resource)),
        }
    }

    /// Whether this is the operator's own cluster, which `parent` is in. Only the first call sends requests.
    pub async fn is_home_of<K: Kind>(&self, parent: &K) -> Result<bool, HandlerError> {
        self.remote.is_home_of(parent).await
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cluster({})", self.name())
    }
}
