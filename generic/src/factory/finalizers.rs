//! Removes handlers' finalizers from all objects without any cleanup, for an operator or a handler that is being
//! retired.

use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Patch, PatchParams};
use remuda_rest::{__private::retry_on_conflict, Key, Representation, ResourceType, Rest, Result};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::SharedControllerFactory;
use crate::{
    ClientError, Kind, Selector,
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
            let is_ours = |finalizer: &str| controller.owner_of(finalizer).is_some();
            freed += match remove_from_all(self.rest(), &controller.informer.settings, &is_ours).await {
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
    remove_from_all(factory.rest(), &settings, &is_ours).await
}

async fn remove_from_all(rest: &Rest, settings: &KindSettings, is_ours: IsOurs<'_>) -> Result<usize> {
    let (resource, mut held) = (&settings.resource, Vec::new());
    for namespace in namespaces_in(rest, settings).await? {
        let query =
            Query { representation: Representation::Metadata, ..settings.query(namespace.as_deref()) };
        let note = |held: &mut Vec<Key>, head: &Head<'_>, _: &[u8]| {
            held.extend(head.finalizers().any(is_ours).then(|| head.key()))
        };
        held.extend(query.pages(rest, settings.page_size, Vec::new, note).await?.0);
    }
    // If admission refuses the update of one object, the others are still released.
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
async fn namespaces_in(rest: &Rest, settings: &KindSettings) -> Result<Vec<Option<String>>> {
    let names = match settings.namespaces.clone() {
        NamespaceScope::All => return Ok(vec![None]),
        NamespaceScope::Fixed(names) => names,
        NamespaceScope::Listed(list) => list.to_vec(),
        NamespaceScope::Labelled(labels) => {
            let query = Query { labels, ..Query::metadata(&ResourceType::of::<Namespace>(), None) };
            let note =
                |names: &mut Vec<String>, head: &Head<'_>, _: &[u8]| names.push(head.key().name().to_owned());
            query.pages(rest, settings.page_size, Vec::new, note).await?.0
        }
    };
    Ok(names.into_iter().map(Some).collect())
}

async fn take_off(rest: &Rest, resource: &ResourceType, key: &Key, is_ours: IsOurs<'_>) -> Result<()> {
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
) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version, "finalizers": finalizers}}));
    rest.patch(resource, key, None, &patch, &PatchParams::default()).await.map(drop)
}
