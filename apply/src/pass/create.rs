//! Creates children.

use remuda_rest::{RawObject, Verb};
use serde_json::{Value, value::RawValue};

use super::{Pass, child::Child, compare::with_record, requests::decode, submit::Body, survey::Found};
use crate::{Action, Result, kind::Kinded, merge::glance};

/// A batch ends at this many children, or once it has this many bytes.
const LARGEST_BATCH: (usize, usize) = (8, 64 << 10);

/// A child as it is desired, and the JSON that creates it.
pub(super) struct Prepared {
    desired: Value,
    body: Box<RawValue>,
}

impl Pass<'_> {
    /// How many of the first `children` can go to [`Pass::create_new`].
    pub(super) fn count_new(&self, children: &[Child], kind: &Found) -> usize {
        let is_new = |child: &&Child| {
            !self.memory.children.contains_key(&child.slot)
                && child.kind() == kind.group_kind()
                && !child.awaits_crd
                && kind.is_cached(&child.id.key)
                && kind.get(&child.id.key).is_ok_and(|known| known.is_none())
        };
        let (most, mut room) = LARGEST_BATCH;
        let fits = |child: &&Child| {
            let left = room.saturating_sub(child.entry.json.len());
            std::mem::replace(&mut room, left) > 0
        };
        children.iter().take(most).take_while(is_new).take_while(fits).count()
    }

    /// Creates children that were never here before, and reports each failure.
    ///
    /// All are prepared before the first is sent. While we wait for the server, other processes push our code out of the
    /// processor's caches, and fetching it again costs more than running it.
    pub(super) async fn create_new(&mut self, children: &[Child]) {
        let prepared: Vec<_> = children.iter().map(|child| self.prepare(child)).collect();
        for (child, prepared) in children.iter().zip(prepared) {
            let result = async { self.write(child, None, Some(prepared?)).await }.await;
            self.file(child, result);
            if self.has_lost_owner() {
                break;
            }
        }
    }

    fn prepare(&self, child: &Child) -> Result<Prepared> {
        let mut desired = self.desired(child, None)?;
        Ok(Prepared { body: with_record(child, &mut desired), desired })
    }

    pub(super) async fn create(&mut self, child: &Child, prepared: Option<Prepared>) -> Result<()> {
        let Prepared { desired, body } = prepared.map_or_else(|| self.prepare(child), Ok)?;
        // If it was here before, the garbage collector may have taken it.
        if self.memory.children.contains_key(&child.slot) {
            self.confirm_owner().await?;
        }
        self.hold_back(child, &desired, None).await?;
        let stored = self.submit(child, Body::Create(&body), self.dry_run).await?;
        self.note(Action::Create, &child.id, Vec::new());
        let Some(stored) = stored.filter(|_| !self.dry_run) else { return Ok(()) };
        if !child.referenced {
            self.unreferenced.push(child.id.clone());
        }
        self.created(child, &desired, &stored).await
    }

    /// Follows up a create, as [`Pass::wrote`] does any write.
    pub(super) async fn created(&mut self, child: &Child, desired: &Value, stored: &RawObject) -> Result<()> {
        match glance(child.kind(), desired, stored.as_bytes()) {
            Some(stored) => self.remember_write(child, desired, (stored.uid, stored.version)),
            None => {
                Box::pin(self.wrote(child, desired, decode(stored, Verb::Create, &child.id.resource)?))
                    .await?
            }
        }
        Ok(())
    }
}
