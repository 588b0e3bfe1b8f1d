//! Where the serving certificate comes from.

pub(crate) mod files;
mod issue;
pub(crate) mod secret;
mod x509;

use std::path::PathBuf;

use remuda_generic::Key;
pub(crate) use x509::{Certificate, Identity, provider};

use crate::{Error, endpoint::namespaced};

/// Where the serving certificate comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Certificates {
    /// The replicas make and renew it, and share it in this Secret.
    #[non_exhaustive]
    Secret {
        /// The Secret.
        key: Key,
    },
    /// Somebody else keeps it in this folder.
    #[non_exhaustive]
    Files {
        /// The folder.
        folder: PathBuf,
    },
}

impl Certificates {
    /// Makes and renews a CA and a certificate in the Secret `NAMESPACE/NAME`, which must be absent, empty or ours.
    pub fn secret(text: &str) -> Result<Self, Error> {
        let invalid = || Error::Invalid(format!("{text:?} names no Secret; write NAMESPACE/NAME"));
        Ok(Self::Secret { key: namespaced(text).ok_or_else(invalid)? })
    }

    /// Reads `tls.crt`, `tls.key` and `ca.crt` in `folder`, and again when they change.
    ///
    /// Without `ca.crt`, each `caBundle` is left to somebody else.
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
