//! Creates the desired objects that do not exist. A replacement inherits other writers' fields from the old object.

use remuda_rest::{RawObject, Verb};
use serde_json::{Value, json, value::RawValue};

use super::Executor;
use crate::{
    Action, Result,
    diff::quick_match,
    json,
    kind::{JOB, JOB_TTL},
    plan::{
        Step,
        patch::{self, MergeInput, with_record},
        replace,
    },
    server::{Body, decode, unless_forbidden},
    set::{Child, Set},
};

const MOST_IN_A_BATCH: usize = 8;
/// A batch also ends once it has this many bytes.
const LARGEST_BATCH: usize = 64 << 10;

/// A child's desired object, and the body of its create request.
pub(super) struct Prepared {
    desired: Value,
    body: Box<RawValue>,
}

fn prepare(set: &Set<'_>, child: &Child) -> Result<Prepared> {
    let mut desired = set.desired(child, None)?;
    if child.entry.options.is_created_once {
        // The record leaves out the content, which no later pass maintains.
        let maintained = set.desired(child, Some(&desired))?;
        return Ok(Prepared {
            body: patch::with_record_of(child, &maintained, desired),
            desired: maintained,
        });
    }
    Ok(Prepared { body: with_record(child, &mut desired), desired })
}

/// Prepares the leading creates of `steps`, in reverse order for popping. A failure is `None`, and is reported later.
///
/// While a request is in flight, this code drops out of the CPU's caches, and reloading it costs more than running it.
/// So several bodies are prepared before the first is sent.
pub(super) fn prepare_batch(set: &Set<'_>, steps: &[(&Child, Step)]) -> Vec<Option<Prepared>> {
    let mut batch = Vec::new();
    let mut size = 0;
    for (child, step) in steps.iter().take(MOST_IN_A_BATCH) {
        if !matches!(step, Step::Create) || size >= LARGEST_BATCH {
            break;
        }
        size += child.entry.json.len();
        batch.push(prepare(set, child).ok());
    }
    batch.reverse();
    batch
}

impl<'a> Executor<'a> {
    pub(super) async fn create(&mut self, child: &'a Child, prepared: Option<Prepared>) -> Result<()> {
        let Prepared { desired, body } = prepared.map_or_else(|| prepare(self.set, child), Ok)?;
        // If the child existed before, the garbage collector may have deleted it because the owner is gone.
        if self.memory.children.contains_key(&child.memory_key) {
            Box::pin(self.server.confirm_owner(self.set)).await?;
            Box::pin(self.throttle_repair(child, &desired, None)).await?;
        }
        // An earlier pass may have deleted the child in order to replace it.
        let may_be_replacement = self.memory.replaced(child.memory_key).is_some()
            || replace::takes_replicas_from_pods(self.set, child, &desired);
        let body = match may_be_replacement && !child.entry.options.is_created_once {
            true => Box::pin(self.inherited_body(child, &desired)).await?.unwrap_or(body),
            false => body,
        };
        let stored = self.submit(child, Body::Create(&body)).await?;
        self.report(Action::Create, &child.id, Vec::new(), None);
        let Some(stored) = stored.filter(|_| !self.set.is_dry_run()) else { return Ok(()) };
        if !child.gets_owner_reference {
            self.created_without_reference.push(child);
        }
        self.after_create(child, &desired, &stored).await
    }

    /// The create body with the fields that other writers had set on the replaced object, as far as they are known.
    async fn inherited_body(&mut self, child: &Child, desired: &Value) -> Result<Option<Box<RawValue>>> {
        let object = if let Some(live) = &self.memory.replaced(child.memory_key).cloned() {
            let (action, record) = patch::check_ownership(self.set, child, live)?;
            let adopts = action == Action::Adopt;
            self.replacement(MergeInput { child, record: record.as_ref(), desired, live, adopts }).await?
        } else {
            let replicas = unless_forbidden(self.replicas_of_orphans(child, desired).await)?;
            let Some(replicas) = replicas.flatten() else { return Ok(None) };
            let mut scaled = desired.clone();
            json::set(&mut scaled, &["spec"], "replicas", replicas);
            scaled
        };
        Ok(Some(patch::with_record_of(child, desired, object)))
    }

    /// Like [`Executor::after_write`], with a shortcut for a created object that matches.
    pub(super) async fn after_create(
        &mut self,
        child: &Child,
        desired: &Value,
        stored: &RawObject,
    ) -> Result<()> {
        self.memory.forget_replaced(child.memory_key, None);
        if let Some(stored) = quick_match(child.kind(), desired, stored.as_bytes()) {
            self.remember(child, desired, Some((stored.uid, stored.version))).count_write();
            return Ok(());
        }
        let stored: Value = decode(stored, Verb::Create, &child.id.resource)?;
        let has_ttl = child.kind() == JOB && !stored["spec"][JOB_TTL].is_null();
        Box::pin(self.after_write(child, desired, stored)).await?;
        if has_ttl { Box::pin(self.remove_injected_ttl(child)).await } else { Ok(()) }
    }

    /// Removes the TTL that admission gave a new Job. Otherwise the Job would expire, and the next pass would rerun it.
    async fn remove_injected_ttl(&mut self, child: &Child) -> Result<()> {
        let patch = json!({"spec": {JOB_TTL: null}});
        let stored = self.server.send(&child.id, Body::Patch(&patch)).await?;
        if !decode::<Value>(&stored, Verb::Patch, &child.id.resource)?["spec"][JOB_TTL].is_null() {
            let text = format!(
                "admission insists on spec.{JOB_TTL}, so the Job runs again each time that it expires"
            );
            self.warn(child, text);
        }
        Ok(())
    }
}
