//! Controllers for the API group policy/v1. Start with [`new`].

pub use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetStatus};
pub use remuda_generic as generic;

generic::api_group! {
    pod_disruption_budget: PodDisruptionBudget { status: PodDisruptionBudgetStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
