//! The background task of a rule that keeps acting on Pods or claims.

use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::{Result, admin::has_code};

/// How long a rule waits after a failed request, such as while the server restarts.
const RETRY: Duration = Duration::from_millis(250);

/// Calls `pass` again and again, until the handle is dropped or the present runtime ends.
pub(crate) fn repeat<Pass>(pass: impl Fn() -> Pass + Send + 'static) -> AbortOnDropHandle<()>
where
    Pass: Future<Output = Result<()>> + Send,
{
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            if let Err(error) = pass().await {
                tracing::warn!("{error} (retrying)");
                tokio::time::sleep(RETRY).await;
            }
        }
    }))
}

/// Whether another client changed or deleted the object after it was listed.
pub(crate) fn is_outdated(error: &kube::Error) -> bool {
    has_code(error, 404) || has_code(error, 409)
}
