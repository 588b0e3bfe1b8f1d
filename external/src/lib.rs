//! Manages one resource outside the cluster, such as a database or a DNS record, for each object of a kind.
//!
//! You implement [`External`], which has the calls to the service that holds the resources, the *provider*. An
//! [`ExternalHandler`] does the rest: the finalizer, saving the id, recovery after a crash, polling for drift, the
//! conditions, and the Secret with the connection details. The page `docs/external.md` has a whole program.

mod calls;
mod connection;
mod details;
mod external;
mod handler;
mod memory;
#[cfg(feature = "mock")]
pub mod mock;
mod provider;
mod reconcile;
mod record;
mod register;

pub use async_trait::async_trait;
pub use details::Details;
pub use external::{CreateError, Created, External, Id, Observed, Policy, Recovery, Token};
pub use handler::ExternalHandler;
pub use provider::{Provider, throttled};
pub use reconcile::{BOUND, READY, SYNCED};
pub use register::RegisterError;

/// The result of a call to a provider.
pub type Result<T, E = remuda_generic::HandlerError> = std::result::Result<T, E>;

/// What an implementation of [`External`] uses, with the prelude of `remuda-generic`.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use crate::{
        BOUND, CreateError, Created, Details, External, ExternalHandler, Id, Observed, Policy, Provider,
        READY, Recovery, Result, SYNCED, Token, async_trait, throttled,
    };
}
