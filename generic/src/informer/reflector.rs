//! Lists and watches one source for ever, whatever the network and the server do.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::FutureExt;
use kube::api::ListParams;
use prometheus_client::metrics::counter::Counter;
use remuda_rest::{ErrorKind, Representation, Result};
use tokio::time::{Instant, sleep};

use super::SharedInformer;
use crate::{
    ClientError, Selector,
    factory::announce,
    queue::doubled,
    store::ordinal,
    wire::{EventType, Query, Watch},
};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// A watch that lasted this long, or for its whole lifetime, resets the backoff.
const STEADY: Duration = Duration::from_secs(10);

/// No server is restored between two watches that are this close.
const SEAMLESS: Duration = Duration::from_secs(1);

pub(super) struct Reflector {
    informer: Arc<SharedInformer>,
    source: usize,
    query: Query,
    /// Where the next watch starts. `None` asks for a list.
    version: Option<String>,
    /// When the last watch ended, if it was heard from and ran its whole life.
    ended_well: Option<Instant>,
    failures: u32,
    restarts: Counter,
}

impl Reflector {
    pub fn new(informer: Arc<SharedInformer>, source: usize) -> Self {
        let restarts = informer.context.metrics.watch_restarts(&informer.resource);
        Self {
            query: informer.query(source),
            informer,
            source,
            version: None,
            ended_well: None,
            failures: 0,
            restarts,
        }
    }

    pub async fn run(mut self) {
        *self.informer.progress.lock() = Instant::now();
        loop {
            if let Err(error) = self.round().await {
                self.back_off(error).await;
            }
        }
    }

    /// Lists if need be, and follows one watch to its end.
    async fn round(&mut self) -> Result<()> {
        let longest = self
            .informer
            .context
            .options
            .timeouts
            .watch
            .clamp(Duration::from_secs(1), Duration::from_secs(43_200));
        let lifetime = Duration::from_secs(longest.mul_f64(1.0 - fastrand::f64() / 4.0).as_secs().max(1));
        let (mut watch, mut version) = self.connect(lifetime).await?;
        self.set_problem(None);

        let (informer, source, opened) = (self.informer.clone(), self.source, Instant::now());
        let mut heard = false;
        let ended = loop {
            let event = watch.next(|kind, head, json| {
                match kind {
                    EventType::Bookmark => informer.store.bookmark(source, head.version()),
                    _ => informer.store.observe(source, head, (kind != EventType::Deleted).then_some(json)),
                }
                head.version().clone_into(&mut version);
                informer.observed.notify_waiters();
            });
            tokio::select! {
                biased;
                () = informer.relist[source].notified() => return Ok(()),
                event = event => match event {
                    Ok(Some(())) => heard = true,
                    other => break other,
                },
            }
            tokio::task::coop::consume_budget().await;
        };

        let steady = opened.elapsed() >= STEADY.min(lifetime.mul_f64(0.9));
        if steady {
            self.failures = 0;
        }
        match ended {
            // A plain cut loses nothing. After a silence or a refusal, anything may have happened.
            Err(error) if matches!(error.kind(), ErrorKind::Connection(_)) => {
                self.version = Some(version);
                return Err(error);
            }
            Err(error) => return Err(error),
            Ok(_) if !steady => self.pause(Duration::ZERO).await,
            Ok(_) => self.ended_well = heard.then(Instant::now),
        }
        self.version = Some(version);
        Ok(())
    }

    /// Opens a watch. If that fails the next round lists, since the server may come back with other data.
    async fn connect(&mut self, lifetime: Duration) -> Result<(Watch, String)> {
        let (informer, rest) = (&self.informer, self.informer.rest());
        let ended_well = self.ended_well.take();
        if let Some(version) = self.version.take() {
            let watch = self.query.watch(rest, &version, lifetime).await.inspect_err(|error| {
                self.version =
                    error.status().is_some_and(|status| status.code == 429).then(|| version.clone());
            })?;
            let seamless = ended_well.is_some_and(|ended| ended.elapsed() < SEAMLESS);
            if seamless || !self.server_is_behind(&version).await? {
                return Ok((watch, version));
            }
            announce(format_args!(
                "the API server has gone back in time, so {} is listed again",
                self.query.resource
            ));
        }
        // This list answers every request for one that was made until now.
        informer.relist[self.source].notified().now_or_never();
        let mut listing = informer.store.begin_listing(self.source);
        let page_size = informer.settings.page_size;
        let version = self.query.pages(rest, page_size, |head, json| {
            informer.store.stage(&mut listing, head, json);
            *informer.progress.lock() = Instant::now();
        });
        let version = version.await?;

        // A cache that cannot watch would be stale from its first moment, so it does not count as filled.
        let first = !informer.store.is_filled();
        let opened = if first { Some(self.query.watch(rest, &version, lifetime).await?) } else { None };
        informer.store.commit(listing, &version);
        if first && informer.store.is_filled() {
            informer.announce_filled();
        }
        informer.health.send_modify(|_| {});
        match opened {
            Some(watch) => Ok((watch, version)),
            None => Ok((self.query.watch(rest, &version, lifetime).await?, version)),
        }
    }

    /// A server restored from a backup accepts a watch from its own future, and says nothing on it.
    async fn server_is_behind(&self, version: &str) -> Result<bool> {
        // Without selectors the server reads one object. A name stays, since permission may be limited to it.
        let query = Query {
            labels: Selector::everything(),
            fields: self.query.fields.only_names(),
            representation: Representation::Metadata,
            ..self.query.clone()
        };
        let page = query.page(self.informer.rest(), ListParams::default().limit(1), |_, _| {}).await?;
        let theirs = page.resource_version.as_deref().and_then(ordinal);
        Ok(theirs.zip(ordinal(version)).is_some_and(|(theirs, ours)| theirs < ours))
    }

    async fn back_off(&mut self, error: ClientError) {
        self.restarts.inc();
        let asked = error.retry_after().unwrap_or_default().min(LONGEST_RETRY_AFTER);
        // One expired version or one cut connection is routine.
        let routine = self.failures == 0
            && self.informer.store.is_filled()
            && (error.is_expired() || self.version.is_some());
        if routine || (error.is_not_served() && self.informer.is_excused()) {
            tracing::debug!(%error, "starting the watch again");
        } else {
            announce(format_args!("{error} (retrying)"));
            self.set_problem(Some(error));
        }
        self.pause(asked).await;
    }

    async fn pause(&mut self, at_least: Duration) {
        self.failures = self.failures.saturating_add(1);
        let longest =
            doubled(FIRST_BACKOFF, self.failures).min(self.informer.context.options.timeouts.reconnect);
        sleep(at_least + longest.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }

    fn set_problem(&self, problem: Option<ClientError>) {
        let failing = problem.is_some();
        self.informer.health.send_if_modified(|problems| {
            let failed = std::mem::replace(&mut problems[self.source], problem).is_some();
            let unserved = problems.iter().flatten().any(ClientError::is_not_served);
            self.informer.unserved.store(unserved, Ordering::Release);
            if failed && !failing {
                tracing::info!(resource = %self.query.resource, "the watch has recovered");
            }
            failed || failing
        });
    }
}
