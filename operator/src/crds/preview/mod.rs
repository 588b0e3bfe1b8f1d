//! Tells what an install would do to each CRD. It takes the install's own steps, up to the dry run before the write.

mod change;
mod compare;
#[cfg(test)]
mod tests;

pub use change::{CrdAction, CrdBreakage, CrdChange, CrdDifference};
use futures::future::try_join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::Patch;
use remuda_rest::Rest;
use serde_json::Value;

use super::{
    conversion,
    install::{InstallError, Installer, allow_drops, applying, names_refusal},
    json::fields,
};
use crate::Error;

/// A dry run conflicts if the CRD has changed since it was read. After this many tries, the other writer is not going to
/// stop.
const MOST_TRIES: usize = 10;

/// Tells what [`install_crds`](crate::install_crds) would do, and leaves out each CRD that would stay as it is.
///
/// It sends only dry runs, which need the same rights as the install. A CRD that the install would fail on is a
/// [`CrdChange`] with a refusal. An error means that the preview could not find out, as for lack of a permission.
///
/// A CRD that the operator's webhook server converts must come with the `spec.conversion` that the printed manifests
/// have. It needs no `caBundle`.
pub(crate) async fn preview_install(
    rest: &Rest,
    crds: Vec<CustomResourceDefinition>,
) -> Result<Vec<CrdChange>, Error> {
    let previews = crds.into_iter().map(async |crd| {
        let (as_written, installer) =
            (Installer::new(rest, allow_drops(crd.clone())), Installer::new(rest, crd));
        let mut tries = 1;
        loop {
            match preview(&installer, &as_written).await {
                Err(InstallError::Request(error)) if error.is_conflict() && tries < MOST_TRIES => tries += 1,
                result => {
                    return result.map_err(|error| installer.error(format!("its dry run failed: {error}")));
                }
            }
        }
    });
    Ok(try_join_all(previews).await?.into_iter().flatten().collect())
}

/// `as_written` has the same CRD, and keeps nothing that it lacks.
async fn preview(
    installer: &Installer<'_>,
    as_written: &Installer<'_>,
) -> Result<Option<CrdChange>, InstallError> {
    let (name, mut desired) = (installer.key.to_string(), installer.desired()?);
    let mut change = CrdChange {
        name,
        action: CrdAction::Create,
        refusal: None,
        differences: Vec::new(),
        if_applied: Vec::new(),
    };
    let Some(live) = installer.read().await? else {
        if let Err(error) = installer.patch(Patch::Apply(&desired), applying().dry_run()).await {
            change.refusal = Some(refusal(error.into())?);
        }
        return Ok(Some(change));
    };
    change.action = CrdAction::Update;
    let after = match installer.plan_update(&mut desired, &live).await {
        Ok(mut update) => {
            if update.drops_webhook {
                update.outcome["spec"]["conversion"] = conversion::none();
            }
            let keeps_names = update.outcome["spec"]["names"] == live["spec"]["names"];
            change.refusal = names_refusal(&live).filter(|_| keeps_names).map(|error| error.to_string());
            if !update.kept.is_empty() {
                change.if_applied = compare::differences(&update.outcome, &applied(as_written, &live).await?);
            }
            update.outcome
        }
        Err(error) => {
            change.refusal = Some(refusal(error)?);
            attempted(&live, &desired)
        }
    };
    change.differences = compare::differences(&live, &after);
    let is_same = change.differences.is_empty() && change.if_applied.is_empty();
    Ok((change.is_refused() || !is_same).then_some(change))
}

/// The CRD as kubectl or Helm would leave it, or would try to.
async fn applied(as_written: &Installer<'_>, live: &Value) -> Result<Value, InstallError> {
    let mut desired = as_written.desired()?;
    match as_written.plan_update(&mut desired, live).await {
        Ok(update) => Ok(update.outcome),
        Err(error) => refusal(error).map(|_| attempted(live, &desired)),
    }
}

/// The text of an error that is about the CRD itself. Any other error, such as an outage, ends the preview.
fn refusal(error: InstallError) -> Result<String, InstallError> {
    match &error {
        InstallError::Request(cause) if !cause.is_invalid() && !cause.is_denied_by_webhook() => Err(error),
        _ => Ok(error.to_string()),
    }
}

/// What a refused update asks for. `desired` has none of the server's defaults, so these come from `live`.
fn attempted(live: &Value, desired: &Value) -> Value {
    let mut attempted = live.clone();
    for key in ["scope", "versions"] {
        attempted["spec"][key] = desired["spec"][key].clone();
    }
    for (key, name) in fields(&desired["spec"]["names"]) {
        attempted["spec"]["names"][key] = name.clone();
    }
    attempted
}
