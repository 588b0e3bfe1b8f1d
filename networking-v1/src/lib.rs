//! Controllers for the API group networking.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::api::networking::v1::{
    IPAddress, Ingress, IngressClass, IngressStatus, NetworkPolicy, ServiceCIDR, ServiceCIDRStatus,
};
pub use remuda_generic as generic;

generic::api_group! {
    ingress: Ingress { status: IngressStatus },
    ingress_class: IngressClass,
    ip_address: IPAddress,
    network_policy: NetworkPolicy,
    service_cidr: ServiceCIDR { status: ServiceCIDRStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
