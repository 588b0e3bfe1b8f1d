//! One accessor and one constructor for each common built-in kind, such as `pods()` and `new_pod_informer`.

use std::time::Duration;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet},
    batch::v1::Job,
    core::v1::{
        LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ReplicationController,
        ServiceAccount,
    },
    rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
    storage::v1::StorageClass,
};

use super::{KindInformer, SharedInformerFactory, StandaloneInformer};

/// Declares each kind's accessor and its type. `and NAME` adds a search alias for Go's internal version of the same kind.
macro_rules! accessors {
    ($($accessor:ident: $kind:ident as $informer:ident $(and $twin:ident)?,)+) => { pastey::paste! {
        $(
            #[doc = "The informer and lister of [`" $kind "`]."]
            $(#[doc(alias = "" $twin "Informer")])?
            pub type $informer = KindInformer<$kind>;
        )+

        impl SharedInformerFactory {
            $(
                #[doc = "The informer and lister of [`" $kind "`]."]
                #[doc(alias = "" $accessor:camel)]
                $(#[doc(alias = "" $twin "s")])?
                pub fn $accessor(&self) -> $informer {
                    self.for_kind()
                }
            )+
        }
    }};
}

accessors! {
    cluster_role_bindings: ClusterRoleBinding as ClusterRoleBindingInformer,
    cluster_roles: ClusterRole as ClusterRoleInformer,
    daemon_sets: DaemonSet as DaemonSetInformer,
    deployments: Deployment as DeploymentInformer,
    jobs: Job as JobInformer,
    limit_ranges: LimitRange as LimitRangeInformer and InternalLimitRange,
    namespaces: Namespace as NamespaceInformer and InternalNamespace,
    nodes: Node as NodeInformer,
    persistent_volume_claims: PersistentVolumeClaim as PVCInformer,
    persistent_volumes: PersistentVolume as PVInformer,
    pods: Pod as PodInformer,
    replica_sets: ReplicaSet as ReplicaSetInformer,
    replication_controllers: ReplicationController as ReplicationControllerInformer,
    role_bindings: RoleBinding as RoleBindingInformer,
    roles: Role as RoleInformer,
    service_accounts: ServiceAccount as ServiceAccountInformer,
    storage_classes: StorageClass as StorageClassInformer,
}

macro_rules! constructors {
    ($($name:ident: $kind:ident for $($go:literal)and+,)+) => {$(
        #[doc = concat!("A [`StandaloneInformer`] of [`", stringify!($kind), "`].")]
        $(#[doc(alias = $go)])+
        pub fn $name(client: kube::Client, resync: impl Into<Option<Duration>>) -> StandaloneInformer<$kind> {
            StandaloneInformer::new(client, resync)
        }
    )+};
}

constructors! {
    new_job_informer: Job for "NewJobInformer",
    new_limit_range_informer: LimitRange for "NewLimitRangeInformer" and "NewInternalLimitRangeInformer",
    new_namespace_informer: Namespace for "NewNamespaceInformer" and "NewInternalNamespaceInformer",
    new_node_informer: Node for "NewNodeInformer",
    new_pod_informer: Pod for "NewPodInformer",
    new_pv_informer: PersistentVolume for "NewPVInformer",
    new_pvc_informer: PersistentVolumeClaim for "NewPVCInformer",
    new_replication_controller_informer: ReplicationController for "NewReplicationControllerInformer",
    new_service_account_informer: ServiceAccount for "NewServiceAccountInformer",
}
