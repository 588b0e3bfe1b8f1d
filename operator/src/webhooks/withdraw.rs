//! Deletes webhook configurations that no replica serves. Left in place, they would refuse every write that they cover.
//!
//! The configurations are first marked as contested. A replica that serves them removes that mark at once, so they are
//! deleted only if they then stay unchanged for a while.

use std::time::Duration;

use futures::future::try_join_all;
use kube::api::{DeleteParams, Preconditions};
use remuda_generic::__private::announce;
use remuda_rest::{Error as ClientError, Rest};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    live::{LiveObject, configurations_named},
    role::webhook_roles,
};

/// The annotation with which another release asks whether any replica of that revision is still running.
pub const CONTESTED: &str = "remuda-webhook/contested";
/// How long a replica has to remove the `CONTESTED` mark, unless the program sets `Timings::overlap`.
pub const DEFAULT_OVERLAP: Duration = Duration::from_secs(10);
/// How often a registration is contested, as a multiple of the overlap.
pub const CONTEST_EVERY: u32 = 6;
/// For this many overlaps a withdrawal assumes that a rollout is in progress, and marks the configurations again as
/// soon as the mark is removed.
const LONGEST_ROLLOUT: u32 = 60;

/// For an operator that has no webhooks: withdraws those of another release that ran under the same account.
///
/// With `has_peers` it keeps looking, since a rollout can add webhooks and be undone before it has replaced this replica.
pub(crate) async fn withdraw_leftovers(rest: Rest, has_peers: bool) {
    loop {
        let withdrawal = async {
            let roles = webhook_roles(&rest).await?;
            try_join_all(roles.iter().map(|(name, _)| withdraw(&rest, name, DEFAULT_OVERLAP))).await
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
        match delete_if_unserved(rest, name, overlap).await {
            Ok(true) => return Ok(()),
            Ok(false) => {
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

/// Marks the configurations as contested, and deletes them if they then stay unchanged for `overlap`. Returns
/// whether they are gone.
async fn delete_if_unserved(rest: &Rest, name: &str, overlap: Duration) -> Result<bool, ClientError> {
    let read = || LiveObject::read_all(rest, configurations_named(name));
    let mut marked = read().await?;
    for live in marked.iter_mut().filter(|live| live.annotation(CONTESTED).is_none()) {
        live.json = live.patch(rest, json!({"metadata": {"annotations": {CONTESTED: "none"}}}), None).await?;
    }
    let is_unchanged = |live: &LiveObject| {
        marked.iter().any(|old| old.resource == live.resource && old.version() == live.version())
    };
    if marked.is_empty() {
        return Ok(true);
    }
    let since = Instant::now();
    while since.elapsed() < overlap {
        sleep(overlap / 5).await;
        if !read().await?.iter().all(is_unchanged) {
            return Ok(false);
        }
    }
    for live in &marked {
        let unchanged = Preconditions { resource_version: live.version(), uid: None };
        rest.delete(&live.resource, &live.key, &DeleteParams::default().preconditions(unchanged)).await?;
    }
    tracing::info!("deleted the webhook configurations {name}, which no replica serves");
    Ok(true)
}
