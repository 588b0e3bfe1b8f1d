//! Deletes webhook configurations that no replica serves. Left in place, they would refuse every write that they cover.
//!
//! The configurations are first marked as contested. A replica that serves them removes that mark at once, so they are
//! deleted only if they then stay unchanged for a while.

use std::time::Duration;

use futures::future::try_join_all;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::{
    ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions},
};
use remuda_generic::__private::announce;
use remuda_rest::{Error as ClientError, Key, ResourceType, Rest};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::role::{decode, webhook_roles};

/// The annotation with the digest of the registration that the object is part of.
pub const REVISION: &str = "remuda-webhook/revision";
/// The annotation by which another release asks whether that revision still has a replica.
pub const CONTESTED: &str = "remuda-webhook/contested";
/// How long a replica has to object, unless the program says otherwise.
pub const DEFAULT_OVERLAP: Duration = Duration::from_secs(10);
/// How often a registration is contested, as a multiple of the overlap.
pub const CONTEST_EVERY: u32 = 6;
/// For this many overlaps a withdrawal assumes that a rollout is under way, and so contests again as soon as a replica objects.
const LONGEST_ROLLOUT: u32 = 60;

pub fn configurations_named(name: &str) -> Vec<(ResourceType, Key)> {
    vec![
        (ResourceType::of::<MutatingWebhookConfiguration>(), Key::cluster(name)),
        (ResourceType::of::<ValidatingWebhookConfiguration>(), Key::cluster(name)),
    ]
}

/// For an operator that has no webhooks: withdraws those of another release that ran under the same account.
///
/// With `has_peers` it keeps looking, since a rollout can add webhooks and be undone before it has replaced this replica.
pub(crate) async fn withdraw_leftovers(rest: Rest, has_peers: bool) {
    loop {
        let withdrawal = async {
            let roles = webhook_roles(&rest).await?;
            try_join_all(roles.iter().map(|role| withdraw(&rest, &role.webhooks, DEFAULT_OVERLAP))).await
        };
        match withdrawal.await {
            Ok(_) if has_peers => sleep(DEFAULT_OVERLAP * CONTEST_EVERY).await,
            Ok(_) => return,
            Err(error) => {
                tracing::debug!("cannot look for the webhooks of another release: {error} (retrying)");
                sleep(DEFAULT_OVERLAP).await;
            }
        }
    }
}

/// Ends when the configurations called `name` are gone. It fails only for lack of a permission.
pub async fn withdraw(rest: &Rest, name: &str, overlap: Duration) -> Result<(), ClientError> {
    let started = Instant::now();
    let mut has_announced = false;
    loop {
        match contest(rest, name, overlap).await {
            Ok(Outcome::Gone) => return Ok(()),
            Ok(Outcome::StillServed) => {
                if !std::mem::replace(&mut has_announced, true) {
                    tracing::info!(
                        "a replica still serves the webhooks {name}; they are withdrawn when it has stopped"
                    );
                }
                if started.elapsed() > overlap * LONGEST_ROLLOUT {
                    sleep(overlap * CONTEST_EVERY).await;
                }
            }
            Err(error) if error.is_forbidden() => return Err(error),
            // Another replica is withdrawing them too.
            Err(error) if error.is_conflict() || error.is_not_found() => sleep(overlap / 10).await,
            Err(error) => {
                announce(format_args!("cannot withdraw the webhooks {name}: {error} (retrying)"));
                sleep(overlap).await;
            }
        }
    }
}

enum Outcome {
    Gone,
    StillServed,
}

async fn contest(rest: &Rest, name: &str, overlap: Duration) -> Result<Outcome, ClientError> {
    let key = Key::cluster(name);
    let mut marked = Vec::new();
    for (resource, mut live) in read(rest, name).await? {
        if !live.annotations().contains_key(CONTESTED) {
            let mark =
                json!({"resourceVersion": live.resource_version(), "annotations": {CONTESTED: "none"}});
            let patch = Patch::Merge(json!({"metadata": mark}));
            live = decode(&rest.patch(&resource, &key, None, &patch, &PatchParams::default()).await?)?;
        }
        marked.push((resource, live.resource_version()));
    }
    if marked.is_empty() {
        return Ok(Outcome::Gone);
    }
    let since = Instant::now();
    while since.elapsed() < overlap {
        sleep(overlap / 5).await;
        let live = read(rest, name).await?;
        if live.into_iter().any(|(resource, live)| !marked.contains(&(resource, live.resource_version()))) {
            return Ok(Outcome::StillServed);
        }
    }
    for (resource, resource_version) in marked {
        let unchanged = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        rest.delete(&resource, &key, &unchanged).await?;
    }
    tracing::info!("withdrew the webhooks {name}, which no replica serves");
    Ok(Outcome::Gone)
}

/// A configuration that no release of ours made is left out.
async fn read(rest: &Rest, name: &str) -> Result<Vec<(ResourceType, DynamicObject)>, ClientError> {
    let mut found = Vec::new();
    for (resource, key) in configurations_named(name) {
        let live: Option<DynamicObject> =
            rest.get_opt(&resource, &key).await?.as_ref().map(decode).transpose()?;
        found.extend(
            live.filter(|live| live.annotations().contains_key(REVISION)).map(|live| (resource, live)),
        );
    }
    Ok(found)
}
