//! Brings a cache up to what an earlier owner of its work has written, however far its watch lags.
//!
//! A quiet watch gives no sign of how far it has come, so each source needs a version that it can be seen to reach.
//! That comes from the earlier owner's [`Handover`], or else from the server. A watch that is not there soon is
//! [replayed](super::goal). A list is the last resort: where versions are no numbers, or the replay does not arrive.

use std::{pin::pin, time::Duration};

use futures::future::try_join_all;
use kube::api::ListParams;
use remuda_rest::Representation;
use tokio::time::{sleep, timeout};

use super::{Handover, SharedInformer, goal::Target};
use crate::{
    CacheError, ClientError, Selector,
    buckets::stable_hash,
    store::{Extent, Moment, Source, ordinal},
    wire::Query,
};

/// A watch that does not lag brings a change within this time.
const PROMPT: Duration = Duration::from_millis(250);
/// How long the server itself gives its watch cache to reach a version.
const WATCH_CACHE_LAG: Duration = Duration::from_secs(3);
/// Keeps a list of the watch cache, which has no pages, from returning objects.
const UNLIKELY_NAME: &str = "remuda-version-probe";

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
        let target = self.target(source, handover).await?;
        let reached = || self.observed_until(|| self.store.has_reached(source, goal.version_for(target)));
        if timeout(PROMPT, reached()).await.is_ok() {
            return Some(());
        }
        goal.raise(target);
        timeout(self.patience() / 2, reached()).await.ok()
    }

    /// How far the watch must come to have brought all that the handover covers.
    async fn target(&self, source: &Source, handover: &Handover) -> Option<Target> {
        let recorded = match &handover.released {
            Some(sources) => sources.get(&self.identity_of(source)).copied(),
            None => Some(Extent::default()),
        };
        let Extent { changed, listed } = recorded.unwrap_or_default();
        let served = match recorded {
            None => self.present_version(source, WATCH_CACHE_LAG).await?,
            Some(_) if handover.has_expired => self.present_version(source, Duration::ZERO).await?,
            Some(_) if listed <= changed || self.store.has_reached(source, listed) => 0,
            Some(_) => self.present_version(source, Duration::ZERO).await?.min(listed),
        };
        Some(Target { event: changed, served })
    }

    /// The latest version that a watch can reach now.
    ///
    /// A consistent read brings the server's watch cache up to etcd. Where etcd is too old for that, the watch cache of
    /// a quiet kind stays at its last change, and so looks like one that lags. It then gets `lag` to move on.
    async fn present_version(&self, source: &Source, lag: Duration) -> Option<u64> {
        let query = self.query(source);
        let query = Query {
            labels: Selector::everything(),
            // A name stays, since permission may be limited to it.
            fields: query.fields.only_names(),
            representation: Representation::Metadata,
            ..query
        };
        let stored = self.version_of(&query, ListParams::default().limit(1)).await?;
        let fields =
            if query.fields.selects_everything() { query.fields.named(UNLIKELY_NAME) } else { query.fields };
        let query = Query { fields, ..query };
        let cached = || self.version_of(&query, ListParams::default().match_any());
        let mut version = cached().await?;
        if version < stored && !lag.is_zero() && !self.store.has_reached(source, stored) {
            sleep(lag).await;
            version = cached().await?;
        }
        Some(version.min(stored))
    }

    async fn version_of(&self, query: &Query, params: ListParams) -> Option<u64> {
        let page = query.page(self.rest(), params, |_, _| {}).await;
        let page = page.inspect_err(|error| tracing::debug!(%error, "catching up by a list")).ok()?;
        ordinal(&page.resource_version?)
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
