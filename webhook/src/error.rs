//! The errors of this crate, apart from an admission handler's [`Refusal`](crate::Refusal).

use std::path::PathBuf;

use remuda_generic::{ClientError, Key, apply};

/// Why webhooks cannot be set up or maintained, or cannot convert an object. It never holds a private key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The Secret holds data that these webhooks did not write.
    #[error(
        "the Secret {0} holds somebody else's data, and is left alone; name another Secret, delete this one, or mount \
         it and use Certificates::files"
    )]
    ForeignSecret(Key),
    /// Mounted files hold no usable certificate.
    #[error("cannot use the certificate in {}: {cause}", .folder.display())]
    Files {
        /// The folder that holds the files.
        folder: PathBuf,
        /// What is wrong.
        cause: String,
    },
    /// A certificate could not be made.
    #[error("cannot make a certificate: {0}")]
    Certificate(String),
    /// An object could not be converted.
    #[error("{0}")]
    Conversion(String),
    /// The webhook configurations could not be applied.
    #[error(transparent)]
    Apply(#[from] Box<apply::Error>),
    /// A request failed.
    #[error(transparent)]
    Client(#[from] ClientError),
}

impl From<Error> for remuda_operator::Error {
    fn from(error: Error) -> Self {
        Self::Webhooks(Box::new(error))
    }
}
