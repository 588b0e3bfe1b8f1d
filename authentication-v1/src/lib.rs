//! Clients for the reviews of the API group authentication.k8s.io/v1, which can only be created. Start with [`new`].

pub use k8s_openapi::api::authentication::v1::{SelfSubjectReview, TokenReview, TokenReviewSpec};
pub use remuda_generic as generic;

generic::api_group! {
    create only;
    self_subject_review: SelfSubjectReview,
    token_review: TokenReview,
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
