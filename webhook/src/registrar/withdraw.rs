//! Takes a registration out of the cluster for a release that serves no webhooks.
//!
//! It contests the registration as any other release does, so one that still has a replica stays.

use kube::api::{DeleteParams, Preconditions};
use remuda_generic::__private::announce;
use remuda_rest::Rest;
use tokio::time::sleep;

use super::{
    CONTEST_EVERY, configurations_named,
    live::{CONTESTED, Live, REVISION},
};
use crate::{Error, Timings};

/// Deletes the configurations of the [`Webhooks`](crate::Webhooks) called `name`, once no replica serves them. It is
/// for a release that has given up its webhooks, and ends when they are gone.
///
/// A replica has the overlap of `timings` to object. A CRD keeps its conversion, since versions that differ would lose
/// data without. It needs `get`, `patch` and `delete` on both configurations, and fails only for lack of those.
pub async fn withdraw(rest: &Rest, name: &str, timings: Timings) -> Result<(), Error> {
    timings.check()?;
    loop {
        match contest(rest, name, timings).await {
            Ok(true) => return Ok(()),
            Ok(false) => sleep(timings.overlap * CONTEST_EVERY).await,
            Err(Error::Client(error)) if error.is_forbidden() => return Err(error.into()),
            Err(error) => {
                announce(format_args!("cannot withdraw the webhooks {name}: {error} (retrying)"));
                sleep(timings.overlap).await;
            }
        }
    }
}

/// Whether the configurations are gone.
async fn contest(rest: &Rest, name: &str, timings: Timings) -> Result<bool, Error> {
    let registered = read(rest, name).await?;
    if registered.is_empty() {
        return Ok(true);
    }
    for one in &registered {
        one.annotate(rest, CONTESTED, Some("none")).await?;
    }
    sleep(timings.overlap).await;
    let registered = read(rest, name).await?;
    if registered.iter().any(|one| one.annotation(CONTESTED).is_none()) {
        return Ok(false);
    }
    for one in &registered {
        let resource_version = one.version().as_str().map(str::to_owned);
        let as_read = DeleteParams::default().preconditions(Preconditions { resource_version, uid: None });
        rest.delete(&one.resource, &one.key, &as_read).await?;
    }
    tracing::info!("withdrew the webhooks {name}, which no replica serves");
    Ok(true)
}

/// A configuration that no release of ours made is left out.
async fn read(rest: &Rest, name: &str) -> Result<Vec<Live>, Error> {
    let mut live = Vec::new();
    for (resource, key) in configurations_named(name) {
        live.extend(Live::read(rest, resource, key).await?.filter(|one| one.annotation(REVISION).is_some()));
    }
    Ok(live)
}
