//! The finalizer that holds a parent while it has children that the garbage collector cannot reach.

use kube::api::{Patch, PatchParams};
use remuda_apply::name;
use remuda_rest::{Key, Representation, ResourceType, Rest};
use serde_json::json;

use crate::{
    ClientError, FieldSelector, Kind, Selector, SharedControllerFactory, selector::is_qualified_name,
    store::Head, wire::Query,
};

const PREFIX: &str = "objectset.rio.cattle.io/cleanup";
const ATTEMPTS: usize = 10;

/// Stored on parents, so it must never change. A name that a finalizer cannot hold is replaced by its digest.
pub(super) fn finalizer_for(handler: &str) -> String {
    let readable = format!("{PREFIX}-{handler}");
    if is_qualified_name(&readable) { readable } else { format!("{PREFIX}.{}", name::hex(handler, 32)) }
}

/// Takes the finalizer of the generating handler `name` off every `K` in the factory's namespaces, and tells how many
/// had it. Call it, with the handler stopped, before handing back to Go wrangler or dropping the handler.
pub async fn remove_generating_finalizer<K: Kind>(
    factory: &SharedControllerFactory,
    name: &str,
) -> Result<usize, ClientError> {
    let (resource, finalizer, rest) = (ResourceType::of::<K>(), finalizer_for(name), factory.rest());
    let settings = factory.core.context.options.settings_for(&resource);
    let mut held = Vec::new();
    for namespace in settings.namespaces.map_or(vec![None], |all| all.into_iter().map(Some).collect()) {
        let (labels, fields) = (Selector::everything(), FieldSelector::everything());
        let query = Query {
            resource: resource.clone(),
            namespace,
            labels,
            fields,
            representation: Representation::Metadata,
        };
        let note = |held: &mut Vec<Key>, head: &Head<'_>, _: &[u8]| {
            held.extend(head.finalizers().any(|other| other == finalizer).then(|| head.key()))
        };
        held.extend(query.pages(rest, settings.page_size, Vec::new, note).await?.0);
    }
    for key in &held {
        let mut attempt = 1;
        while let Err(error) = take_off(rest, &resource, key, &finalizer).await {
            match error {
                error if error.is_not_found() => break,
                error if error.is_conflict() && attempt < ATTEMPTS => attempt += 1,
                error => return Err(error),
            }
        }
    }
    Ok(held.len())
}

async fn take_off(
    rest: &Rest,
    resource: &ResourceType,
    key: &Key,
    finalizer: &str,
) -> Result<(), ClientError> {
    let live = rest.get(resource, key).await?;
    let head = Head::parse(live.as_bytes())
        .map_err(|error| ClientError::new(format_args!("read {resource} {key}"), error.into()))?;
    let others: Vec<_> = head.finalizers().filter(|other| *other != finalizer).collect();
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": head.version(), "finalizers": others}}));
    rest.patch(resource, key, None, &patch, &PatchParams::default()).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_gives_a_valid_and_stable_finalizer() {
        assert_eq!(finalizer_for("summary"), "objectset.rio.cattle.io/cleanup-summary");
        assert_eq!(finalizer_for(""), "objectset.rio.cattle.io/cleanup.d41d8cd98f00b204e9800998ecf8427e");
        assert!(["a b", "a/b", &"a".repeat(60)].iter().all(|name| is_qualified_name(&finalizer_for(name))));
    }
}
