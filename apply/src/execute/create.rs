//! Creates children.

use remuda_rest::{RawObject, Verb};
use serde_json::{Value, value::RawValue};

use super::Executor;
use crate::{
    Action, Result,
    diff::quick_match,
    plan::{Step, patch::with_record},
    server::{Body, decode},
    set::{Child, Set},
};

const MOST_IN_A_BATCH: usize = 8;
/// A batch also ends once it has this many bytes.
const LARGEST_BATCH: usize = 64 << 10;

/// A child as it is desired, and the JSON that creates it.
pub(super) struct Prepared {
    desired: Value,
    body: Box<RawValue>,
}

fn prepare(set: &Set<'_>, child: &Child) -> Result<Prepared> {
    let mut desired = set.desired(child, None)?;
    Ok(Prepared { body: with_record(child, &mut desired), desired })
}

/// Prepares the creates with which `steps` begin, the first of them last. One that fails is left to fail at its turn.
///
/// While we wait for the server, other processes push our code out of the processor's caches, and fetching it again costs
/// more than running it. So several are prepared before the first is sent.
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
        // If it was here before, the garbage collector may have taken it.
        if self.memory.children.contains_key(&child.slot) {
            Box::pin(self.server.confirm_owner(self.set)).await?;
            Box::pin(self.hold_back(child, &desired, None)).await?;
        }
        let stored = self.submit(child, Body::Create(&body)).await?;
        self.note(Action::Create, &child.id, Vec::new());
        let Some(stored) = stored.filter(|_| !self.set.is_dry_run()) else { return Ok(()) };
        if !child.referenced {
            self.unreferenced.push(child);
        }
        self.created(child, &desired, &stored).await
    }

    /// Follows up a create, as [`Executor::wrote`] does any write.
    pub(super) async fn created(&mut self, child: &Child, desired: &Value, stored: &RawObject) -> Result<()> {
        match quick_match(child.kind(), desired, stored.as_bytes()) {
            Some(stored) => drop(self.remember_write(child, desired, (stored.uid, stored.version))),
            None => {
                Box::pin(self.wrote(child, desired, decode(stored, Verb::Create, &child.id.resource)?))
                    .await?
            }
        }
        Ok(())
    }
}
