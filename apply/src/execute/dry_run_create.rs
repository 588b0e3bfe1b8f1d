//! Checks by a dry-run create that a desired object could be created, before apply deletes anything to replace that
//! object or to make room for it.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::api::ListParams;
use remuda_rest::ResourceType;
use serde_json::Value;

use super::Executor;
use crate::{
    CachedObject, Error, Result,
    plan::{
        capacity::{EarlyDeletes, PlannedWrite},
        patch::with_record_of,
        quota,
    },
    server::{Body, ListedObject, unless_forbidden},
    set::Child,
};

impl Executor<'_> {
    /// Fails unless the child could be created once its live object and the members in `early` are gone.
    ///
    /// `recorded` is the object to put into the last-applied record.
    pub(super) async fn dry_run_create(
        &mut self,
        child: &Child,
        planned: PlannedWrite,
        recorded: &Value,
        early: &mut EarlyDeletes<'_>,
    ) -> Result<()> {
        let (object, addresses) = early.reserve(&planned);
        for address in addresses {
            self.refuse_if_taken(child, address).await?;
        }
        match self.probe(child, Body::Create(&with_record_of(child, recorded, object))).await {
            // The server checks the name last, so `AlreadyExists` means that everything else is valid.
            Err(Error::Request(refusal)) if refusal.is_already_exists() => {}
            Err(Error::Request(refusal)) if quota::is_exceeded(&refusal) => {
                let quotas = self.quotas(child).await?;
                let limits = quota::limits(&child.id.resource, &planned.desired, &refusal, quotas.as_deref());
                if !early.fit(&planned, &limits) {
                    return Err(refusal.into());
                }
            }
            other => drop(other?),
        }
        early.admitted.push(planned);
        Ok(())
    }

    /// The ResourceQuotas of the child's namespace. `None` if they may not be read.
    async fn quotas(&self, child: &Child) -> Result<Option<Vec<Value>>> {
        let resource = ResourceType::of::<ResourceQuota>();
        let found = self.server.list(&resource, child.id.key.namespace(), ListParams::default()).await;
        Ok(unless_forbidden(found)?.and_then(|all| all.iter().map(|quota| quota.decode().ok()).collect()))
    }

    /// Fails if another Service has this cluster IP.
    async fn refuse_if_taken(&self, child: &Child, address: IpAddr) -> Result<()> {
        let resource = &child.id.resource;
        let selection = ListParams::default().fields(&format!("spec.clusterIP={address}"));
        let mut found = match unless_forbidden(self.server.list(resource, None, selection.clone()).await)? {
            Some(found) => found,
            None => self.server.list(resource, child.id.key.namespace(), selection).await?,
        };
        let Some(holder) = found.pop() else { return Ok(()) };
        let holder = ListedObject::new(resource, holder)?;
        Err(Error::invalid(&child.id, format_args!("Service {} has its address {address}", holder.key())))
    }
}
