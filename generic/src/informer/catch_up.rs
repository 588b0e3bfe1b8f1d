//! Brings a cache up to what an earlier owner of its work has written, however far its watch lags.
//!
//! Each source gets a version to reach, from the earlier owner's [`Handover`] or else from a consistent read. That version
//! is never lowered. In particular, the version of the API server's watch cache says nothing, because that cache can lag
//! behind etcd. A source that is not there soon is given a [goal](super::goal). A list of the objects is the last
//! resort: where versions are no numbers, or the goal is not reached.

use std::{pin::pin, time::Duration};

use futures::future::try_join_all;
use kube::api::ListParams;
use remuda_rest::Representation;
use tokio::time::timeout;

use super::{Handover, SharedInformer, goal::Snapshot};
use crate::{
    CacheError, ClientError, Selector,
    buckets::stable_hash,
    store::{Extent, Moment, Source, ordinal},
    wire::Query,
};

/// A watch that does not lag brings a change within this time.
const PROMPT: Duration = Duration::from_millis(250);

impl SharedInformer {
    /// How far each source has come. One in which an own delete has no version yet is left out.
    pub async fn extents(&self) -> Vec<(u64, Extent)> {
        let asked = self.store.now();
        let sources = self.store.sources();
        let are_known = || sources.iter().all(|source| !self.store.awaits_departure(source, asked));
        drop(timeout(PROMPT, self.observed_until(are_known)).await);
        let known = sources.iter().filter(|source| !self.store.awaits_departure(source, asked));
        known.filter_map(|source| Some((self.identity_of(source), self.store.extent(source)?))).collect()
    }

    /// The same in two processes whose watches of the source bring the same events.
    fn identity_of(&self, source: &Source) -> u64 {
        let Query { resource, namespace, labels, fields, .. } = self.query(source);
        let api = resource.api();
        let namespace = namespace.unwrap_or_default();
        stable_hash(&format!("{}\n{}\n{namespace}\n{labels}\n{fields}", api.group, api.plural))
    }

    /// Fails if a source holds older data and is still failing after the request timeout. One that enters meanwhile is
    /// listed afresh anyway.
    pub async fn catch_up(&self, handover: &Handover) -> Result<(), CacheError> {
        let asked = self.store.now();
        let sources = self.store.sources();
        let each = sources.iter().map(|source| async move {
            let mut caught_up = pin!(self.catch_up_source(source, handover, asked));
            while timeout(self.patience(), &mut caught_up).await.is_err() {
                let problem = self.health.borrow().get(source).cloned();
                if let Some(cause) = problem.filter(|_| self.store.is_readable(source)) {
                    return Err(CacheError::Failing { resource: self.resource.clone(), cause });
                }
            }
            Ok(())
        });
        try_join_all(each).await?;
        self.store.delivered().await;
        Ok(())
    }

    fn patience(&self) -> Duration {
        self.context.options.timeouts.request.max(Duration::from_millis(10))
    }

    async fn catch_up_source(&self, source: &Source, handover: &Handover, asked: Moment) {
        let was_listed = |since| self.is_stopped() || self.store.has_listed_since(source, since);
        let is_harmless = |since| was_listed(since) || self.answers_no_read(source);
        self.wait_until(|_| is_harmless(Moment::default())).await;
        let is_proven = tokio::select! {
            biased;
            () = self.wait_until(|_| is_harmless(asked)) => was_listed(asked),
            reached = self.reach(source, handover) => reached.is_some(),
        };
        if !is_proven {
            // This also outdates a list that waits for its watch.
            self.request_list(source);
            self.wait_until(|_| is_harmless(asked)).await;
        }
    }

    /// Whether the source has left, is forbidden, or failed to be filled. A kind that is not served has no objects.
    fn answers_no_read(&self, source: &Source) -> bool {
        self.is_set_aside(source) || self.health.borrow().get(source).is_some_and(ClientError::is_not_served)
    }

    /// `None` if only a list will do.
    async fn reach(&self, source: &Source, handover: &Handover) -> Option<()> {
        if !self.store.has_reached(source, 0) {
            return None;
        }
        let goal = self.running.lock().as_ref()?.reflectors.get(source)?.goal.clone();
        let recorded = match &handover.released {
            Some(sources) => sources.get(&self.identity_of(source)).copied(),
            None => Some(Extent::default()),
        };
        let Extent { changed, listed } = recorded.unwrap_or_default();
        let target = match recorded.is_none() || handover.has_expired {
            true => self.present_version(source).await?,
            false => changed.max(listed),
        };
        let reached = |version| self.observed_until(move || self.store.has_reached(source, version));
        let mut snapshot = None;
        if target <= changed {
            drop(timeout(PROMPT, reached(target)).await);
        } else {
            // No event need have this version, so a quiet watch may never come to it by itself.
            tokio::select! {
                biased;
                () = reached(target) => {}
                taken = self.snapshot(source) => snapshot = Some(taken?),
            }
        }
        if !self.store.has_reached(source, target) {
            // If events are skipped, none of them tells the next owner how far to come.
            self.store.extend(source, Extent { changed: 0, listed: snapshot.map_or(0, |_| target) });
            goal.raise(target, snapshot);
        }
        timeout(self.patience() / 2, reached(target)).await.ok()
    }

    /// The version that etcd has now.
    async fn present_version(&self, source: &Source) -> Option<u64> {
        let query = self.query(source);
        let query = Query {
            labels: Selector::everything(),
            // A name stays, since permission may be limited to it.
            fields: query.fields.only_names(),
            representation: Representation::Metadata,
            ..query
        };
        let page = query.page(self.rest(), ListParams::default().limit(1), |_, _| {}).await;
        ordinal(&page.inspect_err(note_failure).ok()?.resource_version?)
    }

    async fn snapshot(&self, source: &Source) -> Option<Snapshot> {
        let query = Query { representation: Representation::Metadata, ..self.query(source) };
        let listed =
            query.pages(self.rest(), self.settings.page_size, Snapshot::default, |snapshot, head, _| {
                snapshot.newest = snapshot.newest.max(ordinal(head.version()).unwrap_or(u64::MAX));
                snapshot.count += 1;
            });
        let (snapshot, version) = listed.await.inspect_err(note_failure).ok()?;
        Some(Snapshot { version: ordinal(&version)?, ..snapshot })
    }

    /// Waits until `holds`, which is asked again after each watch event.
    pub(super) async fn observed_until(&self, holds: impl Fn() -> bool) {
        loop {
            let mut observed = pin!(self.observed.notified());
            observed.as_mut().enable();
            if holds() {
                return;
            }
            observed.await;
        }
    }
}

fn note_failure(error: &ClientError) {
    tracing::debug!(%error, "catching up by a list");
}
