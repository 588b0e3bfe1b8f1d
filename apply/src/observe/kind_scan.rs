//! Scans every kind in the cluster for objects with a set's hash label, if the set accepts undeclared kinds. The scan
//! is needed only if the set has no owner, whose `kinds-<hash>` annotation would list the kinds.
//!
//! Each kind is first listed for a member of any set, and all sets in the process share that result for a minute. The
//! few kinds that have a member are then listed for this set. Later passes reuse the result, from `SetMemory`.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use remuda_rest::ResourceType;
use tokio::time::Instant;

use super::{AT_ONCE, is_event, members::selector};
use crate::{
    HASH_LABEL, Result,
    format::owner::SearchLocation,
    kind::Kinded,
    memory::{KindsInUse, SetMemory},
    options::Options,
    server::Server,
    set::{Child, PassMode, Set},
};

const SHARED_FOR: Duration = Duration::from_secs(60);

/// Adds the kinds that have members to `memory.locations`, unless the owner's annotation or an earlier scan has them.
pub(crate) async fn scan_kinds(
    server: Server<'_>,
    set: &Set<'_>,
    children: &[Child],
    memory: &mut SetMemory,
) -> Result<()> {
    let options = set.options;
    // A deleted owner needs no scan: its finalizer has removed the children that could outlive it.
    let owner_lists_kinds =
        set.owner.as_ref().is_some_and(|owner| owner.uid.is_some() || set.mode == PassMode::CleanUp);
    if owner_lists_kinds || memory.is_scanned || !options.accepts_any_kind() {
        return Ok(());
    }
    let KindsInUse { mut kinds, complete: saw_all, .. } = Box::pin(kinds_in_use(server, set)).await?;
    let is_searched_anyway = |kind: &ResourceType| {
        options.rules_for(kind.group_kind()).declared
            || children.iter().any(|child| child.kind() == kind.group_kind())
    };
    kinds.retain(|kind| !is_searched_anyway(kind) && (kind.is_namespaced() || !options.only_namespaced));
    let (found, complete) = Box::pin(probe(server, kinds, &selector(set, &[]))).await;
    memory.locations.extend(found.iter().map(|kind| SearchLocation::new(kind.gvk(), None)));
    memory.is_scanned = saw_all && complete;
    Ok(())
}

/// Where to list a kind that may not be listed in all namespaces.
fn fallback_namespace(options: &Options) -> Option<&Arc<str>> {
    options
        .lister_namespace
        .as_ref()
        .or(options.only_namespace.as_ref())
        .or(options.default_namespace.as_ref())
}

async fn kinds_in_use(server: Server<'_>, set: &Set<'_>) -> Result<KindsInUse> {
    let fallback_namespace = fallback_namespace(set.options).cloned();
    // The lock is held during the scan, so that sets which start together scan only once.
    let mut shared = set.shared.kinds_in_use.lock().await;
    let recent = shared.as_ref().filter(|known| known.at.elapsed() < SHARED_FOR);
    if let Some(known) = recent.filter(|known| known.fallback_namespace == fallback_namespace) {
        return Ok(known.clone());
    }
    let (mut kinds, discovery_failures) = server.rest.watchable_kinds().await?;
    for (_, error) in &discovery_failures {
        tracing::warn!(%error, "an API group does not answer, so apply cannot prune its objects");
    }
    kinds.retain(|kind| !is_event(kind));
    let (kinds, complete) = probe(server, kinds, HASH_LABEL).await;
    let complete = complete && discovery_failures.is_empty();
    Ok(shared.insert(KindsInUse { at: Instant::now(), fallback_namespace, kinds, complete }).clone())
}

/// The kinds in which `selector` matches an object, and whether every list succeeded.
///
/// A kind that apply may not list is skipped, since apply cannot have created an object of it either.
async fn probe(server: Server<'_>, kinds: Vec<ResourceType>, selector: &str) -> (Vec<ResourceType>, bool) {
    let fallback_namespace = fallback_namespace(server.options).map(|namespace| &**namespace);
    let ask = async |kind: &ResourceType| match server.has_any(kind, None, selector).await {
        Err(error) if error.is_forbidden() && kind.is_namespaced() && fallback_namespace.is_some() => {
            server.has_any(kind, fallback_namespace, selector).await
        }
        other => other,
    };
    let mut found = Vec::new();
    let mut complete = true;
    for batch in kinds.chunks(AT_ONCE) {
        let mut lists = Vec::new();
        for kind in batch {
            lists.push(ask(kind));
        }
        for (kind, answer) in batch.iter().zip(join_all(lists).await) {
            match answer {
                Ok(any) => found.extend(any.then(|| kind.clone())),
                Err(error) if error.is_forbidden() || error.is_not_served() => {}
                Err(error) => {
                    tracing::warn!(%error, "listing a kind failed, so apply cannot prune its objects");
                    complete = false;
                }
            }
        }
    }
    (found, complete)
}
