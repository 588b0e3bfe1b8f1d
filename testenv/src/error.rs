//! The errors of this crate.

use std::{path::PathBuf, process::ExitStatus, time::Duration};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why the test environment could not do what was asked. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The servers can be neither downloaded nor built for this operating system and processor.
    #[error(
        "cannot install a control plane for {platform}: only Linux and macOS on x86-64 and Arm64 are supported; set \
         KUBEBUILDER_ASSETS to a folder that holds etcd and kube-apiserver"
    )]
    UnsupportedPlatform {
        /// The operating system and the processor.
        platform: String,
    },
    /// The folder that `KUBEBUILDER_ASSETS` names lacks a program.
    #[error("cannot find {}: put it there, or unset KUBEBUILDER_ASSETS to have it installed", path.display())]
    MissingBinary {
        /// Where the program was expected.
        path: PathBuf,
    },
    /// A package could not be fetched.
    #[error(
        "cannot download {package}: {cause}; set REMUDA_TESTENV_CHANNEL to a mirror of conda-forge, or \
         KUBEBUILDER_ASSETS to a folder that holds etcd and kube-apiserver"
    )]
    Download {
        /// The package's file name.
        package: String,
        /// What went wrong.
        cause: BoxError,
    },
    /// A downloaded package does not have its pinned checksum.
    #[error("cannot install {package}: its SHA-256 checksum is {actual}, not {expected}")]
    Checksum {
        /// The package's file name.
        package: String,
        /// The pinned checksum.
        expected: String,
        /// The checksum of what arrived.
        actual: String,
    },
    /// A server exited by itself, or the Go build of a server failed.
    #[error("{program} ended with {status}; its log ends:\n{log}")]
    Exited {
        /// The program's name.
        program: &'static str,
        /// The program's exit status.
        status: ExitStatus,
        /// The lines of the program's output that show why.
        log: String,
    },
    /// A server kept running but did not begin to serve.
    #[error("{program} is not ready after {waited:?}; its log ends:\n{log}")]
    NotReady {
        /// The server's name.
        program: &'static str,
        /// How long the environment waited.
        waited: Duration,
        /// The last lines of the server's log.
        log: String,
    },
    /// Something that was waited for did not happen.
    #[error("gave up after {waited:?} waiting for: {what}")]
    Timeout {
        /// What was waited for.
        what: String,
        /// For how long.
        waited: Duration,
    },
    /// A request or a file operation failed.
    #[error("cannot {action}: {cause}")]
    Failed {
        /// What was being done.
        action: String,
        /// What went wrong.
        cause: BoxError,
    },
}

/// Turns any error into [`Error::Failed`], which reads "cannot ACTION: CAUSE".
pub(crate) trait Context<T> {
    fn cannot(self, action: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<BoxError>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Into<String>) -> Result<T> {
        self.map_err(|cause| Error::Failed { action: action.into(), cause: cause.into() })
    }
}
