//! Implements `Shape` and `HasConditions` for the built-in kinds, in each Kubernetes version that has them.

use k8s_openapi::{
    api::{self, apps::v1 as apps, core::v1 as core, flowcontrol::v1 as flowcontrol},
    apiextensions_apiserver::pkg::apis::apiextensions::v1 as apiextensions,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    k8s_if_1_33, k8s_if_1_34, k8s_if_1_36, k8s_if_ge_1_34, k8s_if_ge_1_35, k8s_if_ge_1_36, k8s_if_ge_1_37,
    k8s_if_le_1_34, k8s_if_le_1_36,
    kube_aggregator::pkg::apis::apiregistration::v1 as apiregistration,
};

use crate::{Timestamp, condition_shape, has_conditions};

condition_shape!(
    Condition { type_, status, reason, message, last_transition_time, observed_generation },
    Condition {
        type_: String::new(),
        status: String::new(),
        reason: String::new(),
        message: String::new(),
        last_transition_time: Time(Timestamp::UNIX_EPOCH),
        observed_generation: None,
    }
);

/// For statuses that have their own condition struct. The braces list the struct's fields beyond the usual five.
macro_rules! own_shape {
    ($($status:ty: $condition:ty { $($role:ident),* })+) => {$(
        condition_shape!($condition { type_, status, reason, message, last_transition_time, $($role),* });
        has_conditions!($status { conditions: $condition });
    )+};
}

/// For statuses that hold `metav1.Condition`.
macro_rules! standard_shape {
    ($($status:ty,)+) => {$(
        has_conditions!($status { conditions: Condition });
    )+};
}

own_shape! {
    api::apiserverinternal::v1alpha1::StorageVersionStatus:
        api::apiserverinternal::v1alpha1::StorageVersionCondition { observed_generation }
    api::batch::v1::JobStatus: api::batch::v1::JobCondition {}
    api::certificates::v1::CertificateSigningRequestStatus:
        api::certificates::v1::CertificateSigningRequestCondition { last_update_time }
    apiregistration::APIServiceStatus: apiregistration::APIServiceCondition {}
    apps::DaemonSetStatus: apps::DaemonSetCondition {}
    apps::DeploymentStatus: apps::DeploymentCondition { last_update_time }
    apps::ReplicaSetStatus: apps::ReplicaSetCondition {}
    apps::StatefulSetStatus: apps::StatefulSetCondition {}
    core::NamespaceStatus: core::NamespaceCondition {}
    core::NodeStatus: core::NodeCondition {}
    core::PersistentVolumeClaimStatus: core::PersistentVolumeClaimCondition {}
    core::PodStatus: core::PodCondition { observed_generation }
    core::ReplicationControllerStatus: core::ReplicationControllerCondition {}
    flowcontrol::FlowSchemaStatus: flowcontrol::FlowSchemaCondition {}
    flowcontrol::PriorityLevelConfigurationStatus: flowcontrol::PriorityLevelConfigurationCondition {}
}

condition_shape!(core::ComponentCondition { type_, status, message });
has_conditions!(core::ComponentStatus { conditions: core::ComponentCondition });

standard_shape! {
    api::admissionregistration::v1::ValidatingAdmissionPolicyStatus,
    api::networking::v1::ServiceCIDRStatus,
    api::policy::v1::PodDisruptionBudgetStatus,
    api::resource::v1beta1::AllocatedDeviceStatus,
    api::resource::v1beta2::AllocatedDeviceStatus,
    core::ServiceStatus,
}

k8s_if_1_33! {
    standard_shape! {
        api::admissionregistration::v1beta1::ValidatingAdmissionPolicyStatus,
        api::resource::v1alpha3::AllocatedDeviceStatus,
    }
}

k8s_if_1_34! {
    standard_shape! { api::certificates::v1alpha1::PodCertificateRequestStatus, }
}

k8s_if_ge_1_34! {
    standard_shape! { api::resource::v1::AllocatedDeviceStatus, }
}

k8s_if_le_1_34! {
    use api::storagemigration::v1alpha1::{MigrationCondition, StorageVersionMigrationStatus};

    condition_shape!(MigrationCondition { type_, status, reason, message, last_update_time });
    has_conditions!(StorageVersionMigrationStatus { conditions: MigrationCondition });
    own_shape! {
        apiextensions::CustomResourceDefinitionStatus: apiextensions::CustomResourceDefinitionCondition {}
    }
}

k8s_if_ge_1_35! {
    own_shape! {
        apiextensions::CustomResourceDefinitionStatus:
            apiextensions::CustomResourceDefinitionCondition { observed_generation }
    }
    standard_shape! {
        api::certificates::v1beta1::PodCertificateRequestStatus,
        api::resource::v1alpha3::DeviceTaintRuleStatus,
        api::storagemigration::v1beta1::StorageVersionMigrationStatus,
    }
}

k8s_if_1_36! {
    standard_shape! { api::scheduling::v1alpha2::PodGroupStatus, }
}

k8s_if_ge_1_36! {
    standard_shape! {
        api::resource::v1alpha3::ResourcePoolStatusRequestStatus,
        api::resource::v1beta2::DeviceTaintRuleStatus,
    }
}

k8s_if_le_1_36! {
    own_shape! {
        api::autoscaling::v2::HorizontalPodAutoscalerStatus:
            api::autoscaling::v2::HorizontalPodAutoscalerCondition {}
    }
    standard_shape! { api::networking::v1beta1::ServiceCIDRStatus, }
}

k8s_if_ge_1_37! {
    own_shape! {
        api::autoscaling::v2::HorizontalPodAutoscalerStatus:
            api::autoscaling::v2::HorizontalPodAutoscalerCondition { observed_generation }
    }
    standard_shape! {
        api::certificates::v1::PodCertificateRequestStatus,
        api::lifecycle::v1alpha1::EvictionRequestStatus,
        api::lifecycle::v1alpha1::EvictionStatus,
        api::resource::v1::DeviceTaintRuleStatus,
        api::scheduling::v1alpha3::CompositePodGroupStatus,
        api::scheduling::v1alpha3::PodGroupStatus,
        api::scheduling::v1beta1::PodGroupStatus,
        api::storagemigration::v1::StorageVersionMigrationStatus,
    }
}
