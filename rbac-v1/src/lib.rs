//! Controllers for the API group rbac.authorization.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
pub use remuda_generic as generic;

generic::api_group! {
    cluster_role: ClusterRole,
    cluster_role_binding: ClusterRoleBinding,
    role: Role,
    role_binding: RoleBinding,
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
