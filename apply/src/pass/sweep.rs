//! Finds the kinds of a set that accepts any kind, and has no owner on which to note them.
//!
//! Every kind is asked whether it has a member of any set, and the sets of one process share that answer for a minute. The
//! few kinds that do are then asked about this set. From there on the set's memory knows.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use remuda_rest::{ResourceType, Rest};
use tokio::time::Instant;

use super::{Pass, requests::has_any};
use crate::{HASH_LABEL, Result, kind::Kinded, memory::KindsInUse, owner::Place};

const SHARED_FOR: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 8;

impl Pass<'_> {
    /// Adds the kinds that have members to the places in the set's memory. `known` kinds are searched anyway.
    pub(super) async fn sweep(&mut self, known: impl Fn(&ResourceType) -> bool) -> Result<()> {
        let apply = self.apply;
        let home = apply.lister_namespace.as_ref().or(apply.only_namespace.as_ref());
        let home = home.or(apply.default_namespace.as_ref());
        let in_use = self.kinds_in_use(home).await?;
        let mut kinds = in_use.kinds.clone();
        kinds.retain(|kind| !known(kind) && (kind.is_namespaced() || !apply.only_namespaced));
        let (found, complete) = probe(apply.rest(), kinds, &self.selector(), home.map(|home| &**home)).await;
        self.memory.places.extend(found.iter().map(|kind| Place::new(kind.gvk(), None)));
        self.memory.swept = in_use.complete && complete;
        Ok(())
    }

    async fn kinds_in_use(&self, home: Option<&Arc<str>>) -> Result<Arc<KindsInUse>> {
        // Held while the server is asked, so that the sets which start together ask once.
        let mut shared = self.apply.shared.memory.kinds_in_use.lock().await;
        let is_current =
            |known: &&Arc<KindsInUse>| known.at.elapsed() < SHARED_FOR && known.home.as_ref() == home;
        if let Some(known) = shared.as_ref().filter(is_current) {
            return Ok(known.clone());
        }
        let (mut kinds, silent) = self.apply.rest().watchable_kinds().await?;
        for (_, error) in &silent {
            tracing::warn!(%error, "an API group does not answer, so nothing in it can be pruned");
        }
        // There are very many events, and they expire by themselves.
        kinds.retain(|kind| !matches!(kind.group_kind(), ("" | "events.k8s.io", "Event")));
        let (kinds, complete) = probe(self.apply.rest(), kinds, HASH_LABEL, home.map(|home| &**home)).await;
        let complete = complete && silent.is_empty();
        let known = KindsInUse { at: Instant::now(), home: home.cloned(), kinds, complete };
        Ok(shared.insert(Arc::new(known)).clone())
    }
}

/// The kinds in which `selector` finds something, and whether each kind answered.
///
/// A kind that may not be listed cannot have been applied either.
async fn probe(
    rest: &Rest,
    kinds: Vec<ResourceType>,
    selector: &str,
    home: Option<&str>,
) -> (Vec<ResourceType>, bool) {
    let ask = async |kind: &ResourceType| match has_any(rest, kind, None, selector).await {
        Err(error) if error.is_forbidden() && kind.is_namespaced() && home.is_some() => {
            has_any(rest, kind, home, selector).await
        }
        other => other,
    };
    let mut found = Vec::new();
    let mut complete = true;
    for batch in kinds.chunks(AT_ONCE) {
        let mut questions = Vec::new();
        for kind in batch {
            questions.push(ask(kind));
        }
        for (kind, answer) in batch.iter().zip(join_all(questions).await) {
            match answer {
                Ok(any) => found.extend(any.then(|| kind.clone())),
                Err(error) if error.is_forbidden() || error.is_not_served() => {}
                Err(error) => {
                    tracing::warn!(%error, "a kind does not answer, so nothing of it can be pruned");
                    complete = false;
                }
            }
        }
    }
    (found, complete)
}
