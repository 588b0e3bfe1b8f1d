//! Why an attempt did not end in a retired version.

use remuda_rest::Error as ClientError;

#[derive(Debug, thiserror::Error)]
pub(super) enum Obstacle {
    #[error("there is no such CRD")]
    Absent,
    #[error("it is the storage version; make another version that first")]
    StillStorage,
    #[error("the CRD serves no other version, through which to write the objects")]
    NothingServed,
    #[error("the API server does not store {0} yet")]
    ServerBehind(String),
    #[error("the CRD's storage version may have changed during the rewrite")]
    StorageChanged,
    #[error("{count} of its objects could not be rewritten, such as: {first}")]
    Refused { count: usize, first: ClientError },
    #[error(transparent)]
    Request(#[from] ClientError),
}
