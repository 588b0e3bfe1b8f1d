//! Controllers for the API group discovery.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::api::discovery::v1::EndpointSlice;
pub use remuda_generic as generic;

generic::api_group! {
    endpoint_slice: EndpointSlice,
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
