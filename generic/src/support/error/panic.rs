//! Makes a panic in a user's code a failure of that call alone.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::FutureExt;

use crate::HandlerError;

/// The panic's own message may quote anything, so it is left to the panic hook and kept out of logs and conditions.
#[derive(Debug, thiserror::Error)]
#[error("panicked; the panic's message is on standard error")]
pub(crate) struct Panicked;

fn panicked<E: From<HandlerError>>() -> E {
    HandlerError::from(Panicked).into()
}

/// Calls a user's function, and makes a panic an error.
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T, HandlerError>) -> Result<T, HandlerError> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(panicked()))
}

/// [`guarded`] for a function that returns a future.
pub(crate) async fn guarded_async<T, E, Fut>(call: impl FnOnce() -> Fut) -> Result<T, E>
where
    E: From<HandlerError>,
    Fut: Future<Output = Result<T, E>>,
{
    AssertUnwindSafe(async { call().await }).catch_unwind().await.unwrap_or_else(|_| Err(panicked()))
}
