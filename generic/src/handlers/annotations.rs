//! `pause_on` and `run_now_on`, which let a person steer an object with annotations, and answer in its status.

use std::sync::Arc;

use kube::ResourceExt;

use super::status::save_status;
use crate::{
    ControllerMeta, Handler, Object, Registration, StatusClient,
    cache::{ControlAnnotation, pauses},
    run,
    support::unchanged,
};

/// Annotations by which a person steers a controller. A change of one passes any [`EventFilter`](crate::EventFilter).
pub trait AnnotationExt<K: Object> {
    /// Pauses each object that has `annotation`, with any value but `false`. No other handler of this kind and version gets a
    /// paused object, so its children and finalizers stay as they are, and its deletion waits.
    ///
    /// `report` gets the object and whether it is paused, before the other handlers. The status is written if `report`
    /// changes it. For a kind with no status, pass `|_, _| ()`.
    #[doc(alias = "suspend")]
    fn pause_on(&self, annotation: &str, report: fn(&mut K, bool)) -> Registration;

    /// Runs an object whenever the value of `annotation` changes.
    ///
    /// After the other handlers have run, whether or not they failed, `report` gets the object and the value, and copies
    /// it into the status as a receipt.
    fn run_now_on(&self, annotation: &str, report: fn(&mut K, String)) -> Registration;
}

impl<K: Object, C: ControllerMeta<K> + StatusClient<K> + ?Sized + 'static> AnnotationExt<K> for Arc<C> {
    fn pause_on(&self, annotation: &str, report: fn(&mut K, bool)) -> Registration {
        let control = ControlAnnotation::Pause(annotation.to_owned());
        let handler = reporting_handler(self.clone(), control, move |object, value| {
            let is_paused = value.is_some_and(pauses);
            if is_paused {
                run::note("the object's annotation pauses it, so no other handler runs");
            }
            let mut edited = object.clone();
            report(&mut edited, is_paused);
            Some(edited)
        });
        self.add_handler("pause", handler)
    }

    fn run_now_on(&self, annotation: &str, report: fn(&mut K, String)) -> Registration {
        let control = ControlAnnotation::RunNow(annotation.to_owned());
        let handler = reporting_handler(self.clone(), control, move |object, value| {
            let (request, mut edited) = (value?.to_owned(), object.clone());
            report(&mut edited, request);
            Some(edited)
        });
        self.add_handler("run-now", handler)
    }
}

/// A handler that gives each object and its value of `annotation` to `edit`, and saves the status of the result if that
/// differs.
fn reporting_handler<K: Object>(
    client: Arc<impl StatusClient<K> + ?Sized + 'static>,
    annotation: ControlAnnotation,
    edit: impl Fn(&K, Option<&str>) -> Option<K> + Copy + Send + Sync + 'static,
) -> Handler<K> {
    let name = annotation.name().to_owned();
    let handler = Handler::new(async move |_, object: Option<Arc<K>>| {
        let Some(object) = object else { return Ok(None) };
        match edit(&object, object.annotations().get(&name).map(String::as_str)) {
            Some(edited) if !unchanged(&*object, &edited) => save_status(&*client, edited).await,
            _ => Ok(None),
        }
    });
    Handler { writes_status: true, control: Some(Arc::new(annotation)), ..handler }
}
