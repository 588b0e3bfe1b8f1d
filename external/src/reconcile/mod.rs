//! One run of an object. This file chooses what to do. `ownership` finds out which resource is the object's, `existing` has
//! the steps for that resource, `create` those that make one, and `pacing` decides when a call may be made.
//!
//! A step that cannot go on returns an error, which may be only a "not yet". The error becomes the condition `Synced`.

mod create;
mod existing;
mod ownership;
mod pacing;
mod preview;
mod secret;

use std::sync::Arc;

use remuda_generic::{Kind, condition::HasConditions, prelude::*};
use tokio::time::Instant;

use crate::{
    Id, Policy, Recovery, connection::Connection, handler::Registered, memory::Memory, record::Record,
};

/// `True` if the resource could be used when it was last read. A call that fails leaves it as it is.
pub const READY: Cond = Cond::new("Ready");
/// `True` if the last run read the resource, and found nothing to do. Otherwise it says what failed or is awaited.
pub const SYNCED: Cond = Cond::new("Synced");
/// `True` while the object owns a resource, whose id is then the message, and `Unknown` while a create is open. If the
/// object loses its annotations, as `kubectl replace` makes it, they are restored from here.
pub const BOUND: Cond = Cond::new("Bound");

pub(crate) struct Reconcile<'a, K, R, S> {
    handler: &'a Arc<Registered<K, R, S>>,
    object: Arc<K>,
    key: Key,
    /// The object's resourceVersion after this run's writes.
    version: String,
    status: &'a mut S,
    memory: &'a mut Memory,
    policy: Policy,
    /// The object's own record. It is empty if the object has none, or a copy of another object's.
    record: Record,
    /// For a copy, the id of the original's resource.
    original: Option<Id>,
    /// The connection Secret, once a step has read it.
    connection: Option<Connection>,
    /// When this run last got a turn to call the provider.
    last_turn: Option<Instant>,
}

impl<'a, K: Kind, R: Send + Sync + 'static, S: HasConditions + 'static> Reconcile<'a, K, R, S> {
    pub async fn run(
        handler: &'a Arc<Registered<K, R, S>>,
        object: Arc<K>,
        status: &'a mut S,
        memory: &'a mut Memory,
    ) -> Result<(), HandlerError> {
        let key = Key::of(&*object);
        let uid = object.uid().unwrap_or_default();
        let mut this = Self {
            record: Record { object: key.to_string(), uid, home: None, id: None, attempt: None },
            version: object.resource_version().unwrap_or_default(),
            policy: handler.options.external.policy(&object),
            original: None,
            connection: None,
            last_turn: None,
            handler,
            object,
            key,
            status,
            memory,
        };
        // Boxed, so that ordinary runs need not carry its state.
        if run::is_preview() { Box::pin(this.preview()).await } else { this.choose().await }
    }

    async fn choose(&mut self) -> Result<(), HandlerError> {
        let finalizer = format!("wrangler.cattle.io/{}", self.handler.options.name);
        if self.memory.is_released || !self.object.finalizers().contains(&finalizer) {
            return Err(HandlerError::skip());
        }
        READY.create_unknown_if_not_exists(self.status);
        self.collect_background_call()?;
        if self.is_deleted() && self.policy != Policy::Delete {
            return self.release_without_delete().await;
        }
        if let Some(foreign) = self.load_record().await? {
            self.report_bound();
            return match self.is_deleted() {
                true => self.release_without_delete().await,
                false => self.observe_from_other_cluster(foreign).await,
            };
        }
        let result = match self.policy {
            Policy::Observe => self.only_observe(self.record.id.clone()).await,
            _ if self.is_deleted() => self.finalize().await,
            _ => self.converge().await,
        };
        self.report_bound();
        result
    }

    async fn converge(&mut self) -> Result<(), HandlerError> {
        self.recover().await?;
        if let Some(id) = self.record.id.clone() {
            match self.observe(&id).await? {
                Some(found) => return self.maintain(&id, found).await,
                None => self.await_absence_of_known()?,
            }
        }
        match self.id_to_adopt() {
            Some(id) => {
                let found = self.adopt(&id).await?;
                self.maintain(&id, found).await
            }
            None => self.create().await,
        }
    }

    /// Saves the record, unless the object has changed since the run read it.
    async fn save(&mut self, record: Record) -> Result<(), HandlerError> {
        self.version = self.handler.records.save(&self.key, &record, Some(&self.version)).await?;
        self.record = record;
        Ok(())
    }

    /// The run for `Policy::Observe`. Without an id in the record, the annotation or the name says which resource is meant.
    async fn only_observe(&mut self, id: Option<Id>) -> Result<(), HandlerError> {
        let named = || match self.handler.options.external.recovery(&self.object) {
            Recovery::Name(id) => Some(id),
            _ => None,
        };
        let Some(id) = id.or_else(|| self.id_to_adopt()).or_else(named) else {
            let message =
                format!("name the resource to observe in the annotation {}", self.handler.adopt_annotation);
            return Err(HandlerError::terminal(message).with_reason("NoId"));
        };
        let found = self.observe(&id).await?.ok_or_else(|| self.not_found(&id))?;
        self.report_found(&found).await?;
        self.settle(&found);
        Ok(())
    }

    /// Lets the object go with no call to the provider.
    async fn release_without_delete(&mut self) -> Result<(), HandlerError> {
        if self.policy == Policy::Retain {
            let id = self.record_in_status().and_then(|record| record.id);
            self.connection().await?.retain_for(id).await?;
        }
        self.memory.is_released = true;
        Err(HandlerError::skip())
    }

    /// The error for a state that only a person can resolve.
    fn ask_person(&self, reason: &str, message: String) -> HandlerError {
        run::note("a person must decide about the resource; the condition Synced says what to do");
        if SYNCED.get_reason(self.status) != Some(reason) {
            self.handler.recorder.warning(&*self.object, reason, &message);
        }
        HandlerError::terminal(message).with_reason(reason)
    }

    fn id_to_adopt(&self) -> Option<Id> {
        let id = self.object.annotations().get(&self.handler.adopt_annotation)?.trim();
        (!id.is_empty()).then(|| id.into())
    }

    fn is_deleted(&self) -> bool {
        self.object.meta().deletion_timestamp.is_some()
    }
}
