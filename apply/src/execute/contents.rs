//! Lists the objects in a Namespace, or of a CRD's kind, before apply deletes the Namespace or the CRD.
//! `plan::contents` checks each object, and the listing stops at the first one that must not be lost.

use futures::future::join_all;
use kube::api::ListParams;
use serde_json::Value;

use crate::{
    KeepReason, Result,
    kind::{CRD, Kinded, PVC},
    observe::{AT_ONCE, is_event},
    plan::contents::{self, Contents},
    readiness::true_condition,
    server::Server,
};

/// Why the Namespace or the CRD must be kept, if it must. A forbidden list is one such reason.
pub(crate) async fn check_contents(
    server: Server<'_>,
    contents: &Contents<'_>,
) -> Result<Option<KeepReason>> {
    let found = match contents.holder.id.kind() {
        CRD => of_crd(server, contents).await,
        _ => in_namespace(server, contents).await,
    };
    match found {
        Err(error) if error.request().is_some_and(|error| error.is_forbidden()) => {
            Ok(Some(KeepReason::Unchecked(error.to_string())))
        }
        other => other,
    }
}

async fn of_crd(server: Server<'_>, contents: &Contents<'_>) -> Result<Option<KeepReason>> {
    let crd = &contents.holder.live;
    let Some(kind) = contents::kind_of(crd) else {
        return Ok(Some(KeepReason::Unchecked("the CRD serves no version".to_owned())));
    };
    let reason_to_keep = |object: &Value| contents.reason_to_keep(&kind, object, &[]);
    match server.find(&kind, None, ListParams::default(), reason_to_keep).await {
        // If the server has never served the kind, there can be no objects.
        Err(error) if error.is_not_served() && true_condition(crd, "Established").is_none() => Ok(None),
        other => other,
    }
}

async fn in_namespace(server: Server<'_>, contents: &Contents<'_>) -> Result<Option<KeepReason>> {
    let namespace = Some(contents.holder.id.key.name());
    let (mut kinds, mut discovery_failures) = server.rest.watchable_kinds().await?;
    kinds.retain(|kind| kind.is_namespaced() && !is_event(kind));
    // PVCs are listed first: they hold data, so a PVC is the most useful reason to report.
    kinds.sort_by_key(|kind| kind.group_kind() != PVC);
    for batch in kinds.chunks(AT_ONCE) {
        let mut lists = Vec::new();
        for kind in batch {
            let reason_to_keep = |object: &Value| contents.reason_to_keep(kind, object, &kinds);
            lists.push(server.find(kind, namespace, ListParams::default(), reason_to_keep));
        }
        for found in join_all(lists).await {
            match found {
                Ok(None) => {}
                // The kind's CRD has just been deleted, and its objects with it.
                Err(error) if error.is_not_served() => {}
                other => return other,
            }
        }
    }
    discovery_failures.pop().map_or(Ok(None), |(_, error)| Err(error.into()))
}
