//! The run of an object in a preview, which reads the resource and tells what an ordinary run would do to it.

use remuda_generic::{Kind, apply::Action, condition::HasConditions, prelude::*};
use tokio::time::Instant;

use super::Reconcile;
use crate::{Policy, Recovery};

impl<K: Kind, R: Send + Sync + 'static, S: HasConditions + 'static> Reconcile<'_, K, R, S> {
    pub(super) async fn preview(&mut self) -> Result<(), HandlerError> {
        // No later run follows, so this one waits for the provider's rate limit.
        self.last_turn = Some(Instant::now());
        if self.load_record().await?.is_some() {
            return Err(self.wait("OtherCluster", "the object comes from another cluster"));
        } else if self.policy == Policy::Observe {
            return self.only_observe(self.record.id.clone()).await;
        } else if self.record.id.is_none() && self.record.attempt.is_some() {
            return Err(self.wait("Creating", "the running operator is creating the resource"));
        }
        let kind = format!("{} resource", self.handler.options.name);
        let mut existing = None;
        if let Some(id) = self.record.id.clone() {
            existing = self.observe(&id).await?.map(|found| (id, found));
        }
        if let Some(id) = self.id_to_adopt().filter(|_| existing.is_none()) {
            self.check_unclaimed(&id)?;
            existing = Some((id.clone(), self.observe(&id).await?.ok_or_else(|| self.not_found(&id))?));
            self.connection().await?.is_password_unsent |= self.handler.options.generates_password;
            run::would_change(Action::Adopt, &kind, &id);
        }
        let Some((id, found)) = existing else {
            if let Recovery::Name(id) = self.handler.options.external.recovery(&self.object) {
                self.check_name_is_free(&id).await?;
            }
            run::would_change(Action::Create, &kind, &self.key);
            return Ok(());
        };
        self.report_found(&found).await?;
        if !found.is_up_to_date || self.connection().await?.is_password_unsent {
            run::would_change(Action::Update, &kind, &id);
        }
        Ok(())
    }
}
