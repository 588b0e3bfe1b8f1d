//! One run of an object. This file reads the object's record and chooses what to do. `existing` has the steps for a
//! resource whose id is known, `create` those that lead to an id, and `pacing` decides when a call may be made.
//!
//! A step that cannot go on returns an error, which may be only a "not yet". The error becomes the condition `Synced`.

mod create;
mod existing;
mod pacing;

use std::sync::Arc;

use remuda_generic::{Kind, condition::HasConditions, prelude::*, rest::ErrorKind};

use crate::{
    Id, Policy, Recovery,
    connection::Connection,
    handler::Registered,
    memory::Memory,
    record::{Guard, Record},
};

/// `True` if the resource could be used when it was last read. A call that fails leaves it as it is.
pub const READY: Cond = Cond::new("Ready");
/// `True` if the last run read the resource, and found nothing to do. Otherwise it says what failed or is awaited.
pub const SYNCED: Cond = Cond::new("Synced");
/// `True` while the object owns a resource, whose id is then the message. If the object loses its annotations, as
/// `kubectl replace` makes it, the id is taken from here.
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
    /// `None` until a step needs the Secret.
    connection: Option<Connection>,
    has_called: bool,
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
            connection: None,
            has_called: false,
            handler,
            object,
            key,
            status,
            memory,
        };
        this.choose().await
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
                false => self.watch_foreign(foreign).await,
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

    /// Sets `self.record`, and saves it if the stored one is out of date. If the object's record was written in another
    /// cluster, returns that instead.
    async fn load_record(&mut self) -> Result<Option<Record>, HandlerError> {
        self.record.home = self.handler.rest.cluster_id().await?.map(str::to_owned);
        let stored = self.handler.records.read(self.object.meta())?;
        let correction = self.memory.correction.as_ref();
        if let Some(correction) =
            correction.filter(|it| stored.as_ref().is_none_or(|stored| *stored == it.mark))
        {
            self.save(correction.truth.clone()).await?;
            self.memory.correction = None;
            return Ok(None);
        }
        self.memory.correction = None;
        let Some(stored) = stored else {
            if let Some(id) = BOUND.get_message(self.status).filter(|_| BOUND.is_true(self.status)) {
                self.save(self.record.with_id(Some(id.into()))).await?;
            }
            return Ok(None);
        };
        if stored.object != self.record.object {
            run::note("the object is a copy, so it ignores the original's resource");
            return Ok(None);
        }
        let is_restored = stored.uid != self.record.uid;
        let is_ours = |home: &String| {
            self.record.home.as_ref() == Some(home) || self.handler.options.former_homes.contains(home)
        };
        if is_restored && !stored.home.as_ref().is_some_and(is_ours) {
            return Ok(Some(stored));
        }
        let home = self.record.home.clone().or(stored.home.clone());
        self.record = Record { uid: self.record.uid.clone(), home, ..stored.clone() };
        if self.record == stored {
            return Ok(None);
        }
        match self.claim(self.record.clone()).await {
            // Another object has adopted the resource since the backup, so this one must not delete it.
            Err(error) if self.is_deleted() && error.reason() == Some(create::CLAIMED) => Ok(Some(stored)),
            saved => saved.map(|()| None),
        }
    }

    /// Saves the record, unless the object has changed since the run read it.
    async fn save(&mut self, record: Record) -> Result<(), HandlerError> {
        self.version = self.handler.records.save(&self.key, &record, Guard::Version(&self.version)).await?;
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

    /// An object from another cluster may be a restore or a copy, and only a person knows which.
    async fn watch_foreign(&mut self, foreign: Record) -> Result<(), HandlerError> {
        let is_only_observed = std::mem::replace(&mut self.policy, Policy::Observe) == Policy::Observe;
        if foreign.id.is_none() && foreign.attempt.is_none() {
            // The original had no resource, so there is nothing to decide. The write runs the object again.
            self.save(self.record.clone()).await?;
            return Err(self.wait("Creating", "the object has no resource yet"));
        }
        if foreign.id.is_some() || is_only_observed {
            let observed = self.only_observe(foreign.id).await;
            if is_only_observed {
                return observed;
            }
        }
        let Registered { records, adopt_annotation, .. } = &**self.handler;
        let (home, record) = (foreign.home.as_deref().unwrap_or("unknown"), &records.annotation);
        let message = format!(
            "this object comes from the cluster {home}, or the operator may not get the Namespace kube-system to tell, so \
             its resource is only observed; if the original object is gone for good, give that cluster to the operator's \
             former_homes, or in one edit set the annotation {adopt_annotation} to the id in {record} and remove {record}; \
             if this is a copy, remove both annotations, and it gets a new resource"
        );
        Err(self.ask_person("OtherCluster", message))
    }

    /// Lets the object go with no call to the provider.
    async fn release_without_delete(&mut self) -> Result<(), HandlerError> {
        // The policy may have changed just before the delete, when the Secret still had its owner reference.
        if self.policy == Policy::Retain {
            self.connection().await?.save(true).await?;
        }
        self.memory.is_released = true;
        Err(HandlerError::skip())
    }

    fn report_bound(&mut self) {
        match &self.record.id {
            Some(id) => BOUND.set(self.status, true, None, id),
            None => BOUND.set(self.status, false, None, ""),
        }
    }

    /// The error for a state that only a person can resolve.
    fn ask_person(&self, reason: &str, message: String) -> HandlerError {
        run::note("a person must decide about the resource; the condition Synced says what to do");
        if SYNCED.get_reason(self.status) != Some(reason) {
            self.handler.recorder.warning(&*self.object, reason, &message);
        }
        HandlerError::terminal(message).with_reason(reason)
    }

    /// The connection Secret, which is read once in a run.
    async fn connection(&mut self) -> Result<&mut Connection, HandlerError> {
        if self.connection.is_none() {
            self.connection = Some(self.read_connection().await?);
        }
        Ok(self.connection.get_or_insert_default())
    }

    async fn read_connection(&mut self) -> Result<Connection, HandlerError> {
        let options = &self.handler.options;
        let Some((name, owner)) = options.secret_name.as_ref().zip(self.object.controller_owner_ref(&()))
        else {
            return Ok(Connection::default());
        };
        let key = Key::new(self.key.namespace().or(options.secret_namespace.as_deref()), &name(&self.object));
        let mut connection = match Connection::read(&self.handler.secrets, &key, owner).await {
            // A Secret that is somebody else's, or whose name is invalid, must not hold up a deletion.
            Err(error) if self.is_deleted() && is_lasting(&error) => Connection::default(),
            read => read?,
        };
        connection.details.0.extend(self.memory.unsaved_details.0.clone());
        let sent = self.memory.sent_password.as_deref();
        connection.is_password_unsent &= sent.is_none() || sent != connection.details.password().ok();
        let needs_password =
            self.policy == Policy::Delete || self.policy == Policy::Retain && !self.is_deleted();
        if options.generates_password && needs_password {
            connection.ensure_password()?;
        }
        Ok(connection)
    }

    async fn save_connection(&mut self) -> Result<(), HandlerError> {
        if !self.is_deleted() {
            let is_retained = self.policy == Policy::Retain;
            self.connection().await?.save(is_retained).await?;
            (self.memory.unsaved_details, self.memory.sent_password) = Default::default();
        }
        Ok(())
    }

    fn id_to_adopt(&self) -> Option<Id> {
        let id = self.object.annotations().get(&self.handler.adopt_annotation)?.trim();
        (!id.is_empty()).then(|| id.into())
    }

    fn is_deleted(&self) -> bool {
        self.object.meta().deletion_timestamp.is_some()
    }
}

/// Whether a retry would not help to read the Secret.
fn is_lasting(error: &HandlerError) -> bool {
    error.find::<ClientError>().is_none_or(|error| matches!(error.kind(), ErrorKind::Invalid(_)))
}
