//! Deletes webhook configurations that no replica serves. Left in place, they would refuse every write that they cover.
//!
//! The configurations are first marked as contested. A replica that serves them removes that mark at once, so they are
//! deleted only if they then stay unchanged for a while.

use std::time::Duration;

use futures::future::try_join_all;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::api::{DeleteParams, Preconditions};
use remuda_generic::__private::announce;
use remuda_rest::{Error as ClientError, Key, ResourceType, Rest};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{live::LiveObject, role::webhook_roles};

/// The annotation with the digest of a release's webhook settings. It marks the objects that Remuda registered.
pub const REVISION: &str = "remuda-webhook/revision";
/// The annotation with which another release asks whether any replica of that revision is still running.
pub const CONTESTED: &str = "remuda-webhook/contested";
/// How long a replica has to remove the `CONTESTED` mark, unless the program sets `Timings::overlap`.
pub const DEFAULT_OVERLAP: Duration = Duration::from_secs(10);
/// How often a registration is contested, as a multiple of the overlap.
pub const CONTEST_EVERY: u32 = 6;
/// For this many overlaps a withdrawal assumes that a rollout is in progress, and marks the configurations again as
/// soon as the mark is removed.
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

/// Deletes the configurations called `name` once no replica serves them, and then returns. It fails only for lack of a
/// permission.
pub async fn withdraw(rest: &Rest, name: &str, overlap: Duration) -> Result<(), ClientError> {
    let started = Instant::now();
    let mut has_announced = false;
    loop {
        match contest(rest, name, overlap).await {
            Ok(Outcome::Gone) => return Ok(()),
            Ok(Outcome::StillServed) => {
                if !std::mem::replace(&mut has_announced, true) {
                    tracing::info!(
                        "a replica still serves the webhooks {name}; their configurations are deleted once it has stopped"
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

/// Marks the configurations as contested, and deletes them if they then stay unchanged for `overlap`.
async fn contest(rest: &Rest, name: &str, overlap: Duration) -> Result<Outcome, ClientError> {
    let mut marked = read(rest, name).await?;
    for live in marked.iter_mut().filter(|live| live.annotation(CONTESTED).is_none()) {
        live.json = live.patch(rest, json!({"metadata": {"annotations": {CONTESTED: "none"}}}), None).await?;
    }
    let is_unchanged = |live: &LiveObject| {
        marked.iter().any(|old| old.resource == live.resource && old.version() == live.version())
    };
    if marked.is_empty() {
        return Ok(Outcome::Gone);
    }
    let since = Instant::now();
    while since.elapsed() < overlap {
        sleep(overlap / 5).await;
        if !read(rest, name).await?.iter().all(is_unchanged) {
            return Ok(Outcome::StillServed);
        }
    }
    for live in &marked {
        let unchanged = Preconditions { resource_version: live.version(), uid: None };
        rest.delete(&live.resource, &live.key, &DeleteParams::default().preconditions(unchanged)).await?;
    }
    tracing::info!("deleted the webhook configurations {name}, which no replica serves");
    Ok(Outcome::Gone)
}

/// Leaves out a configuration without a revision, which Remuda did not register.
async fn read(rest: &Rest, name: &str) -> Result<Vec<LiveObject>, ClientError> {
    let mut found = LiveObject::read_all(rest, configurations_named(name)).await?;
    found.retain(|live| live.annotation(REVISION).is_some());
    Ok(found)
}
