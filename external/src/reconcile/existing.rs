//! The steps for a resource whose id is known: reading it, reporting on it, updating it and deleting it.

use remuda_generic::{
    Kind,
    apply::Readiness,
    condition::{HasConditions, Status},
    prelude::*,
};

use super::{READY, Reconcile};
use crate::{Id, Observed, calls::Call, memory::CallResult};

impl<K: Kind, R: Send + Sync + 'static, S: HasConditions + 'static> Reconcile<'_, K, R, S> {
    pub(super) async fn observe(&mut self, id: &Id) -> Result<Option<Observed<R>>, HandlerError> {
        self.take_turn().await?;
        run::again_after(self.handler.options.poll);
        let secret = self.connection().await?.details.clone();
        let request = self.handler.options.external.observe(&self.object, id, &secret);
        let found =
            self.handler.caller.call(Call::Observe, &secret, request).await.map_err(|it| self.report(&it))?;
        run::note(if found.is_some() {
            "the provider has the resource"
        } else {
            "the provider does not show the resource"
        });
        self.memory.absent.take_if(|_| found.is_some());
        Ok(found)
    }

    /// Puts what was read into the status and the Secret.
    pub(super) async fn report_found(&mut self, found: &Observed<R>) -> Result<(), HandlerError> {
        (self.handler.options.fill_status)(&found.resource, self.status);
        let secret = &mut self.connection().await?.details;
        secret.0.extend(found.details.0.clone());
        let (reason, message) = match &found.readiness {
            Readiness::Ready => (None, String::new()),
            Readiness::InProgress(message) => (Some("InProgress"), secret.hide_in(message.clone())),
            Readiness::Failed(message) => (Some("Failed"), secret.hide_in(message.clone())),
        };
        // Whoever waits for `Ready` goes on to read the Secret, so that is saved first.
        self.save_connection().await?;
        READY.set(self.status, reason.is_none(), reason, &message);
        Ok(())
    }

    /// Ends a run that has nothing to do.
    pub(super) fn settle(&mut self, found: &Observed<R>) {
        if let Some(generation) = self.object.meta().generation {
            READY.set_observed_generation(self.status, generation);
        }
        self.memory.last_call = None;
        match found.readiness {
            Readiness::InProgress(_) => run::poll_after(self.next_check()),
            _ => self.memory.waiting_since = None,
        }
    }

    pub(super) async fn maintain(&mut self, id: &Id, found: Observed<R>) -> Result<(), HandlerError> {
        self.report_found(&found).await?;
        if self.id_to_adopt().is_some_and(|other| other != *id) {
            let message = format!(
                "the object has the resource {id}, so it cannot adopt another; remove the annotation {}",
                self.handler.adopt_annotation
            );
            return Err(self.ask_person("AlreadyBound", message));
        }
        let connection = self.connection().await?;
        let secret = connection.details.clone();
        if found.is_up_to_date && !connection.is_password_unsent {
            self.settle(&found);
            return Ok(());
        }
        if matches!(found.readiness, Readiness::InProgress(_)) {
            return Err(self.wait(
                "Updating",
                "the update waits until the provider has finished its work on the resource",
            ));
        }
        self.check_backoff(Call::Update)?;
        self.take_turn().await?;
        let (handler, object) = (self.handler.clone(), self.object.clone());
        Err(self.start_in_background(Call::Update, async move {
            let request = handler.options.external.update(&object, &found.resource, &secret);
            let problem = handler.caller.call(Call::Update, &secret, request).await.err();
            let sent_password = secret.password().ok().filter(|_| problem.is_none()).map(str::to_owned);
            CallResult { problem, sent_password, ..CallResult::default() }
        }))
    }

    /// The run of an object that is being deleted, and whose resource must go with it.
    pub(super) async fn finalize(&mut self) -> Result<(), HandlerError> {
        READY.set(self.status, false, Some("Deleting"), "");
        self.recover().await?;
        if let Some(id) = self.record.id.clone() {
            match self.observe(&id).await? {
                Some(found) => return self.delete(found.resource).await,
                None if self.memory.is_delete_accepted => {}
                None => self.await_absence(self.read_lag(), "Deleting", NOT_SHOWN)?,
            }
            self.handler.recorder.normal(&*self.object, "Deleted", format_args!("the resource {id} is gone"));
        }
        self.memory.is_released = true;
        Ok(())
    }

    async fn delete(&mut self, resource: R) -> Result<(), HandlerError> {
        self.check_backoff(Call::Delete)?;
        self.take_turn().await?;
        let secret = self.connection().await?.details.clone();
        let (handler, object) = (self.handler.clone(), self.object.clone());
        Err(self.start_in_background(Call::Delete, async move {
            let request = handler.options.external.delete(&object, &resource);
            CallResult {
                problem: handler.caller.call(Call::Delete, &secret, request).await.err(),
                ..CallResult::default()
            }
        }))
    }

    /// Succeeds once the resource in the record has been missing for longer than reads can lag.
    pub(super) fn await_absence_of_known(&mut self) -> Result<(), HandlerError> {
        if READY.is_true(self.status) {
            READY.set(
                self.status,
                Status::Unknown,
                Some("NotFound"),
                "the provider no longer shows the resource",
            );
        } else if READY.get_reason(self.status) == Some("NotCreated") {
            READY.set(
                self.status,
                false,
                Some("InProgress"),
                "the provider does not show the new resource yet",
            );
        }
        self.await_absence(self.read_lag(), "NotVisible", NOT_SHOWN)
    }

    /// The error for a resource that somebody else has to provide.
    pub(super) fn not_found(&mut self, id: &Id) -> HandlerError {
        READY.set(self.status, false, Some("NotFound"), "");
        let message = format!(
            "the resource {id} does not exist, and one that is adopted or only observed is never created"
        );
        self.fail("NotFound", message)
    }
}

const NOT_SHOWN: &str = "the provider does not show the resource, and its reads may lag";
