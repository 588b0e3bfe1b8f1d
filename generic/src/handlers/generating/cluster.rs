//! Tells whether the children go into their parent's cluster. Only there can they refer to it.

use remuda_rest::{Key, ResourceType, Rest};

use crate::{
    ClientError,
    support::{Head, Query},
};

/// Whether two connections reach one cluster. `None` if `parent`, the only evidence, has gone.
pub(crate) async fn is_shared(
    parents: &Rest,
    children: &Rest,
    resource: &ResourceType,
    parent: &Key,
) -> Result<Option<bool>, ClientError> {
    if let Some(ours) = parents.cluster_id().await?
        && let Some(theirs) = children.cluster_id().await?
    {
        return Ok(Some(ours == theirs));
    }
    // Asked in this order, a parent that is still there afterwards was there all along.
    let theirs = uid_of(children, resource, parent).await?;
    let ours = Query::live_uid(parents, resource, parent).await?;
    Ok(ours.map(|ours| Some(ours) == theirs))
}

/// `None` if the object cannot be seen.
async fn uid_of(rest: &Rest, resource: &ResourceType, key: &Key) -> Result<Option<String>, ClientError> {
    match rest.get_opt(resource, key).await {
        Err(error) if error.is_forbidden() || error.is_not_served() => Ok(None),
        found => Ok(found?.and_then(|object| Some(Head::parse(object.as_bytes()).ok()?.uid().to_owned()))),
    }
}
