//! Installs and upgrades CustomResourceDefinitions, safely for older and newer programs that run at the same time.

mod conversion;
mod merge;
mod retire;

use std::time::Duration;

use futures::future::{BoxFuture, try_join_all};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
    core::GroupVersionKind,
};
use remuda_generic::__private::announce;
use remuda_rest::{__private::doubled, Error as ClientError, ErrorKind, Key, ResourceType, Rest};
pub use retire::{Retirement, RetirementProgress, retire_version};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::Error;

const INSTALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A `NamesAccepted` condition may be about the CRD's previous spec, so a refusal counts only after this long.
const NAMES_SETTLE: Duration = Duration::from_secs(2);
/// A deletion that takes longer than this is waiting for finalizers, which only running handlers remove.
const DELETION_WAIT: Duration = Duration::from_secs(2);
/// How often an operator checks whether a CRD that is being deleted has gone.
const DELETION_POLL: Duration = Duration::from_secs(3);
/// Stored in each CRD's `managedFields`, so it must never change.
const FIELD_MANAGER: &str = "remuda-operator";
/// The annotation by which [`allow_drops`] marks a CRD. It is never sent.
const ALLOW_DROPS: &str = "remuda-operator/allow-drops";
/// A resourceVersion that no CRD has. An apply ignores it when it creates, so the apply either creates or conflicts.
const ONLY_IF_ABSENT: &str = "1";

/// Creates or updates the CRDs by server-side apply, and waits up to 60 s until each is established and in discovery.
///
/// The versions, fields, enum values and subresources of the cluster's CRD stay, unless [`allow_drops`] says
/// otherwise. So older and newer programs may call it in any order, and at once. The `caBundle` of a conversion webhook
/// stays too, unless the CRD brings certificates of its own. It needs `create` and `patch` on these CRDs.
///
/// A CRD that is being deleted is updated and not waited for, since its objects may need this program's handlers in
/// order to go. An [`Operator`](crate::Operator) installs the CRD again once it has gone.
#[doc(alias = "BatchCreateCRDs", alias = "CreateCRDs")]
pub async fn install_crds(
    rest: &Rest,
    crds: impl IntoIterator<Item = CustomResourceDefinition>,
) -> Result<(), Error> {
    install_all(rest, crds.into_iter().collect()).await.map(drop)
}

/// A task that installs again each CRD that was being deleted, as soon as the deletion has ended.
pub type Reinstall = BoxFuture<'static, ()>;

/// Like [`install_crds`], and returns the task that the operator must then run.
pub async fn install_all(rest: &Rest, crds: Vec<CustomResourceDefinition>) -> Result<Reinstall, Error> {
    let terminating = try_join_all(crds.into_iter().map(|crd| install(rest, crd, DELETION_WAIT))).await?;
    let terminating: Vec<_> = terminating.into_iter().flatten().collect();
    for name in terminating.iter().map(ResourceExt::name_any) {
        tracing::warn!("the CRD {name} is being deleted; the handlers run so that its objects can go");
    }
    Ok(Box::pin(reinstall(rest.clone(), terminating)))
}

async fn reinstall(rest: Rest, mut terminating: Vec<CustomResourceDefinition>) {
    while !terminating.is_empty() {
        sleep(DELETION_POLL).await;
        match try_join_all(terminating.iter().map(|crd| install(&rest, crd.clone(), Duration::ZERO))).await {
            Ok(left) => terminating = left.into_iter().flatten().collect(),
            Err(error) => {
                announce(format_args!("{error} (retrying)"));
                sleep(INSTALL_TIMEOUT).await;
            }
        }
    }
}

/// Marks `crd` to be installed exactly as it is, so that what only the cluster's CRD has is dropped.
///
/// Objects lose their values of a dropped field. A version in which objects may be stored is refused until
/// [`retire_version`] is through with it. A conversion webhook stays while there are several versions, unless `crd` names
/// another strategy.
#[must_use]
pub fn allow_drops(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    crd.annotations_mut().insert(ALLOW_DROPS.to_owned(), String::new());
    crd
}

