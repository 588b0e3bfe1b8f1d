//! Frees the parents of a generating handler that is retired, or handed back to Go wrangler.

use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Patch, PatchParams};
use remuda_rest::{Key, Representation, ResourceType, Rest, retry_on_conflict};
use serde_json::json;

use super::SharedControllerFactory;
use crate::{
    ClientError, FieldSelector, Kind, Selector, generating::finalizers_for, object::Head,
    options::NamespaceScope, wire::Query,
};

/// Takes the finalizers of the generating handler `name` off every `K` in the factory's namespaces, and tells how many
/// had any. Call it, with the handler stopped, before handing back to Go wrangler or dropping the handler.
pub async fn remove_generating_finalizer<K: Kind>(
    factory: &SharedControllerFactory,
    name: &str,
) -> Result<usize, ClientError> {
    let resource = ResourceType::of::<K>();
    let finalizers = finalizers_for(name);
    let rest = factory.rest();
    let settings = factory.core.context.options.settings_for(&resource);
    let mut held = Vec::new();
    for namespace in namespaces_in(rest, settings.namespaces, settings.page_size).await? {
        let labels = Selector::everything();
        let fields = FieldSelector::everything();
        let query = Query {
            resource: resource.clone(),
            namespace,
            labels,
            fields,
            representation: Representation::Metadata,
        };
        let note = |held: &mut Vec<Key>, head: &Head<'_>, _: &[u8]| {
            held.extend(
                head.finalizers()
                    .any(|other| finalizers.iter().any(|ours| ours == other))
                    .then(|| head.key()),
            )
        };
        held.extend(query.pages(rest, settings.page_size, Vec::new, note).await?.0);
    }
    for key in &held {
        match retry_on_conflict(|| take_off(rest, &resource, key, &finalizers)).await {
            Err(error) if error.is_not_found() => {}
            ended => ended?,
        }
    }
    Ok(held.len())
}

/// The namespaces that are in `scope` now. `None` stands for all.
async fn namespaces_in(
    rest: &Rest,
    scope: NamespaceScope,
    page_size: u32,
) -> Result<Vec<Option<String>>, ClientError> {
    let names = match scope {
        NamespaceScope::All => return Ok(vec![None]),
        NamespaceScope::Fixed(names) => names,
        NamespaceScope::Listed(list) => list.to_vec(),
        NamespaceScope::Labelled(labels) => {
            let query = Query {
                resource: ResourceType::of::<Namespace>(),
                namespace: None,
                labels,
                fields: FieldSelector::everything(),
                representation: Representation::Metadata,
            };
            let note =
                |names: &mut Vec<String>, head: &Head<'_>, _: &[u8]| names.push(head.key().name().to_owned());
            query.pages(rest, page_size, Vec::new, note).await?.0
        }
    };
    Ok(names.into_iter().map(Some).collect())
}

async fn take_off(
    rest: &Rest,
    resource: &ResourceType,
    key: &Key,
    finalizers: &[String],
) -> Result<(), ClientError> {
    let live = rest.get(resource, key).await?;
    let head = Head::parse(live.as_bytes())
        .map_err(|error| ClientError::new(format_args!("read {resource} {key}"), error.into()))?;
    let others: Vec<_> =
        head.finalizers().filter(|other| finalizers.iter().all(|ours| ours != other)).collect();
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": head.version(), "finalizers": others}}));
    rest.patch(resource, key, None, &patch, &PatchParams::default()).await.map(drop)
}
