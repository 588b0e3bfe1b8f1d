//! Installs and upgrades CustomResourceDefinitions, safely for older and newer programs that run at the same time.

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
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{conditions::key_conditions, conversion, json::list, merge};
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
/// Each list named `conditions` in a status is keyed by `type`, unless it has a list type of its own.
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
/// [`retire_version`](crate::retire_version) is through with it. A conversion webhook stays while there are several versions, unless `crd` names
/// another strategy.
#[must_use]
pub fn allow_drops(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    crd.annotations_mut().insert(ALLOW_DROPS.to_owned(), String::new());
    crd
}

/// Why a CRD cannot be used yet.
#[derive(Debug, thiserror::Error)]
pub(super) enum InstallError {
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
    given: CustomResourceDefinition,
    deletion_wait: Duration,
) -> Result<Option<CustomResourceDefinition>, Error> {
    let installer = Installer::new(rest, given.clone());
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
    outcome.map_err(|cause| installer.error(cause))
}

pub(super) struct Installer<'a> {
    rest: &'a Rest,
    pub key: Key,
    crd: CustomResourceDefinition,
    may_drop: bool,
}

/// What the dry run of an update has shown.
pub(super) struct Update {
    /// The CRD after the apply.
    pub outcome: Value,
    /// The names of what the CRD keeps although the program's lacks it.
    pub kept: Vec<String>,
    /// Whether a second write must remove the conversion webhook.
    pub drops_webhook: bool,
}

impl<'a> Installer<'a> {
    pub fn new(rest: &'a Rest, mut crd: CustomResourceDefinition) -> Self {
        let default_name = format!("{}.{}", crd.spec.names.plural, crd.spec.group);
        let key = Key::cluster(crd.metadata.name.get_or_insert(default_name));
        let may_drop =
            crd.metadata.annotations.as_mut().and_then(|marks| marks.remove(ALLOW_DROPS)).is_some();
        crd.status = None;
        crd.metadata.managed_fields = None;
        crd.metadata.uid = None;
        crd.metadata.resource_version = Some(ONLY_IF_ABSENT.to_owned());
        key_conditions(&mut crd);
        Self { rest, key, crd, may_drop }
    }

    pub fn error(&self, cause: String) -> Error {
        Error::Crd { name: self.key.to_string(), cause }
    }

    pub fn desired(&self) -> Result<Value, ClientError> {
        serde_json::to_value(&self.crd)
            .map_err(|error| ClientError::new("encode the CRD", ErrorKind::Invalid(error.to_string())))
    }

    /// The cluster's CRD, if it has one.
    pub async fn read(&self) -> Result<Option<Value>, ClientError> {
        // A dry run of an empty patch is a read that needs no right to `get`.
        match self.patch(Patch::Merge(&json!({})), PatchParams::default().dry_run()).await {
            Err(error) if error.is_not_found() => Ok(None),
            live => live.map(Some),
        }
    }

    /// Each attempt starts with a read, since another replica may have written the CRD, or it may be being deleted.
    async fn attempt(&self) -> Result<(), InstallError> {
        let desired = self.desired()?;
        let (live, kept) = match self.read().await? {
            Some(live) => self.update(desired, live).await?,
            None => (self.patch(Patch::Apply(&desired), applying()).await?, Vec::new()),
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
        let Update { outcome, kept, drops_webhook } = self.plan_update(&mut desired, &live).await?;
        let is_changed = content(&outcome) != content(&live);
        let live = if is_changed { self.patch(Patch::Apply(&desired), applying()).await? } else { live };
        Ok((if drops_webhook { self.drop_webhook(&live).await? } else { live }, kept))
    }

    /// Merges `live` into `desired`, which is then what to apply, and tries that by a dry run.
    pub async fn plan_update(&self, desired: &mut Value, live: &Value) -> Result<Update, InstallError> {
        let adds_nothing = merge::lacking(live, desired).is_empty();
        let kept = if self.may_drop { Vec::new() } else { merge::keep(desired, live) };
        if let Some(version) = merge::dropped_while_stored(desired, live) {
            return Err(InstallError::NotRetired(version.to_owned()));
        }
        let drops_webhook = self.may_drop && conversion::carry_over(desired, live);
        conversion::keep_ca_bundle(desired, live);
        // The write succeeds only on the CRD that it was merged with, so it cannot undo another replica's write.
        desired["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        let outcome = match self.patch(Patch::Apply(desired), applying().dry_run()).await {
            Ok(outcome) => outcome,
            Err(error) if kept.is_empty() || !error.is_invalid() => return Err(error.into()),
            // An older program can run on the CRD as it is.
            Err(error) if adds_nothing => {
                tracing::warn!("the CRD {} is left as it is: {error}", self.key);
                live.clone()
            }
            Err(error) => return Err(InstallError::Incompatible(error)),
        };
        Ok(Update { outcome, kept, drops_webhook })
    }

    /// This comes after the versions are dropped, so that no version is ever served without its conversion.
    async fn drop_webhook(&self, live: &Value) -> Result<Value, ClientError> {
        let patch = json!({
            "metadata": {"resourceVersion": live["metadata"]["resourceVersion"]},
            "spec": {"conversion": conversion::none()},
        });
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        self.patch(Patch::Merge(&patch), params).await
    }

    async fn check_served(&self, live: &Value) -> Result<(), InstallError> {
        if let Some(refusal) = names_refusal(live) {
            return Err(refusal);
        }
        condition(live, "Established", "True").ok_or(InstallError::NotEstablished)?;
        let spec = &self.crd.spec;
        for version in spec.versions.iter().filter(|version| version.served) {
            self.rest.resolve(&GroupVersionKind::gvk(&spec.group, &version.name, &spec.names.kind)).await?;
        }
        Ok(())
    }

    /// The answer stays JSON, since the cluster's CRD may have fields that this build's type lacks.
    pub async fn patch(&self, patch: Patch<&Value>, params: PatchParams) -> Result<Value, ClientError> {
        let resource = ResourceType::of::<CustomResourceDefinition>();
        let answer = self.rest.patch(&resource, &self.key, None, &patch, &params).await?;
        answer.decode().map_err(|error| ClientError::new("read the server's answer", error.into()))
    }
}

fn condition<'a>(live: &'a Value, name: &str, status: &str) -> Option<&'a Value> {
    list(&live["status"]["conditions"])
        .iter()
        .find(|found| found["type"] == name && found["status"] == status)
}

pub(super) fn names_refusal(live: &Value) -> Option<InstallError> {
    let refusal = condition(live, "NamesAccepted", "False")?;
    Some(InstallError::Names(refusal["message"].as_str().unwrap_or_default().to_owned()))
}

pub(super) fn applying() -> PatchParams {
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
