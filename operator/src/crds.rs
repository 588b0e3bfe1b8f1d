//! Installs CustomResourceDefinitions.

use std::time::Duration;

use futures::future::try_join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    api::{Patch, PatchParams},
    core::GroupVersionKind,
};
use remuda_rest::{Error as ClientError, ErrorKind, Key, ResourceType, Rest};
use tokio::time::{Instant, sleep, timeout};

use crate::Error;

const PATIENCE: Duration = Duration::from_secs(60);
/// A verdict on the names may be that on the CRD's previous version, so it counts only once it has stood this long.
const NAMES_SETTLE: Duration = Duration::from_secs(2);
/// Stored in each CRD's `managedFields`, so it must never change.
const FIELD_MANAGER: &str = "remuda-operator";

/// Creates or updates the CRDs by server-side apply, and waits up to 60 s until each is established and in discovery.
///
/// It deletes nothing, and several processes may call it at once. It needs `create` and `patch` on these CRDs.
#[doc(alias = "BatchCreateCRDs", alias = "CreateCRDs")]
pub async fn install_crds(
    rest: &Rest,
    crds: impl IntoIterator<Item = CustomResourceDefinition>,
) -> Result<(), Error> {
    try_join_all(crds.into_iter().map(|crd| install(rest, crd))).await.map(drop)
}

/// Why a CRD cannot be used yet.
#[derive(Debug, thiserror::Error)]
enum Obstacle {
    #[error("it is not established")]
    NotEstablished,
    #[error("it is being deleted")]
    Terminating,
    #[error("its names are not accepted: {0}")]
    Names(String),
    #[error(transparent)]
    Request(#[from] ClientError),
}

async fn install(rest: &Rest, mut crd: CustomResourceDefinition) -> Result<(), Error> {
    let name =
        crd.metadata.name.get_or_insert_with(|| format!("{}.{}", crd.spec.names.plural, crd.spec.group));
    let key = Key::cluster(name);
    (crd.status, crd.metadata.managed_fields) = (None, None);
    (crd.metadata.resource_version, crd.metadata.uid) = (None, None);

    let (started, mut last) = (Instant::now(), Obstacle::NotEstablished);
    let attempts = async {
        let mut pause = Duration::from_millis(20);
        while let Err(obstacle) = attempt(rest, &key, &crd).await {
            match obstacle {
                Obstacle::Request(error) if is_final(&error) => return Err(error.to_string()),
                Obstacle::Names(_) if started.elapsed() > NAMES_SETTLE => return Err(obstacle.to_string()),
                _ => last = obstacle,
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
        Ok(())
    };
    let outcome =
        timeout(PATIENCE, attempts).await.unwrap_or_else(|_| Err(format!("after {PATIENCE:?}, {last}")));
    outcome.map_err(|cause| Error::Crd { name: key.to_string(), cause })
}

/// Applies each time, since an earlier CRD of this name may be on its way out. An apply that changes nothing is a read.
async fn attempt(rest: &Rest, key: &Key, crd: &CustomResourceDefinition) -> Result<(), Obstacle> {
    let (resource, params) =
        (ResourceType::of::<CustomResourceDefinition>(), PatchParams::apply(FIELD_MANAGER).force());
    let live = rest.patch(&resource, key, None, &Patch::Apply(crd), &params).await?;
    let live: CustomResourceDefinition =
        live.decode().map_err(|error| ClientError::new("read the server's answer", error.into()))?;
    if live.metadata.deletion_timestamp.is_some() {
        return Err(Obstacle::Terminating);
    }
    let conditions = live.status.and_then(|status| status.conditions).unwrap_or_default();
    let find = |name, status| conditions.iter().find(|found| found.type_ == name && found.status == status);
    if let Some(refusal) = find("NamesAccepted", "False") {
        return Err(Obstacle::Names(refusal.message.clone().unwrap_or_default()));
    }
    find("Established", "True").ok_or(Obstacle::NotEstablished)?;
    for version in crd.spec.versions.iter().filter(|version| version.served) {
        rest.resolve(&GroupVersionKind::gvk(&crd.spec.group, &version.name, &crd.spec.names.kind)).await?;
    }
    Ok(())
}

fn is_final(error: &ClientError) -> bool {
    match error.kind() {
        ErrorKind::Refused(status) => status.code < 500 && !matches!(status.code, 404 | 408 | 409 | 429),
        kind => matches!(kind, ErrorKind::Invalid(_) | ErrorKind::Decode(_)),
    }
}
