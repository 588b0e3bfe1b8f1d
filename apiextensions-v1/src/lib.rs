//! Controllers for the API group apiextensions.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionStatus,
};
pub use remuda_generic as generic;

generic::api_group! {
    custom_resource_definition: CustomResourceDefinition { status: CustomResourceDefinitionStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
