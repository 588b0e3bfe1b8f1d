//! Controllers for the API group core v1. Start with [`new`].

pub use k8s_openapi::api::core::v1::{
    ConfigMap, Endpoints, Event, LimitRange, Namespace, NamespaceStatus, Node, NodeStatus, PersistentVolume,
    PersistentVolumeClaim, PersistentVolumeClaimStatus, PersistentVolumeStatus, Pod, PodStatus,
    ReplicationController, ReplicationControllerStatus, ResourceQuota, ResourceQuotaStatus, Secret, Service,
    ServiceAccount, ServiceStatus,
};
pub use remuda_generic as generic;

generic::api_group! {
    config_map: ConfigMap,
    endpoints: Endpoints,
    event: Event,
    limit_range: LimitRange,
    namespace: Namespace { status: NamespaceStatus },
    node: Node { status: NodeStatus },
    persistent_volume: PersistentVolume { status: PersistentVolumeStatus },
    persistent_volume_claim: PersistentVolumeClaim { status: PersistentVolumeClaimStatus },
    pod: Pod { status: PodStatus },
    replication_controller: ReplicationController { status: ReplicationControllerStatus },
    resource_quota: ResourceQuota { status: ResourceQuotaStatus },
    secret: Secret,
    service: Service { status: ServiceStatus },
    service_account: ServiceAccount,
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
