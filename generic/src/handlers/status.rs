//! Status handlers, which return the status that they want.

use std::{future::Future, sync::Arc, time::Duration};

use futures::{TryFutureExt, future::BoxFuture};
use remuda_condition::Reporter;
use serde::Serialize;

use crate::{
    ControllerMeta, Handler, HandlerError, HandlerResult, Object, Registration, StatusClient, StatusError,
    cache::{Run, version_number},
    support::{Verdict, equivalent, guarded_async},
};

/// Finds an object's status, as `|deployment| &mut deployment.status`.
pub type StatusAccessor<K, S> = fn(&mut K) -> &mut Option<S>;

/// A status handler as a plain function. Async closures and functions are accepted as well.
pub type StatusHandler<K, S> = fn(Arc<K>, S) -> BoxFuture<'static, Result<S, StatusError<S>>>;

/// A status handler's name, and which objects it gets. Any string converts to it.
///
/// ```
/// # use remuda_generic::StatusHandlerOptions;
/// let options = StatusHandlerOptions::new("phase").during_deletion();
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StatusHandlerOptions {
    name: String,
    runs_during_deletion: bool,
    is_previewed: bool,
}

impl StatusHandlerOptions {
    /// A handler of this name, which skips an object that is being deleted.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), runs_during_deletion: false, is_previewed: false }
    }

    /// Also calls the handler for an object that is being deleted. A remove handler may have cleaned up by then, so the
    /// handler must create nothing for such an object.
    #[must_use]
    pub fn during_deletion(self) -> Self {
        Self { runs_during_deletion: true, ..self }
    }

    /// Also calls the handler in a preview, which writes no status. The handler must ask
    /// [`run::is_preview`](crate::run::is_preview) before it changes anything outside the cluster.
    #[must_use]
    pub fn during_preview(self) -> Self {
        Self { is_previewed: true, ..self }
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for StatusHandlerOptions {
    fn from(name: &T) -> Self {
        Self::new(name.as_ref())
    }
}

/// Calls `handler` for each object with its status, and writes the status that it returns if that differs. It skips an
/// object that is being deleted, unless `name` is a [`StatusHandlerOptions`] that asks for those.
///
/// On an error the old status stays, unless the error [carries one](HandlerError::with_status). `condition` turns
/// `True` on success and `False` on failure, and is left as it is after a conflict, a skip or a "not yet" that
/// has neither a reason nor a message.
pub fn register_status_handler<K, S, C, F, Fut>(
    controller: &Arc<C>,
    status: StatusAccessor<K, S>,
    condition: impl Reporter<S>,
    name: impl Into<StatusHandlerOptions>,
    handler: F,
) -> Registration
where
    K: Object,
    S: Clone + Default + Serialize + Send + Sync + 'static,
    C: ControllerMeta<K> + StatusClient<K> + ?Sized + 'static,
    F: FnOnce(Arc<K>, S) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<S, StatusError<S>>> + Send + 'static,
{
    let writer =
        Arc::new(StatusWriter { client: controller.clone(), status, condition: Box::new(condition) });
    let StatusHandlerOptions { name, runs_during_deletion, is_previewed } = name.into();
    let handler = Handler::new(async move |_, object: Option<Arc<K>>| match object {
        Some(object) if runs_during_deletion || object.meta().deletion_timestamp.is_none() => {
            writer.run(object, |object, status| handler(object, status).map_ok(Handled::done)).await
        }
        _ => Ok(None),
    });
    controller.add_handler(&name, Handler { writes_status: size_of::<S>() > 0, is_previewed, ..handler })
}

/// What the status condition is to report.
pub(crate) enum Progress {
    /// All the work is done.
    Done,
    /// The condition stays as it is.
    Unknown,
    /// Something has yet to happen.
    Waiting { reason: &'static str, message: String },
    /// Something has failed that no retry would fix.
    Failed { reason: &'static str, message: String },
}

/// The result of a handler that did not fail.
pub(crate) struct Handled<S> {
    pub status: S,
    pub progress: Progress,
    /// When to run again, if no event would tell of what is awaited.
    pub retry_after: Option<Duration>,
}

impl<S> Handled<S> {
    pub fn done(status: S) -> Self {
        Self { status, progress: Progress::Done, retry_after: None }
    }
}

pub(crate) struct StatusWriter<K, S, C: ?Sized> {
    pub client: Arc<C>,
    pub status: StatusAccessor<K, S>,
    pub condition: Box<dyn Reporter<S>>,
}

impl<K, S, C> StatusWriter<K, S, C>
where
    K: Object,
    S: Clone + Default + Serialize + Send + Sync + 'static,
    C: StatusClient<K> + ?Sized,
{
    pub async fn run<Fut>(&self, object: Arc<K>, handler: impl FnOnce(Arc<K>, S) -> Fut) -> HandlerResult<K>
    where
        Fut: Future<Output = Result<Handled<S>, StatusError<S>>>,
    {
        let (object, old) = self.status_of(object);
        let generation = object.meta().generation;
        let (mut new, error) = match guarded_async(|| handler(object.clone(), old.clone())).await {
            Ok(Handled { mut status, progress, retry_after }) => {
                self.report_progress(&old, &mut status, generation, progress);
                (status, retry_after.map(HandlerError::retry_after))
            }
            Err(StatusError { error, status }) => {
                let mut status = status.map_or_else(|| old.clone(), |status| *status);
                self.report_error(&old, &mut status, generation, &error);
                (status, Some(error))
            }
        };
        self.condition.settle(&old, &mut new);

        let saved = match equivalent(&old, &new) || crate::run::is_preview() {
            true => Ok(None),
            false => {
                report_status_change(&old, &new);
                self.condition.touch(&mut new);
                self.write(object, &old, new).await
            }
        };
        match (error, saved) {
            (Some(error), Ok(_)) => Err(error),
            // A terminal error would stop the retries, so the error of the status write is returned in its place.
            (Some(error), Err(unwritten)) if error.verdict() == Verdict::Failed && !error.is_terminal() => {
                if unwritten.verdict() == Verdict::Failed {
                    tracing::warn!(error = %unwritten, "cannot record a handler's failure in the status");
                }
                Err(error)
            }
            (_, saved) => saved,
        }
    }

    fn report_progress(&self, old: &S, new: &mut S, generation: Option<i64>, progress: Progress) {
        match progress {
            Progress::Done => self.condition.succeeded(new, generation),
            Progress::Unknown => self.condition.keep(old, new),
            Progress::Waiting { reason, message } => {
                self.condition.waiting(new, generation, Some(reason), &message)
            }
            Progress::Failed { reason, message } => {
                self.condition.failed(new, generation, Some(reason), &message)
            }
        }
    }

    fn report_error(&self, old: &S, new: &mut S, generation: Option<i64>, error: &HandlerError) {
        match error.condition_message() {
            Some(message) if error.verdict() == Verdict::NotYet => {
                self.condition.waiting(new, generation, error.reason().or(Some("Waiting")), &message)
            }
            Some(message) => self.condition.failed(new, generation, error.reason(), &message),
            None => self.condition.keep(old, new),
        }
    }

    /// The accessor wants the object mutable, which costs a copy unless this is the only reference.
    pub fn status_of(&self, mut object: Arc<K>) -> (Arc<K>, S) {
        if size_of::<S>() == 0 {
            return (object, S::default());
        }
        let status = (self.status)(Arc::make_mut(&mut object)).clone().unwrap_or_default();
        (object, status)
    }

    async fn write(&self, object: Arc<K>, old: &S, new: S) -> HandlerResult<K> {
        // The handler may have saved the object. Build on that, unless the status was made for another spec or status.
        let saved = successor(&*object).map(|saved| self.status_of(saved));
        let saved = saved.filter(|(saved, status)| {
            saved.meta().generation == object.meta().generation && equivalent(old, status)
        });
        let mut object = Arc::unwrap_or_clone(saved.map_or(object, |(saved, _)| saved));
        *(self.status)(&mut object) = Some(new);
        save_status(&*self.client, object).await
    }
}

pub(super) async fn save_status<K: Object>(
    client: &(impl StatusClient<K> + ?Sized),
    mut object: K,
) -> HandlerResult<K> {
    // The server ignores `managedFields` in a status write, so they need not be sent.
    object.meta_mut().managed_fields = None;
    match client.update_status(&object).await {
        Ok(saved) => Ok(Some(Arc::new(saved))),
        Err(error) if error.is_not_found() && object.meta().deletion_timestamp.is_some() => Ok(None),
        Err(error) if error.is_not_found() || error.is_not_served() => Err(HandlerError::from(format!(
            "{error}; the object is gone, or its CRD has no status subresource"
        ))),
        Err(error) => Err(error.into()),
    }
}

/// `object`, or its newer version if the current run has saved one.
pub(crate) fn latest<K: Object>(object: Arc<K>) -> Arc<K> {
    successor(&*object).unwrap_or(object)
}

fn successor<K: Object>(object: &K) -> Option<Arc<K>> {
    let meta = object.meta();
    let version = meta.resource_version.as_deref().unwrap_or_default();
    let saved = Run::with(|run| run.cached().filter(|_| run.saves() > 0)).flatten();
    let saved = saved.filter(|saved| Some(saved.uid()) == meta.uid.as_deref() && saved.version() != version);
    let newer = saved.filter(|saved| version_number(saved.version()) >= version_number(version));
    newer?.decode().ok()
}

/// Shows the run's observer what has changed. It does so only from the third lap of a loop, so that a key that settles never
/// pays for the comparison.
fn report_status_change(old: &impl Serialize, new: &impl Serialize) {
    Run::with(|run| {
        let observer = run.observer.as_ref().filter(|_| run.history.lineage.laps >= 3)?;
        observer.status_changed(&serde_json::to_value(old).ok()?, &serde_json::to_value(new).ok()?);
        Some(())
    });
}
