//! Controllers for the API group autoscaling/v2. Start with [`new`].

pub use k8s_openapi::api::autoscaling::v2::{HorizontalPodAutoscaler, HorizontalPodAutoscalerStatus};
pub use remuda_generic as generic;

generic::api_group! {
    horizontal_pod_autoscaler: HorizontalPodAutoscaler { status: HorizontalPodAutoscalerStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
