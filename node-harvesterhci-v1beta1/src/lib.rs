//! Types and controllers for Harvester's API group node.harvesterhci.io/v1beta1. Start with [`new`].
//!
//! The types read and write what Harvester's own CRDs store. Numbers are `i64`, since those CRDs accept negative ones,
//! and a field that an object lacks reads as its default, since it may have been stored under an older CRD.

mod cloud_init;
mod hugepage;
mod ksmtuned;
mod node_config;

pub use cloud_init::{CloudInit, CloudInitSpec, CloudInitStatus, Rollout};
pub use hugepage::{
    Hugepage, HugepageSpec, HugepageStatus, Meminfo, ThpConfig, ThpDefrag, ThpEnabled, ThpShmemEnabled,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use ksmtuned::{
    KsmdPhase, KsmdRun, Ksmtuned, KsmtunedMode, KsmtunedParameters, KsmtunedSpec, KsmtunedStatus,
};
use kube::CustomResourceExt;
pub use node_config::{
    ConfigStatus, LonghornConfig, NodeConfig, NodeConfigSpec, NodeConfigStatus, NtpConfig,
};
pub use remuda_generic as generic;

generic::api_group! {
    cloud_init: CloudInit { status: CloudInitStatus },
    hugepage: Hugepage { status: HugepageStatus },
    ksmtuned: Ksmtuned { status: KsmtunedStatus },
    node_config: NodeConfig { status: NodeConfigStatus },
}

/// The definitions of the group's kinds, for a cluster that does not have Harvester's.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![CloudInit::crd(), Hugepage::crd(), Ksmtuned::crd(), NodeConfig::crd()]
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
