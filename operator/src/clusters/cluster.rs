//! What a set's setup function gets.

use std::{fmt, sync::Arc};

use remuda_generic::{
    __private::RemoteCluster, ControllerOf, HandlerError, Kind, ResourceType, SharedControllerFactory,
};

/// One connection to a cluster of a [`Clusters`](crate::Clusters). Clones share it.
///
/// All that is registered through it ends when the cluster is replaced or removed.
#[derive(Clone)]
pub struct Cluster {
    pub(super) member: Arc<RemoteCluster>,
    pub(super) parent_kinds: Arc<[ResourceType]>,
}

/// A kind that [`Clusters::parents`](crate::Clusters::parents) was not called for.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0} is not among the set's kinds of parents; declare it with Clusters::parents")]
pub struct UndeclaredParents(pub ResourceType);

impl Cluster {
    /// The name of its Secret, or the one that it was inserted under.
    pub fn name(&self) -> &str {
        self.member.name()
    }

    /// The factory that reaches this cluster. The operator runs it.
    pub fn factory(&self) -> &SharedControllerFactory {
        self.member.factory()
    }

    /// The objects of `K` in the operator's own cluster, for handlers that act on this one.
    ///
    /// It shares the watch and the cache of the operator's factory. Its queue, chain and workers are this cluster's, and so
    /// are the finalizers and sets of its generating and remove handlers. Children get no owner reference.
    pub fn parents<K: Kind>(&self) -> Result<ControllerOf<K>, UndeclaredParents> {
        let resource = ResourceType::of::<K>();
        match self.parent_kinds.contains(&resource) {
            true => Ok(self.member.parents::<K>()),
            false => Err(UndeclaredParents(resource)),
        }
    }

    /// Whether this is the operator's own cluster, which `parent` is in. Only the first answer takes requests.
    pub async fn is_home_of<K: Kind>(&self, parent: &K) -> Result<bool, HandlerError> {
        self.member.is_home_of(parent).await
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cluster({})", self.name())
    }
}
