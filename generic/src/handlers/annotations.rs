//! `pause_on` and `run_now_on`, which let a person steer an object with annotations, and answer in its status.

use std::sync::Arc;

use kube::ResourceExt;

use crate::{
    ControllerMeta, Handler, HandlerResult, Object, Registration, StatusClient,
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
        self.add_handler("pause", pause_handler(self.clone(), annotation, report))
    }

    fn run_now_on(&self, annotation: &str, report: fn(&mut K, String)) -> Registration {
        self.add_handler("run-now", receipt_handler(self.clone(), annotation, report))
    }
}

fn pause_handler<K: Object>(
    client: Arc<impl StatusClient<K> + ?Sized + 'static>,
    annotation: &str,
    report: fn(&mut K, bool),
) -> Handler<K> {
    let name = annotation.to_owned();
    let handler = Handler::new(async move |_, object: Option<Arc<K>>| {
        let Some(object) = object else { return Ok(None) };
        let is_paused = object.annotations().get(&name).is_some_and(|value| pauses(value));
        if is_paused {
            run::note("the object's annotation pauses it, so no other handler runs");
        }
        edit_status(&*client, &object, |object| report(object, is_paused)).await
    });
    let control = Some(Arc::new(ControlAnnotation::Pause(annotation.to_owned())));
    Handler { writes_status: true, control, ..handler }
}

fn receipt_handler<K: Object>(
    client: Arc<impl StatusClient<K> + ?Sized + 'static>,
    annotation: &str,
    report: fn(&mut K, String),
) -> Handler<K> {
    let name = annotation.to_owned();
    let handler = Handler::new(async move |_, object: Option<Arc<K>>| {
        let Some(object) = object else { return Ok(None) };
        let Some(request) = object.annotations().get(&name) else { return Ok(None) };
        edit_status(&*client, &object, |object| report(object, request.clone())).await
    });
    let control = Some(Arc::new(ControlAnnotation::RunNow(annotation.to_owned())));
    Handler { writes_status: true, control, ..handler }
}

async fn edit_status<K: Object>(
    client: &(impl StatusClient<K> + ?Sized),
    object: &K,
    edit: impl FnOnce(&mut K),
) -> HandlerResult<K> {
    let mut edited = object.clone();
    edit(&mut edited);
    if unchanged(object, &edited) {
        return Ok(None);
    }
    super::status::save_status(client, edited).await
}
