//! Controllers for the API group certificates.k8s.io/v1. Start with [`new`].

pub use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestStatus};
pub use remuda_generic as generic;

generic::api_group! {
    certificate_signing_request: CertificateSigningRequest { status: CertificateSigningRequestStatus },
}

/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::Interface as _;
}