/// Why a CRD cannot be used yet.
#[derive(Debug, thiserror::Error)]
enum InstallError {
    #[error("it is not established")]
    NotEstablished,
    #[error("it is being deleted")]
    Terminating,
    #[error("its names are not accepted: {0}")]
    Names(String),
    #[error("it does not combine with what only the cluster's CRD has (see allow_drops): {0}")]
    Incompatible(ClientError),
    #[error(
        "it drops version {0}, in which objects may still be stored (see status.storedVersions); first run a release \
         that keeps the version and calls retire_version"
    )]
    NotRetired(String),
    #[error(transparent)]
    Request(#[from] ClientError),
}

/// Returns `given` if the live CRD is still being deleted after `deletion_wait`.
async fn install(
    rest: &Rest,
    mut given: CustomResourceDefinition,
    deletion_wait: Duration,
) -> Result<Option<CustomResourceDefinition>, Error> {
    let default_name = format!("{}.{}", given.spec.names.plural, given.spec.group);
    let key = Key::cluster(given.metadata.name.get_or_insert(default_name));
    let mut crd = given.clone();
    let may_drop = crd.metadata.annotations.as_mut().and_then(|marks| marks.remove(ALLOW_DROPS)).is_some();
    crd.status = None;
    crd.metadata.managed_fields = None;
    crd.metadata.uid = None;
    crd.metadata.resource_version = Some(ONLY_IF_ABSENT.to_owned());
    let installer = Installer { rest, key: &key, crd: &crd, may_drop };

    let started = Instant::now();
    let mut last = InstallError::NotEstablished;
    let attempts = async {
        let mut failures = 0;
        while let Err(failure) = installer.attempt().await {
            match failure {
                InstallError::Request(error) if is_final(&error) => return Err(error.to_string()),
                InstallError::Incompatible(_) | InstallError::NotRetired(_) => {
                    return Err(failure.to_string());
                }
                InstallError::Names(_) if started.elapsed() > NAMES_SETTLE => return Err(failure.to_string()),
                InstallError::Terminating if started.elapsed() >= deletion_wait => return Ok(Some(given)),
                _ => last = failure,
            }
            failures += 1;
            sleep(doubled(Duration::from_millis(20), failures).min(Duration::from_millis(500))).await;
        }
        Ok(None)
    };
    let outcome = timeout(INSTALL_TIMEOUT, attempts)
        .await
        .unwrap_or_else(|_| Err(format!("after {INSTALL_TIMEOUT:?}, {last}")));
    outcome.map_err(|cause| Error::Crd { name: key.to_string(), cause })
}

struct Installer<'a> {
    rest: &'a Rest,
    key: &'a Key,
    crd: &'a CustomResourceDefinition,
    may_drop: bool,
}

