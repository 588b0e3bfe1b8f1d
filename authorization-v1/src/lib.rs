//! Clients for the reviews of the API group authorization.k8s.io/v1, which can only be created. Start with [`new`].

pub use k8s_openapi::api::authorization::v1::{
    LocalSubjectAccessReview, NonResourceAttributes, ResourceAttributes, SelfSubjectAccessReview,
    SelfSubjectAccessReviewSpec, SelfSubjectRulesReview, SelfSubjectRulesReviewSpec, SubjectAccessReview,
    SubjectAccessReviewSpec,
};
pub use remuda_generic as generic;

generic::api_group! {
    create only;
    local_subject_access_review: LocalSubjectAccessReview,
    self_subject_access_review: SelfSubjectAccessReview,
    self_subject_rules_review: SelfSubjectRulesReview,
    subject_access_review: SubjectAccessReview,
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
