//! Deletes and recreates a child whose change the server will not make in place.

use serde_json::Value;

use super::{Pass, child::Child, compare::with_record};
use crate::{
    Action, Error, FieldChange, Result,
    kind::{GroupKind, JOB, SECRET, SERVICE},
};

const REPLACED_BY_DEFAULT: [GroupKind<'static>; 5] =
    [("apps", "Deployment"), ("apps", "DaemonSet"), JOB, SERVICE, SECRET];

/// How the server's validation says that a field is immutable.
const IMMUTABLE: [&str; 3] =
    ["field is immutable", "field is immutable when `immutable` is set", "may not change once set"];

impl Pass<'_> {
    pub(super) fn calls_for_replacement(&self, child: &Child, refusal: &remuda_rest::Error) -> bool {
        let rules = self.apply.rules_for(child.kind());
        let details =
            refusal.status().filter(|_| refusal.is_invalid()).and_then(|status| status.details.as_ref());
        // A denial by an admission policy names no field, and is no reason to go round it.
        let mut causes =
            details.into_iter().flat_map(|details| &details.causes).filter(|cause| !cause.field.is_empty());
        match rules.reconciler {
            Some(_) => false,
            // Each kind words it differently. That the same object could be created is checked next.
            None if rules.replace => causes.next().is_some(),
            None => {
                REPLACED_BY_DEFAULT.contains(&child.kind())
                    && causes.any(|cause| IMMUTABLE.iter().any(|words| cause.message.ends_with(words)))
            }
        }
    }

    pub(super) async fn replace(
        &mut self,
        child: &Child,
        desired: &Value,
        live: &Value,
        fields: Vec<FieldChange>,
    ) -> Result<()> {
        let id = &child.id;
        if let Some(protection) = self.protection(id, live) {
            return Err(Error::Protected { object: id.clone(), protection });
        }
        // The name is checked last, so a refusal for it means that all else is in order.
        let object = with_record(child, &mut desired.clone());
        match self.post(id, &object, true).await {
            Err(Error::Request(error)) if error.is_already_exists() => {}
            other => drop(other?),
        }
        if self.dry_run {
            self.note(Action::Replace, id, fields);
            return Ok(());
        }
        self.confirm_owner().await?;
        self.delete(id, live).await?;
        match self.post(id, &object, false).await {
            Ok(stored) => {
                self.note(Action::Replace, id, fields);
                self.created(child, desired, &stored).await
            }
            Err(error) => {
                self.note(Action::Delete, id, Vec::new());
                let held = error.request().is_some_and(remuda_rest::Error::is_already_exists);
                Err(if held {
                    Error::Pending { object: id.clone(), awaited: "the deletion of the old object" }
                } else {
                    error
                })
            }
        }
    }
}
