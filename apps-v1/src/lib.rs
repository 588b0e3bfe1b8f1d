//! Controllers for the API group apps/v1. Start with [`new`].

pub use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetStatus, Deployment, DeploymentStatus, ReplicaSet, ReplicaSetStatus, StatefulSet,
    StatefulSetStatus,
};
pub use remuda_generic as generic;

generic::api_group! {
    daemon_set: DaemonSet { status: DaemonSetStatus },
    deployment: Deployment { status: DeploymentStatus },
    replica_set: ReplicaSet { status: ReplicaSetStatus },
    stateful_set: StatefulSet { status: StatefulSetStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
