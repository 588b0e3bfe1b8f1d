//! Keeps code that may block off the runtime's threads.

use std::{future::Future, thread};

use tokio::{runtime::Handle, sync::oneshot};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

/// Drives `task` on a new thread, within the present runtime. Dropping the future ends the task at its next await.
/// `counted` is held until the thread has dropped the task.
///
/// A thread of the blocking pool would keep the runtime from shutting down for as long as `task` blocks.
pub(super) async fn on_own_thread(
    name: &str,
    counted: TaskTrackerToken,
    task: impl Future<Output = ()> + Send + 'static,
) {
    let (runtime, dropped) = (Handle::current(), CancellationToken::new());
    let _guard = dropped.clone().drop_guard();
    let ((give, take), (alive, ended)) = (oneshot::channel(), oneshot::channel::<()>());
    let spawned = thread::Builder::new().name(name.into()).spawn(move || {
        let _alive = (alive, counted);
        runtime.block_on(async {
            if let Ok(task) = take.await {
                tokio::select! { biased; () = dropped.cancelled() => {}, () = task => {} }
            }
        });
    });
    if let Err(error) = spawned {
        tracing::warn!(%error, "cannot start a thread for an event handler, so it shares the runtime's");
    }
    match give.send(task) {
        Ok(()) => drop(ended.await),
        Err(task) => task.await,
    }
}
