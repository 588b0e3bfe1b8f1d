//! What a member waits for between its rounds.

use std::{
    collections::HashMap,
    convert::Infallible,
    hash::{BuildHasher, RandomState},
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, api::WatchParams};
use tokio::{sync::watch, time::sleep_until};

use crate::election::{Lock, Standing, holder};

/// Ends when a member that has begun to work may no longer.
pub(super) async fn deadline_passes(mut standing: watch::Receiver<Standing>) {
    drop(standing.wait_for(|standing| standing.deadline().is_some()).await);
    loop {
        let deadline = standing.borrow().deadline().filter(|until| std::time::Instant::now() < *until);
        let Some(deadline) = deadline else { return };
        sleep_until(deadline.into()).await;
    }
}

/// Starts a round when a peer comes, goes or names something else, or when our own Lease is touched. A renewal is no news.
pub(super) async fn watch_members(lock: &Lock, selector: String, ours: String) -> Infallible {
    let hasher = RandomState::new();
    let mut said = HashMap::new();
    let is_news = |lease: &Lease, is_deleted: bool| {
        let name = lease.name_any();
        if is_deleted {
            said.remove(&name);
            return true;
        }
        let annotations = (name != ours).then(|| lease.annotations());
        let says = hasher.hash_one((holder(lease), annotations));
        said.insert(name, says) != Some(says)
    };
    lock.watch_for(WatchParams::default().labels(&selector), is_news).await
}
