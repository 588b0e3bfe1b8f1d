//! Makes the requests that a [`CatchUp`] asks for, and records this process's own progress for the next owner.

use std::{pin::pin, time::Duration};

use futures::{
    FutureExt,
    future::{OptionFuture, pending, try_join_all},
};
use kube::api::ListParams;
use remuda_rest::Representation;
use tokio::time::{Instant, sleep_until, timeout};

use super::SharedInformer;
use crate::{
    CacheError, ClientError,
    cache::{
        CacheProgress, CatchUp, CatchUpAction, CatchUpAnswer, Handover, LogicalTime, PROMPT_DELIVERY,
        Partition, ReflectorEvent, RequiredVersions, Snapshot, version_number,
    },
    support::{Query, stable_hash},
};

impl SharedInformer {
    /// The versions that the next owner must reach, by watch id. A watch is left out if it has not yet told at which
    /// version one of our deletes happened.
    pub async fn required_versions(&self) -> Vec<(u64, RequiredVersions)> {
        let asked = self.store.versions().now();
        let partitions = self.store.partitions();
        let is_known = |partition: &Partition| !self.store.versions().awaits_departure(partition, asked);
        drop(timeout(PROMPT_DELIVERY, self.observed_until(|| partitions.iter().all(is_known))).await);
        let required =
            |partition| Some((self.watch_id(partition), self.store.versions().required(partition)?));
        partitions.iter().filter(|partition| is_known(partition)).filter_map(required).collect()
    }

    /// A hash of the watch's query. It is the same in two processes whose watches deliver the same events.
    fn watch_id(&self, partition: &Partition) -> u64 {
        let Query { resource, namespace, labels, fields, .. } = self.settings.query(partition.namespace());
        let api = resource.api();
        let namespace = namespace.unwrap_or_default();
        stable_hash(&format!("{}\n{}\n{namespace}\n{labels}\n{fields}", api.group, api.plural))
    }

    /// Waits until the cache shows all that `handover` covers. Fails if a namespace with older data is still failing
    /// after the request timeout. A namespace that enters meanwhile is listed afresh anyway.
    pub async fn catch_up(&self, handover: &Handover) -> Result<(), CacheError> {
        let asked = self.store.versions().now();
        let partitions = self.store.partitions();
        let each = partitions.iter().map(|partition| async move {
            let mut caught_up = pin!(self.catch_up_partition(partition, handover, asked));
            while timeout(self.time_limit(), &mut caught_up).await.is_err() {
                if let Some(cause) = self.failure_of(partition).filter(|_| self.store.is_readable(partition))
                {
                    return Err(CacheError::Failing { resource: self.resource.clone(), cause });
                }
            }
            Ok(())
        });
        try_join_all(each).await?;
        self.store.delivered().await;
        Ok(())
    }

    fn time_limit(&self) -> Duration {
        self.context.options.timeouts.request.max(Duration::from_millis(10))
    }

    async fn catch_up_partition(&self, partition: &Partition, handover: &Handover, asked: LogicalTime) {
        let mut catch_up = CatchUp::new(handover, self.watch_id(partition), self.time_limit() / 2);
        let mut health = self.health.subscribe();
        let (mut request, mut answer) = (pending().boxed(), None);
        loop {
            let observed = self.observed.notified();
            match catch_up.step(answer.take(), self.progress_of(partition, asked), Instant::now()) {
                Some(CatchUpAction::ReadVersion) => {
                    request = self.present_version(partition).map(CatchUpAnswer::Version).boxed()
                }
                Some(CatchUpAction::TakeSnapshot) => {
                    request = self.snapshot(partition).map(CatchUpAnswer::Snapshot).boxed()
                }
                Some(CatchUpAction::RaiseTarget(version, snapshot)) => {
                    // If the reflector skips events, none of them tells the next owner how far to come.
                    let required = RequiredVersions { changed: 0, listed: snapshot.map_or(0, |_| version) };
                    self.store.versions().extend(partition, required);
                    self.tell_reflector(partition, ReflectorEvent::TargetRaised(version, snapshot));
                }
                Some(CatchUpAction::RequestList) => {
                    self.tell_reflector(partition, ReflectorEvent::RelistRequested);
                    continue;
                }
                None if catch_up.is_done() => return,
                None => {}
            }
            tokio::select! {
                answered = &mut request => (request, answer) = (pending().boxed(), Some(answered)),
                () = observed => {}
                _ = health.changed() => {}
                Some(()) = OptionFuture::from(catch_up.deadline().map(sleep_until)) => {}
            }
        }
    }

    fn progress_of(&self, partition: &Partition, asked: LogicalTime) -> CacheProgress {
        // This lock comes first, because it waits for a commit that is about to make the partition readable.
        let versions = self.store.versions();
        let (reached, has_listed) = (versions.reached(partition), versions.has_listed(partition));
        let has_fresh_list = versions.has_listed_since(partition, asked);
        drop(versions);
        let is_not_served = self.health.borrow().get(partition).is_some_and(ClientError::is_not_served);
        let answers_no_read = is_not_served || self.is_stopped() || self.is_unavailable(partition);
        CacheProgress { reached, has_listed, has_fresh_list, answers_no_read }
    }

    /// The version that etcd has now.
    async fn present_version(&self, partition: &Partition) -> Option<u64> {
        let query = self.settings.query(partition.namespace()).cheapest();
        let page = query.page(self.rest(), ListParams::default().limit(1), |_, _| {}).await;
        version_number(&page.inspect_err(note_failure).ok()?.resource_version?)
    }

    async fn snapshot(&self, partition: &Partition) -> Option<Snapshot> {
        let query =
            Query { representation: Representation::Metadata, ..self.settings.query(partition.namespace()) };
        let listed =
            query.pages(self.rest(), self.settings.page_size, Snapshot::default, |snapshot, head, _| {
                snapshot.newest = snapshot.newest.max(version_number(head.version()).unwrap_or(u64::MAX));
                snapshot.count += 1;
            });
        let (snapshot, version) = listed.await.inspect_err(note_failure).ok()?;
        Some(Snapshot { version: version_number(&version)?, ..snapshot })
    }

    /// Waits until `holds` is true. It is checked again after each watch event.
    pub(super) async fn observed_until(&self, holds: impl Fn() -> bool) {
        loop {
            let observed = self.observed.notified();
            if holds() {
                return;
            }
            observed.await;
        }
    }
}

fn note_failure(error: &ClientError) {
    tracing::debug!(%error, "a request for catching up failed, so the cache is listed again");
}
