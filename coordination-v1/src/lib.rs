//! Controllers for the API group coordination.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::api::coordination::v1::Lease;
pub use remuda_generic as generic;

generic::api_group! {
    lease: Lease,
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
