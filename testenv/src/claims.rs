//! Stands in for a storage provisioner: gives each PersistentVolumeClaim a PersistentVolume with no storage behind it.

use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Result, TestEnv,
    admin::{Admin, collection, items, meta, object_path, percent_encode},
    error::Context,
    rule::{is_outdated, repeat},
};

/// A background task that binds claims. It ends when it is dropped, or with the runtime that made it.
#[derive(Debug)]
#[must_use = "the rule ends when it is dropped"]
pub struct ClaimRule {
    _task: AbortOnDropHandle<()>,
}

impl TestEnv {
    /// Keeps binding each PersistentVolumeClaim in the namespace, and growing one that asks for more.
    pub async fn bind_claims(&self, namespace: &str) -> Result<ClaimRule> {
        let (admin, claims) =
            (self.admin_client()?, collection("v1", Some(namespace), "persistentvolumeclaims"));
        bind_all(&admin, &claims).await.cannot("bind the claims")?;
        let task = repeat(move || {
            let (admin, claims) = (admin.clone(), claims.clone());
            async move {
                let Some(version) = bind_all(&admin, &claims).await.cannot("bind the claims")? else {
                    return Ok(());
                };
                let watch = format!("{claims}?resourceVersion={}", percent_encode(&version));
                admin.await_event(&watch).await.cannot("watch the claims")
            }
        });
        Ok(ClaimRule { _task: task })
    }
}

/// Returns the resource version of the list, or `None` if the claims must be listed again.
async fn bind_all(admin: &Admin, claims: &str) -> kube::Result<Option<String>> {
    let list = admin.get(claims).await?;
    for claim in items(&list["items"]) {
        match bind(admin, &object_path(claims, meta(claim, "name")), claim).await {
            Err(error) if is_outdated(&error) => return Ok(None),
            other => other?,
        }
    }
    Ok(Some(meta(&list, "resourceVersion").to_owned()))
}

async fn bind(admin: &Admin, path: &str, claim: &Value) -> kube::Result<()> {
    let (spec, capacity) = (&claim["spec"], &claim["spec"]["resources"]["requests"]);
    if claim["status"]["capacity"] == *capacity || !claim["metadata"]["deletionTimestamp"].is_null() {
        return Ok(());
    }
    let own_volume = format!("pvc-{}", meta(claim, "uid"));
    let mut claim = claim.clone();
    // A claim that names another volume keeps it, and that volume is the test's to make.
    if spec["volumeName"].as_str().is_none_or(|name| name == own_volume) {
        let volume = json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": own_volume }, "status": { "phase": "Bound" },
            "spec": {
                "capacity": capacity, "accessModes": spec["accessModes"], "volumeMode": spec["volumeMode"],
                "storageClassName": spec["storageClassName"].as_str().unwrap_or_default(),
                "csi": { "driver": "testenv.remuda", "volumeHandle": own_volume },
                "claimRef": { "namespace": meta(&claim, "namespace"), "name": meta(&claim, "name"), "uid": meta(&claim, "uid") },
            },
        });
        let volume_path = object_path("/api/v1/persistentvolumes", &own_volume);
        admin.apply(&volume_path, &volume).await?;
        admin.apply(&format!("{volume_path}/status"), &volume).await?;
        claim["spec"]["volumeName"] = own_volume.into();
        claim = admin.put(path, &claim).await?;
    }
    claim["status"] = json!({ "phase": "Bound", "capacity": capacity, "accessModes": spec["accessModes"] });
    admin.put(&format!("{path}/status"), &claim).await.map(drop)
}
