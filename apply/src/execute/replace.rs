//! Deletes and recreates a child whose change the server will not make in place, once a trial shows that it can be created.

use std::{net::IpAddr, time::Duration};

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::api::ListParams;
use remuda_rest::{Error as RequestError, ResourceType};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Executor,
    submit::{PATIENCE, POLL},
};
use crate::{
    Action, CachedObject, Error, FieldChange, Result,
    error::OLD_OBJECT,
    plan::{
        patch::{Forms, with_record},
        quota, removal, replace,
        room::{self, Need, Room},
    },
    server::{Body, Listed},
    set::Child,
};

/// Paces the attempts at a write for which room was just made. The cluster counts quota a moment after a delete.
pub(super) struct Freeing(Instant);

impl Freeing {
    /// What an earlier pass deleted is not waited for.
    pub fn start(has_deleted: bool) -> Self {
        Self(Instant::now() + if has_deleted { PATIENCE } else { Duration::ZERO })
    }

    /// Waits a little and returns `None` if another attempt may end better than `result`.
    pub async fn settle<T>(&self, child: &Child, result: Result<T>) -> Option<Result<T>> {
        if !matches!(&result, Err(Error::Request(refusal)) if room::is_lacking(refusal)) {
            return Some(result);
        }
        if Instant::now() >= self.0 {
            let awaited = "the cluster to free what a deleted object holds";
            return Some(Err(Error::Pending { object: child.id.clone(), awaited }));
        }
        sleep(POLL).await;
        None
    }
}

impl Executor<'_> {
    pub(super) async fn replace(&mut self, forms: Forms<'_>, fields: Vec<FieldChange>) -> Result<()> {
        let Forms { child, desired, live, .. } = forms;
        let id = &child.id;
        if let Some(protection) = removal::protection(self.set, id, live) {
            return Err(Error::Protected { object: id.clone(), protection });
        }
        self.trial_of_replacement(forms).await?;
        if replace::BINDINGS.contains(&child.kind()) && self.server.caller_depends_on(id, live).await? {
            return Err(Error::OwnRights(id.clone()));
        }
        if self.set.is_dry_run() {
            self.note(Action::Replace, id, fields);
            self.saw_answer(child, None);
            return Ok(());
        }
        self.server.confirm_owner(self.set).await?;
        self.server.delete(id, live).await?;
        let object = with_record(child, &mut desired.clone());
        let freeing = Freeing::start(true);
        let created = loop {
            let result = self.submit(child, Body::Create(&object)).await;
            if let Some(result) = freeing.settle(child, result).await {
                break result;
            }
        };
        match created {
            Ok(stored) => {
                self.note(Action::Replace, id, fields);
                let Some(stored) = stored else { return Ok(()) };
                self.created(child, desired, &stored).await
            }
            Err(error) => {
                self.note(Action::Delete, id, Vec::new());
                let is_held = error.request().is_some_and(RequestError::is_already_exists);
                Err(if is_held { Error::Pending { object: id.clone(), awaited: OLD_OBJECT } } else { error })
            }
        }
    }

    /// The error for a patch that is refused and leads to no replacement. It names the option if that would help.
    pub(super) async fn explain_refusal(&self, forms: Forms<'_>, refusal: RequestError) -> Error {
        let child = forms.child;
        match replace::is_conceivable(self.set, child, &refusal)
            && self.trial_of_replacement(forms).await.is_ok()
        {
            true => Error::Immutable { object: child.id.clone(), refusal },
            false => refusal.into(),
        }
    }

    async fn trial_of_replacement(&self, Forms { child, desired, live, .. }: Forms<'_>) -> Result<()> {
        let need = Need { id: child.id.clone(), desired: desired.clone(), own: Some(live.clone()) };
        self.trial(child, need, &mut Room::new(&[])).await
    }

    /// Checks by a dry run that the child could be created, once its own object and what `room` lets go are gone.
    pub(super) async fn trial(&self, child: &Child, need: Need, room: &mut Room<'_>) -> Result<()> {
        let (mut object, addresses) = room.reserve(&need);
        for address in addresses {
            self.refuse_if_taken(child, address).await?;
        }
        match self.probe(child, Body::Create(&with_record(child, &mut object))).await {
            // The name is checked last, so a refusal for it means that all else is in order.
            Err(Error::Request(refusal)) if refusal.is_already_exists() => {}
            Err(Error::Request(refusal)) if quota::is_exceeded(&refusal) => {
                let quotas = self.quotas(child).await?;
                let limits = quota::limits(&child.id.resource, &need.desired, &refusal, quotas.as_deref());
                if !room.fit(&need, &limits) {
                    return Err(refusal.into());
                }
            }
            other => drop(other?),
        }
        room.admit(need);
        Ok(())
    }

    /// `None` if they may not be read.
    async fn quotas(&self, child: &Child) -> Result<Option<Vec<Value>>> {
        let resource = ResourceType::of::<ResourceQuota>();
        match self.server.list(&resource, child.id.key.namespace(), ListParams::default()).await {
            Err(Error::Request(error)) if error.is_forbidden() => Ok(None),
            found => Ok(found?.iter().map(|quota| quota.decode().ok()).collect()),
        }
    }

    async fn refuse_if_taken(&self, child: &Child, address: IpAddr) -> Result<()> {
        let resource = &child.id.resource;
        let selection = ListParams::default().fields(&format!("spec.clusterIP={address}"));
        let found = match self.server.list(resource, None, selection.clone()).await {
            Err(Error::Request(error)) if error.is_forbidden() => {
                self.server.list(resource, child.id.key.namespace(), selection).await
            }
            other => other,
        };
        let Some(holder) = found?.pop() else { return Ok(()) };
        let holder = Listed::new(resource, holder)?;
        Err(Error::invalid(&child.id, format_args!("Service {} has its address {address}", holder.key())))
    }
}
