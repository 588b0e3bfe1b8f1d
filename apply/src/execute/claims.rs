//! Grows the PersistentVolumeClaims of a StatefulSet to the sizes in its claim templates, for `with_claim_expansion`.
//!
//! The claims are listed once in each process and after each change of the templates. So a crash loses nothing, and a
//! converged pass makes no request.

use std::time::Duration;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::ListParams;
use remuda_rest::{Key, ResourceType, Verb};
use serde_json::{Value, json};

use super::Executor;
use crate::{
    Action, Amount, FieldChange, ObjectId, Result, json,
    kind::STATEFUL_SET,
    server::{Body, decode, guarded},
    set::{Child, PassMode},
};

const UNBOUND_RECHECK: Duration = Duration::from_secs(30);

impl Executor<'_> {
    /// The caller has written `stage`, so that no StatefulSet still makes claims of the old size.
    pub(super) async fn expand_claims(&mut self, stage: &[Child]) {
        if self.set.mode == PassMode::Inspect || !self.outcome.failures.is_empty() {
            return;
        }
        for child in stage.iter().filter(|child| child.kind() == STATEFUL_SET) {
            let result = self.expand_claims_of(child).await;
            self.outcome.failures.extend(result.err());
        }
    }

    async fn expand_claims_of(&mut self, child: &Child) -> Result<()> {
        let desired = child.entry.parse()?;
        let templates = json::items(&desired["spec"]["volumeClaimTemplates"]);
        let fingerprint = self.set.shared.fingerprint(templates);
        let is_done = self.memory.extras().expanded.get(&child.memory_key) == Some(&fingerprint);
        if is_done || templates.is_empty() || child.entry.options.is_created_once {
            return Ok(());
        }
        let (resource, namespace) = (ResourceType::of::<PersistentVolumeClaim>(), child.id.key.namespace());
        let mut are_all_grown = true;
        // No selector is used, because a StatefulSet finds its claims by name, also those that somebody made beforehand.
        for claim in self.server.list(&resource, namespace, ListParams::default()).await? {
            let claim: Value = decode(&claim, Verb::List, &resource)?;
            let name = json::meta(&claim, "name");
            let template =
                templates.iter().find(|template| is_made_from(name, template, child.id.key.name()));
            let Some(template) = template.filter(|template| is_larger(template, &claim)) else { continue };
            if json::is_terminating(&claim) {
                continue;
            }
            // The server lets only a bound claim grow.
            if claim["status"]["phase"] != "Bound" {
                self.recheck_after(UNBOUND_RECHECK);
                are_all_grown = false;
                continue;
            }
            let id = ObjectId { resource: resource.clone(), key: Key::new(namespace, name) };
            if let Err(error) = self.expand(&id, &claim, size(template)).await {
                self.outcome.failures.push(error);
                are_all_grown = false;
            }
        }
        if are_all_grown {
            self.memory.extras().expanded.insert(child.memory_key, fingerprint);
        }
        Ok(())
    }

    async fn expand(&mut self, id: &ObjectId, claim: &Value, new: &Value) -> Result<()> {
        let patch = json!({"spec": {"resources": {"requests": {"storage": new}}}});
        self.server.send(id, Body::Patch(&guarded(patch, claim))).await?;
        let path = "spec.resources.requests.storage".to_owned();
        let field = FieldChange { path, old: Some(size(claim).to_string()), new: Some(new.to_string()) };
        self.report(Action::Update, id, vec![field], None);
        Ok(())
    }
}

/// A StatefulSet names its claims `<template>-<StatefulSet>-<ordinal>`.
fn is_made_from(claim: &str, template: &Value, stateful_set: &str) -> bool {
    let ordinal = claim.strip_prefix(&format!("{}-{stateful_set}-", json::meta(template, "name")));
    ordinal.is_some_and(|ordinal| ordinal.parse::<u32>().is_ok_and(|number| number.to_string() == ordinal))
}

fn size(claim: &Value) -> &Value {
    &claim["spec"]["resources"]["requests"]["storage"]
}

fn is_larger(template: &Value, claim: &Value) -> bool {
    let amount = |claim| size(claim).to_string().trim_matches('"').parse::<Amount>().ok();
    amount(template).zip(amount(claim)).is_some_and(|(wanted, has)| wanted > has)
}
