//! Takes finalizers off objects with no cleanup, for handlers that will not run again.

use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Patch, PatchParams};
use remuda_rest::{__private::retry_on_conflict, Key, Representation, ResourceType, Rest};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::SharedControllerFactory;
use crate::{
    ClientError, FieldSelector, Kind, Selector,
    cache::{KindSettings, NamespaceScope},
    handlers::finalizers_for,
    support::{Head, Query},
};

/// For up to this long an API server may go on calling webhooks that were just deleted, and answer 500.
const ADMISSION_LAG: Duration = Duration::from_secs(10);

type IsOurs<'a> = &'a (dyn Fn(&str) -> bool + Sync);

impl SharedControllerFactory {
    /// Takes the finalizers of all registered handlers off the objects that the factory would watch, and tells how many
    /// objects had any. Call it in place of [`run`](Self::run), for an operator that was removed before its objects.
    ///
    /// No remove handler and no teardown runs, so what they would have cleaned up stays. Other finalizers stay too.
    pub async fn remove_finalizers(&self) -> Result<usize, ClientError> {
        let mut freed = 0;
        for controller in self.core.kinds.controllers().iter().filter(|controller| controller.has_handlers())
        {
            let informer = &controller.informer;
            let is_ours = |finalizer: &str| controller.owner_of(finalizer).is_some();
            freed +=
                match remove_from_all(self.rest(), &informer.resource, &informer.settings, &is_ours).await {
                    Err(error) if error.is_not_served() => 0,
                    freed => freed?,
                };
        }
        Ok(freed)
    }
}

/// Takes the finalizers of the generating handler `name` off every `K` in the factory's namespaces, and tells how many
/// had any. Call it, with the handler stopped, before handing back to Go wrangler or dropping the handler.
pub async fn remove_generating_finalizer<K: Kind>(
    factory: &SharedControllerFactory,
    name: &str,
) -> Result<usize, ClientError> {
    let resource = ResourceType::of::<K>();
    let finalizers = finalizers_for(name);
    let settings = factory.core.context.options.settings_for(&resource).selecting(Selector::everything());
    let is_ours = |finalizer: &str| finalizers.iter().any(|ours| ours == finalizer);
    remove_from_all(factory.rest(), &resource, &settings, &is_ours).await
}

async fn remove_from_all(
    rest: &Rest,
    resource: &ResourceType,
    settings: &KindSettings,
    is_ours: IsOurs<'_>,
) -> Result<usize, ClientError> {
    let mut held = Vec::new();
    for namespace in namespaces_in(rest, settings.namespaces.clone(), settings.page_size).await? {
        let query = Query {
            resource: resource.clone(),
            namespace,
            labels: settings.labels.clone(),
            fields: settings.fields.clone(),
            representation: Representation::Metadata,
        };
        let note = |held: &mut Vec<Key>, head: &Head<'_>, _: &[u8]| {
            held.extend(head.finalizers().any(is_ours).then(|| head.key()))
        };
        held.extend(query.pages(rest, settings.page_size, Vec::new, note).await?.0);
    }
    // An object that admission refuses must not keep the others held.
    let mut first_error = None;
    let started = Instant::now();
    for key in &held {
        let outcome = loop {
            let outcome = retry_on_conflict(|| take_off(rest, resource, key, is_ours)).await;
            let is_server_error =
                outcome.as_ref().is_err_and(|error| error.status().is_some_and(|status| status.code == 500));
            if !is_server_error || started.elapsed() >= ADMISSION_LAG {
                break outcome;
            }
            sleep(ADMISSION_LAG / 50).await;
        };
        first_error = first_error.or(outcome.err().filter(|error| !error.is_not_found()));
    }
    first_error.map_or(Ok(held.len()), Err)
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
    is_ours: IsOurs<'_>,
) -> Result<(), ClientError> {
    let live = rest.get(resource, key).await?;
    let head = Head::parse(live.as_bytes())
        .map_err(|error| ClientError::new(format_args!("read {resource} {key}"), error.into()))?;
    let others: Vec<_> = head.finalizers().filter(|finalizer| !is_ours(finalizer)).collect();
    set_finalizers(rest, resource, key, head.version(), &others).await
}

/// Replaces an object's finalizers. It fails with a conflict if the object is no longer at `version`.
pub(crate) async fn set_finalizers(
    rest: &Rest,
    resource: &ResourceType,
    key: &Key,
    version: &str,
    finalizers: &[impl Serialize + Sync],
) -> Result<(), ClientError> {
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version, "finalizers": finalizers}}));
    rest.patch(resource, key, None, &patch, &PatchParams::default()).await.map(drop)
}
