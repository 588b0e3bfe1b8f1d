//! Deletes and recreates a child whose change the server will not make in place.

use serde_json::Value;

use super::{
    Pass,
    child::Child,
    compare::{Forms, with_record},
    make_room::Freeing,
    submit::Body,
};
use crate::{
    Action, Error, FieldChange, Result,
    kind::{GroupKind, JOB, RBAC, SECRET, SERVICE},
};

const BINDINGS: [GroupKind<'static>; 2] = [(RBAC, "RoleBinding"), (RBAC, "ClusterRoleBinding")];
const REPLACED_BY_DEFAULT: [GroupKind<'static>; 7] =
    [("apps", "Deployment"), ("apps", "DaemonSet"), JOB, SERVICE, SECRET, BINDINGS[0], BINDINGS[1]];

/// How the server's validation says that a field of those kinds cannot be changed.
const IMMUTABLE: [&str; 5] = [
    "field is immutable",
    "field is immutable when `immutable` is set",
    "may not change once set",
    "can only be modified in tandem with spec.parallelism",
    "cannot change roleRef",
];

/// The refusal's complaints about fields. A denial by an admission policy names none, and is no reason to go round it.
fn complaints(refusal: &remuda_rest::Error) -> impl Iterator<Item = &str> {
    let details =
        refusal.status().filter(|_| refusal.is_invalid()).and_then(|status| status.details.as_ref());
    let causes = details.into_iter().flat_map(|details| &details.causes);
    causes.filter(|cause| !cause.field.is_empty()).map(|cause| &*cause.message)
}

impl Pass<'_> {
    pub(super) fn calls_for_replacement(&self, child: &Child, refusal: &remuda_rest::Error) -> bool {
        let rules = self.apply.rules_for(child.kind());
        let mut causes = complaints(refusal);
        match rules.reconciler {
            Some(_) => false,
            // Each kind words it differently. That the same object could be created is checked next.
            None if rules.replace => causes.next().is_some(),
            None => {
                REPLACED_BY_DEFAULT.contains(&child.kind())
                    && causes.any(|cause| IMMUTABLE.iter().any(|words| cause.ends_with(words)))
            }
        }
    }

    /// The error for a patch that is refused and leads to no replacement. It names the option if that would help.
    pub(super) async fn explain_refusal(&self, forms: Forms<'_>, refusal: remuda_rest::Error) -> Error {
        let Forms { child, desired, live, .. } = forms;
        let could_replace = self.apply.rules_for(child.kind()).reconciler.is_none()
            && complaints(&refusal).next().is_some()
            && self.trial(child, desired, &[live]).await.is_ok();
        if could_replace { Error::Immutable { object: child.id.clone(), refusal } } else { refusal.into() }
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
        self.trial(child, desired, &[live]).await?;
        if BINDINGS.contains(&child.kind()) && self.draws_rights_from(child, live, desired).await? {
            return Err(Error::OwnRights(id.clone()));
        }
        if self.dry_run {
            self.note(Action::Replace, id, fields);
            return Ok(());
        }
        self.confirm_owner().await?;
        self.delete(id, live).await?;
        let object = with_record(child, &mut desired.clone());
        let freeing = Freeing::from_now();
        let created = loop {
            let result = self.submit(child, Body::Create(&object), false).await;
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
