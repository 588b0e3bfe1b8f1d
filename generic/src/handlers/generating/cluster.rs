//! Finds out whether the children are in their parent's cluster. Only then can they have an owner reference to it.

use remuda_rest::{Key, ResourceType, Rest};

use crate::{
    HandlerError,
    support::{Head, Query},
};

/// Whether two connections reach the same cluster. If the clusters' ids cannot be read, it looks for `parent` in both.
/// Skips if the parent was deleted meanwhile.
pub(crate) async fn is_shared(
    parent_client: &Rest,
    child_client: &Rest,
    resource: &ResourceType,
    parent: &Key,
) -> Result<bool, HandlerError> {
    if let Some(ours) = parent_client.cluster_id().await?
        && let Some(theirs) = child_client.cluster_id().await?
    {
        return Ok(ours == theirs);
    }
    // The parent's own cluster is asked last. If the parent is still there, it existed during the first request too.
    let theirs = match child_client.get_opt(resource, parent).await {
        Err(error) if error.is_forbidden() || error.is_not_served() => None,
        found => found?.and_then(|object| Some(Head::parse(object.as_bytes()).ok()?.uid().to_owned())),
    };
    let ours = Query::live_uid(parent_client, resource, parent).await?;
    Ok(Some(ours.ok_or_else(HandlerError::skip)?) == theirs)
}
