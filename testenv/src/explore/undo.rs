//! Undoes what a run has written, so that the next run starts from the same cluster.

use http::Method;
use serde_json::{Value, json};

use super::{journal::Journal, objects::ObjectClient, request::ObjectId};
use crate::{
    Result,
    admin::{meta, object_path},
    wait::{DEADLINE, eventually_within},
};

/// Deletes what the run created, and restores what it changed outside its namespace.
pub(super) async fn undo(server: &ObjectClient, journal: &Journal) -> Result<()> {
    let mut written: Vec<_> = journal.entries.lock().written.clone().into_iter().collect();
    // Namespaces and CRDs go last, because they contain other objects.
    written.sort_by_key(|(id, written)| {
        (
            id.resource == "namespaces" || id.resource.starts_with("customresourcedefinitions."),
            written.is_foreign(),
        )
    });
    for (id, written) in written {
        let path = object_path(&written.collection, &id.name);
        let mut failure = None;
        let attempt = async || {
            let outcome = match &written.original {
                Some(original) => restore(server, &written.collection, &path, original).await,
                // Its controller may create it again, until that sees its own object go.
                None if written.is_foreign() => remove(server, &id, &path).await.map(|_| true),
                None => remove(server, &id, &path).await,
            };
            let is_undone = matches!(outcome, Ok(true));
            failure = outcome.err();
            is_undone.then_some(())
        };
        let what = format!("{path} to be as it was before the run");
        eventually_within(DEADLINE * 2, &what, attempt)
            .await
            .map_err(|timeout| failure.unwrap_or(timeout))?;
    }
    Ok(())
}

/// Deletes an object, and returns whether it is gone.
async fn remove(server: &ObjectClient, id: &ObjectId, path: &str) -> Result<bool> {
    let Some(mut left) = server.delete(path).await? else { return Ok(true) };
    if left["metadata"]["deletionTimestamp"].is_null() {
        return Ok(true);
    }
    if id.resource == "namespaces" {
        // The run's objects in the namespace are already gone, and the namespace controller would take seconds to
        // see that.
        left["spec"]["finalizers"] = json!([]);
        server.save(Method::PUT, &format!("{path}/finalize"), &left).await?;
    }
    remove_finalizers(server, path).await.map(|_| false)
}

async fn remove_finalizers(server: &ObjectClient, path: &str) -> Result<Option<Value>> {
    server.patch(path, &json!({ "metadata": { "finalizers": null } })).await
}

/// Takes one step toward restoring an object, and returns whether the object is restored.
async fn restore(server: &ObjectClient, collection: &str, path: &str, original: &Value) -> Result<bool> {
    let mut object = original.clone();
    object["metadata"]["uid"] = Value::Null;
    object["metadata"]["resourceVersion"] = Value::Null;
    let differs = |live: &Value, field| meta(live, field) != meta(original, field);
    let saved = match server.get(path).await? {
        None => server.save(Method::POST, collection, &object).await?,
        Some(live) if !differs(&live, "resourceVersion") => return Ok(true),
        Some(live) if differs(&live, "deletionTimestamp") => {
            return remove_finalizers(server, path).await.map(|_| false);
        }
        Some(live) => {
            object["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
            server.save(Method::PUT, path, &object).await?
        }
    };
    if let Some(mut saved) = saved.filter(|saved| saved["status"] != original["status"]) {
        saved["status"] = original["status"].clone();
        server.save(Method::PUT, &format!("{path}/status"), &saved).await?;
    }
    Ok(true)
}
