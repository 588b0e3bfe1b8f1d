//! The hook through which `TestEnv::explore` injects faults into calls outside the cluster. The explorer sets it on each
//! thread of the operator's runtime, so it also reaches spawned tasks.

use std::{cell::OnceCell, fmt::Display, future::pending, sync::Arc, time::Duration};

use super::error::HandlerError;

thread_local! {
    static INJECTOR: OnceCell<Arc<dyn FaultInjector>> = const { OnceCell::new() };
}

/// Awaits a call that changes something. The explorer crashes the operator before and after the call. It also returns an
/// error, once without making the call, and once after making it, as when the answer is lost.
///
/// `name` must be the same in every run, and must hold no secret. [`HandlerError::find`] gives back the call's own error.
pub async fn write<T, E: Into<HandlerError>>(
    name: impl Display,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, HandlerError> {
    with_faults(name, true, call).await
}

/// Like [`write`](fn@write), for a call that changes nothing. The explorer only makes it fail.
pub async fn read<T, E: Into<HandlerError>>(
    name: impl Display,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, HandlerError> {
    with_faults(name, false, call).await
}

/// Returns `wait`, but at most `in_explorer` if the explorer runs this operator.
///
/// Use it for a wait that only a real service needs, such as the minutes after which an unanswered call cannot land.
pub fn shortened(wait: Duration, in_explorer: Duration) -> Duration {
    if is_explored() { wait.min(in_explorer) } else { wait }
}

pub(crate) fn is_explored() -> bool {
    INJECTOR.with(|injector| injector.get().is_some())
}

async fn with_faults<T, E: Into<HandlerError>>(
    name: impl Display,
    is_write: bool,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, HandlerError> {
    let Some(injector) = INJECTOR.with(|injector| injector.get().cloned()) else {
        return call.await.map_err(Into::into);
    };
    let (before, finish) = injector.begin(name.to_string(), is_write);
    before.happen().await?;
    let answer = call.await.map_err(Into::into);
    finish().happen().await?;
    answer
}

/// Decides what happens around each call. The explorer implements it.
pub trait FaultInjector: Send + Sync {
    /// Returns what happens before the call, and a function that says what happens after it.
    fn begin(self: Arc<Self>, name: String, is_write: bool) -> (Fault, Box<dyn FnOnce() -> Fault + Send>);
}

/// What happens before or after a call.
#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// The caller goes on.
    None,
    /// The caller gets an error.
    Error,
    /// The caller never goes on.
    Crash,
}

impl Fault {
    async fn happen(self) -> Result<(), HandlerError> {
        match self {
            Self::None => Ok(()),
            Self::Error => Err("the explorer made this call fail".into()),
            Self::Crash => pending().await,
        }
    }
}

/// Sends the calls that are made on this thread through `injector`.
pub fn inject_faults(injector: Arc<dyn FaultInjector>) {
    INJECTOR.with(|known| drop(known.set(injector)));
}
