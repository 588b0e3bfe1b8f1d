//! Controllers for the API group scheduling.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::api::scheduling::v1::PriorityClass;
pub use remuda_generic as generic;

generic::api_group! {
    priority_class: PriorityClass,
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
