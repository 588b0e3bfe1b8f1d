//! Finds out which resource is an object's: from its record, from the copy of that in its status, or by adoption. It also
//! tells a restored object, which keeps its resource, from a copy, which must not touch the original's.

use remuda_generic::{
    Kind,
    condition::{HasConditions, Status},
    prelude::*,
};

use super::{BOUND, Reconcile};
use crate::{
    Id, Observed, Policy,
    handler::Registered,
    record::{Attempt, NO_RESOURCE, Record},
};

const CLAIMED: &str = "ClaimedByOther";
/// Starts the message of `Bound` while a create is open. The attempt follows as JSON.
const OPEN_CREATE: &str = "the id is not known yet; the attempt is ";

impl<K: Kind, R: Send + Sync + 'static, S: HasConditions + 'static> Reconcile<'_, K, R, S> {
    /// Sets `self.record`, and saves it if the stored one is out of date. If the object must leave the resource in its
    /// record alone, returns that record instead.
    pub(super) async fn load_record(&mut self) -> Result<Option<Record>, HandlerError> {
        self.record.home = self.handler.rest.cluster_id().await?.map(str::to_owned);
        let stored = self.handler.records.read(self.object.meta(), &self.record)?;
        let correction = self.memory.correction.as_ref();
        let correction = correction.filter(|it| stored.as_ref().is_none_or(|stored| *stored == it.mark));
        if let Some(replacement) = correction.map(|it| it.replacement.clone()) {
            self.save(replacement).await?;
            self.memory.correction = None;
            return Ok(None);
        }
        self.memory.correction = None;

        let mut bound = self.record_in_status();
        if let Some(stored) = &stored {
            bound.take_if(|bound| bound.id.is_none() || bound.id == stored.id);
            if stored.object != self.record.object {
                run::note("the object is a copy, so it ignores the original's resource");
                self.original.clone_from(&stored.id);
            } else if self.is_from_another_cluster(stored) {
                return Ok(Some(stored.clone()));
            } else {
                let home = self.record.home.clone().or(stored.home.clone());
                self.record = Record { uid: self.record.uid.clone(), home, ..stored.clone() };
            }
        }
        if let Some(bound) = bound
            && self.is_newer_than_record(&bound).await?
        {
            return self.claim(bound).await.map(|()| None);
        }
        let Some(restored) = stored.filter(|it| it.object == self.record.object && *it != self.record) else {
            return Ok(None);
        };
        match self.claim(self.record.clone()).await {
            // Another object has adopted the resource since the backup, so this one must not delete it.
            Err(error) if self.is_deleted() && error.reason() == Some(CLAIMED) => Ok(Some(restored)),
            saved => saved.map(|()| None),
        }
    }

    /// An object with a new UID counts as coming from another cluster, unless its record names this one or a former home.
    fn is_from_another_cluster(&self, stored: &Record) -> bool {
        let is_ours = |home| {
            self.record.home.as_ref() == Some(home) || self.handler.options.former_homes.contains(home)
        };
        stored.uid != self.record.uid && !stored.home.as_ref().is_some_and(is_ours)
    }

    /// The status is newer than the record if somebody has removed the annotation, or has applied an old copy of it. If
    /// both have an id, the record is newer only when the status names a resource that is gone.
    async fn is_newer_than_record(&mut self, bound: &Record) -> Result<bool, HandlerError> {
        let Some(id) = &bound.id else { return Ok(true) };
        Ok(self.record.attempt.is_none()
            && self.claimant(id)?.is_none()
            && (self.record.id.is_none() || self.observe(id).await?.is_some()))
    }

    /// The record as the condition `Bound` repeats it.
    pub(super) fn record_in_status(&self) -> Option<Record> {
        let message = BOUND.get_message(self.status)?;
        if BOUND.is_true(self.status) {
            return Some(self.record.with_id(Some(message.into())));
        }
        let attempt: Attempt = serde_json::from_str(message.strip_prefix(OPEN_CREATE)?).ok()?;
        Some(Record { attempt: Some(attempt), ..self.record.with_id(None) })
    }

    pub(super) fn report_bound(&mut self) {
        let attempt =
            self.record.attempt.clone().and_then(|it| serde_json::to_string(&it.without_spec()).ok());
        match (&self.record.id, attempt) {
            (Some(id), _) => BOUND.set(self.status, true, None, id),
            (None, Some(attempt)) => {
                BOUND.set(self.status, Status::Unknown, None, &format!("{OPEN_CREATE}{attempt}"))
            }
            // A false condition of this name would make an object that only observes look unready.
            (None, None) => BOUND.remove(self.status),
        }
    }

    /// An object from another cluster may be a restore or a copy, and only a person knows which.
    pub(super) async fn observe_from_other_cluster(&mut self, foreign: Record) -> Result<(), HandlerError> {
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

    pub(super) async fn adopt(&mut self, id: &Id) -> Result<Observed<R>, HandlerError> {
        self.check_unclaimed(id)?;
        if self.original.as_ref() == Some(id) {
            let Registered { records, adopt_annotation, .. } = &**self.handler;
            let message = format!(
                "this object is a copy of one that adopted {id}; to give it a new resource, remove the annotation \
                 {adopt_annotation}; to take {id} over, only if the original is gone for good, remove {}",
                records.annotation
            );
            return Err(self.ask_person(CLAIMED, message));
        }
        let found = self.observe(id).await?.ok_or_else(|| self.not_found(id))?;
        if self.handler.options.generates_password {
            self.connection().await?.is_password_unsent = true;
            self.save_connection().await?;
        }
        self.claim(self.record.with_id(Some(id.clone()))).await?;
        self.handler.recorder.normal(&*self.object, "Adopted", format_args!("adopted the resource {id}"));
        Ok(found)
    }

    /// Saves the record, unless another object claims the same id.
    pub(super) async fn claim(&mut self, record: Record) -> Result<(), HandlerError> {
        let Some(id) = record.claimed_id() else { return self.save(record).await };
        let _alone = self.handler.claiming.lock().await;
        self.check_unclaimed(id)?;
        self.save(record).await
    }

    pub(super) fn check_unclaimed(&self, id: &Id) -> Result<(), HandlerError> {
        let Some(other) = self.claimant(id)? else { return Ok(()) };
        let Registered { records, adopt_annotation, .. } = &**self.handler;
        let advice = match self.record.claimed_id() == Some(id) {
            true => format!("set the annotation {} to {NO_RESOURCE}", records.annotation),
            false => format!("choose another name, or remove the annotation {adopt_annotation}"),
        };
        let message =
            format!("the resource {id} belongs to the object {other}; to give this one its own, {advice}");
        Err(self.ask_person(CLAIMED, message))
    }

    /// Another object that claims `id`. The read is tracked, so this object runs again when the other one goes.
    fn claimant(&self, id: &Id) -> Result<Option<Key>, HandlerError> {
        let claimants = self.handler.claims.get_by_index(&self.handler.records.annotation, id)?;
        Ok(claimants.iter().map(|other| Key::of(&**other)).find(|other| *other != self.key))
    }
}
