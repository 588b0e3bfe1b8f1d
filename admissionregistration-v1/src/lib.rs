//! Controllers for the API group admissionregistration.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
    ValidatingAdmissionPolicyStatus, ValidatingWebhookConfiguration,
};
pub use remuda_generic as generic;

generic::api_group! {
    mutating_webhook_configuration: MutatingWebhookConfiguration,
    validating_admission_policy: ValidatingAdmissionPolicy { status: ValidatingAdmissionPolicyStatus },
    validating_admission_policy_binding: ValidatingAdmissionPolicyBinding,
    validating_webhook_configuration: ValidatingWebhookConfiguration,
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
