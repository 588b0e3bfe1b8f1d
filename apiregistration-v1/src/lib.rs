//! Controllers for the API group apiregistration.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::{APIService, APIServiceStatus};
pub use remuda_generic as generic;

generic::api_group! {
    api_service: APIService { status: APIServiceStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
