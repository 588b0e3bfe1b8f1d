//! Finds out whether the children are in their parent's cluster. Only then can they have an owner reference to it.

use remuda_rest::{Key, ResourceType, Rest, Result};

use crate::support::{Head, Query};

/// Whether two connections reach the same cluster. If the clusters' ids cannot be read, it looks for `parent` in both.
/// `None` if the parent was deleted meanwhile.
pub(crate) async fn is_shared(
    parent_client: &Rest,
    child_client: &Rest,
    resource: &ResourceType,
    parent: &Key,
) -> Result<Option<bool>> {
    if let Some(ours) = parent_client.cluster_id().await?
        && let Some(theirs) = child_client.cluster_id().await?
    {
        return Ok(Some(ours == theirs));
    }
    // The parent's own cluster is asked last. If the parent is still there, it existed during the first request too.
    let theirs = uid_of(child_client, resource, parent).await?;
    let ours = Query::live_uid(parent_client, resource, parent).await?;
    Ok(ours.map(|ours| Some(ours) == theirs))
}

/// `None` if the object cannot be seen.
async fn uid_of(rest: &Rest, resource: &ResourceType, key: &Key) -> Result<Option<String>> {
    match rest.get_opt(resource, key).await {
        Err(error) if error.is_forbidden() || error.is_not_served() => Ok(None),
        found => Ok(found?.and_then(|object| Some(Head::parse(object.as_bytes()).ok()?.uid().to_owned()))),
    }
}
