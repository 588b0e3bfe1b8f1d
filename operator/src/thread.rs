//! Runs async work on a dedicated thread, so that it goes on while handlers keep the program's runtime busy or blocked.

use std::io;

use tokio::{runtime::Builder, sync::oneshot};

use crate::Error;

/// A thread with a runtime of its own. All tasks and sockets of that runtime end with the work.
pub(crate) struct Thread<T> {
    name: &'static str,
    stop: oneshot::Sender<T>,
    outcome: oneshot::Receiver<Result<(), Error>>,
}

impl<T: Send + 'static> Thread<T> {
    /// `work` must end once its receiver yields: either the message of [`stop`](Self::stop), or an error if this handle
    /// was dropped.
    pub fn spawn<Fut: Future<Output = Result<(), Error>>>(
        name: &'static str,
        work: impl FnOnce(oneshot::Receiver<T>) -> Fut + Send + 'static,
    ) -> Result<Self, Error> {
        let (stop, stopped) = oneshot::channel();
        let (report, outcome) = oneshot::channel();
        let failed = move |cause| Error::Thread { name, cause };
        let body = move || {
            let result =
                Builder::new_current_thread().enable_all().build().map_err(failed).and_then(|runtime| {
                    let result = runtime.block_on(async { work(stopped).await });
                    runtime.shutdown_background();
                    result
                });
            drop(report.send(result));
        };
        std::thread::Builder::new().name(name.to_owned()).spawn(body).map_err(failed)?;
        Ok(Self { name, stop, outcome })
    }

    /// Tells the work to end, and waits until it has.
    pub async fn stop(self, message: T) -> Result<(), Error> {
        drop(self.stop.send(message));
        let panicked = |_| Err(Error::Thread { name: self.name, cause: io::Error::other("it panicked") });
        self.outcome.await.unwrap_or_else(panicked)
    }
}
