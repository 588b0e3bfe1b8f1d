//! The two sources of the serving certificate: a Secret that the replicas manage, or mounted files.

pub(crate) mod files;
mod issue;
pub(crate) mod secret;

use std::path::PathBuf;

use remuda_generic::Key;
pub(crate) use remuda_operator::__private::{Certificate, ServingCert};

use crate::{Error, endpoint::namespaced};

/// Where the serving certificate comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Certificates {
    /// The replicas issue and renew the certificate, and share it in a Secret.
    #[non_exhaustive]
    Secret {
        /// The Secret's namespace and name.
        key: Key,
    },
    /// Another tool, such as cert-manager, keeps the certificate in mounted files.
    #[non_exhaustive]
    Files {
        /// The folder that holds the files.
        folder: PathBuf,
    },
}

impl Certificates {
    /// Issues and renews a CA and a certificate in the Secret `NAMESPACE/NAME`. The Secret must be absent, empty, or
    /// written by these webhooks.
    pub fn secret(text: &str) -> Result<Self, Error> {
        let invalid = || Error::Invalid(format!("{text:?} names no Secret; write NAMESPACE/NAME"));
        Ok(Self::Secret { key: namespaced(text).ok_or_else(invalid)? })
    }

    /// Reads `tls.crt`, `tls.key` and `ca.crt` in `folder`, and again when they change.
    ///
    /// Without `ca.crt`, another tool must fill in each `caBundle`.
    pub fn files(folder: impl Into<PathBuf>) -> Self {
        Self::Files { folder: folder.into() }
    }

    pub(crate) fn key(&self) -> Option<&Key> {
        match self {
            Self::Secret { key } => Some(key),
            Self::Files { .. } => None,
        }
    }
}