impl Installer<'_> {
    /// Each attempt starts with a read, since another replica may have written the CRD, or it may be being deleted.
    async fn attempt(&self) -> Result<(), InstallError> {
        let desired = serde_json::to_value(self.crd)
            .map_err(|error| ClientError::new("encode the CRD", ErrorKind::Invalid(error.to_string())))?;
        // A dry run of an empty patch is a read that needs no right to `get`.
        let (live, kept) = match self.patch(Patch::Merge(&json!({})), PatchParams::default().dry_run()).await
        {
            Ok(live) => self.update(desired, live).await?,
            Err(error) if error.is_not_found() => {
                (self.patch(Patch::Apply(&desired), applying()).await?, Vec::new())
            }
            Err(error) => return Err(error.into()),
        };
        if !live["metadata"]["deletionTimestamp"].is_null() {
            return Err(InstallError::Terminating);
        }
        self.check_served(&live).await?;
        if !kept.is_empty() {
            let kept = kept.join(", ");
            tracing::warn!("the CRD {} keeps what this program's lacks (see allow_drops): {kept}", self.key);
        }
        Ok(())
    }

    /// Returns the CRD after the update, and the names of what it kept although `desired` lacks it.
    async fn update(&self, mut desired: Value, live: Value) -> Result<(Value, Vec<String>), InstallError> {
        let adds_nothing = merge::lacking(&live, &desired).is_empty();
        let kept = if self.may_drop { Vec::new() } else { merge::keep(&mut desired, &live) };
        if let Some(version) = merge::dropped_while_stored(&desired, &live) {
            return Err(InstallError::NotRetired(version.to_owned()));
        }
        let drops_webhook = self.may_drop && conversion::carry_over(&mut desired, &live);
        conversion::keep_ca_bundle(&mut desired, &live);
        // The write succeeds only on the CRD that it was merged with, so it cannot undo another replica's write.
        desired["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        let outcome = match self.patch(Patch::Apply(&desired), applying().dry_run()).await {
            Ok(outcome) => outcome,
            Err(error) if kept.is_empty() || !error.is_invalid() => return Err(error.into()),
            // An older program can run on the CRD as it is.
            Err(error) if adds_nothing => {
                tracing::warn!("the CRD {} is left as it is: {error}", self.key);
                return Ok((live, kept));
            }
            Err(error) => return Err(InstallError::Incompatible(error)),
        };
        let is_changed = content(&outcome) != content(&live);
        let live = if is_changed { self.patch(Patch::Apply(&desired), applying()).await? } else { live };
        Ok((if drops_webhook { self.drop_webhook(&live).await? } else { live }, kept))
    }

    /// This comes after the versions are dropped, so that no version is ever served without its conversion.
    async fn drop_webhook(&self, live: &Value) -> Result<Value, ClientError> {
        let patch = json!({
            "metadata": {"resourceVersion": live["metadata"]["resourceVersion"]},
            "spec": {"conversion": {"strategy": "None", "webhook": null}},
        });
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        self.patch(Patch::Merge(&patch), params).await
    }

    async fn check_served(&self, live: &Value) -> Result<(), InstallError> {
        let find = |name: &str, status: &str| {
            let conditions = live["status"]["conditions"].as_array()?;
            conditions.iter().find(|found| found["type"] == name && found["status"] == status)
        };
        if let Some(refusal) = find("NamesAccepted", "False") {
            return Err(InstallError::Names(refusal["message"].as_str().unwrap_or_default().to_owned()));
        }
        find("Established", "True").ok_or(InstallError::NotEstablished)?;
        let spec = &self.crd.spec;
        for version in spec.versions.iter().filter(|version| version.served) {
            self.rest.resolve(&GroupVersionKind::gvk(&spec.group, &version.name, &spec.names.kind)).await?;
        }
        Ok(())
    }

    /// The answer stays JSON, since the cluster's CRD may have fields that this build's type lacks.
    async fn patch(&self, patch: Patch<&Value>, params: PatchParams) -> Result<Value, ClientError> {
        let resource = ResourceType::of::<CustomResourceDefinition>();
        let answer = self.rest.patch(&resource, self.key, None, &patch, &params).await?;
        answer.decode().map_err(|error| ClientError::new("read the server's answer", error.into()))
    }
}

fn applying() -> PatchParams {
    PatchParams::apply(FIELD_MANAGER).force()
}

/// The parts of a CRD that an install can change.
fn content(crd: &Value) -> [Option<&Value>; 5] {
    [
        "/spec",
        "/metadata/labels",
        "/metadata/annotations",
        "/metadata/finalizers",
        "/metadata/ownerReferences",
    ]
    .map(|pointer| crd.pointer(pointer))
}

fn is_final(error: &ClientError) -> bool {
    match error.kind() {
        ErrorKind::Refused(status) => status.code < 500 && !matches!(status.code, 404 | 408 | 409 | 429),
        kind => matches!(kind, ErrorKind::Invalid(_) | ErrorKind::Decode(_)),
    }
}
