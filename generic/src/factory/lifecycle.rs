//! Starting, running and stopping a factory.

use std::{
    future::Future,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use remuda_rest::Representation;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};

use super::{Core, Leadership, SharedControllerFactory, StopOnDrop};
use crate::{
    CacheError, NotReady, RunError,
    cache::{LONGEST_START, SharedInformer},
    support::announce,
};

/// How long cancelled tasks get to end. Only code that blocks its thread takes any time.
const CANCEL_WAIT: Duration = Duration::from_secs(1);

/// Ends at SIGTERM or Ctrl-C. It listens from when it is called, which must be within a tokio runtime.
#[doc(alias = "SetupSignalContext")]
pub fn shutdown_signal() -> impl Future<Output = ()> + Send {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [SignalKind::terminate(), SignalKind::interrupt()].map(signal)
    };
    #[cfg(windows)]
    let signals = [tokio::signal::windows::ctrl_c()];
    async move {
        let waits = signals.map(|signal| {
            Box::pin(async move {
                match signal {
                    Ok(mut signal) => drop(signal.recv().await),
                    Err(error) => {
                        announce(format_args!("cannot listen for a shutdown signal: {error}"));
                        std::future::pending().await
                    }
                }
            })
        });
        futures::future::select_all(waits).await;
    }
}

impl SharedControllerFactory {
    /// Starts the caches but no handler, and returns at once. Kinds that are first used later start by themselves.
    /// Repeating it is harmless.
    pub async fn start(&self) {
        if !self.core.context.caches.is_running() {
            self.core.warn_of_misplaced_options();
        }
        self.core.context.caches.start(&Handle::current());
        self.core.context.background.start(&Handle::current());
    }

    /// Whether every cache in use is filled and watching.
    pub fn readiness(&self) -> Result<(), NotReady> {
        let fault = |informer: &Arc<SharedInformer>| match informer.readiness() {
            Err(CacheError::NotFilled { .. }) if informer.usage().may_be_filling() => None,
            readiness => readiness.err(),
        };
        let mut causes: Vec<_> = self.core.in_use().iter().filter_map(fault).collect();
        if causes.is_empty() && self.core.context.caches.is_cancelled() {
            causes.push(CacheError::FactoryStopped);
        }
        if causes.is_empty() { Ok(()) } else { Err(NotReady(causes)) }
    }

    /// Waits, for as long as it takes, until every cache in use is filled and watching. Fails if the factory stops first.
    pub async fn ready(&self) -> Result<(), NotReady> {
        loop {
            join_all(self.core.in_use().iter().map(|informer| informer.wait_for_first_lists())).await;
            match self.readiness() {
                Err(_) if !self.core.context.caches.is_cancelled() => {}
                outcome => return outcome,
            }
            tokio::task::yield_now().await;
        }
    }

    /// Like [`ready`](Self::ready), but after `time_limit` it fails with what is not ready, and why.
    pub async fn wait_for_cache_sync(&self, time_limit: Duration) -> Result<(), NotReady> {
        timeout(time_limit, self.ready()).await.unwrap_or_else(|_| self.readiness())
    }

    /// Fills the caches, runs handlers until `shutdown` ends, lets the running ones finish, and stops everything.
    ///
    /// A kind that cannot be listed is reported and retried, and holds back only its own handlers. Handlers that
    /// outlast [`Timeouts::shutdown`](crate::Timeouts::shutdown) are cancelled. Dropping the future is like
    /// [`abort`](Self::abort).
    pub async fn run(&self, shutdown: impl Future<Output = ()>) -> Result<(), RunError> {
        let core = &self.core;
        let context = &self.core.context;
        if core.preview.is_some() {
            return Err(RunError::BuiltForPreview);
        } else if core.ran.swap(true, Ordering::AcqRel) {
            return Err(RunError::AlreadyRan);
        }
        let stop = StopOnDrop(core.clone());
        self.start().await;
        let work = async {
            core.await_first_lists().await;
            context.working.open();
            if context.gate.get().is_none() {
                context.leading.open();
            }
            context.workers.start(&Handle::current());
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = shutdown => {}
            () = context.workers.cancelled() => {}
            () = work => {}
        }

        context.draining.cancel();
        context.workers.close();
        context.background.close();
        let grace = context.options.timeouts.shutdown;
        let drain = async {
            context.workers.ended_or_cancelled().await;
            tokio::select! {
                () = context.background.ended() => {}
                () = context.workers.cancelled() => {}
            }
        };
        let drained = timeout(grace, drain).await.is_ok();
        let running = core.kinds.controllers().iter().flat_map(|controller| controller.running()).collect();
        if let Some(events) = context.events.get().filter(|_| !context.workers.is_cancelled()) {
            context.workers.cancel();
            tokio::select! {
                () = events.flush() => {}
                () = context.caches.cancelled() => {}
            }
        }
        if context.workers.is_fenced() {
            let handover = self.handover().await;
            core.last_handover.get_or_init(|| handover);
        }
        drop(stop);
        let ended = [&context.workers, &context.background, &context.caches].map(|tasks| tasks.ended());
        drop(timeout(CANCEL_WAIT, join_all(ended)).await);
        if drained { Ok(()) } else { Err(RunError::GraceExceeded { grace, running }) }
    }

    /// Stops everything now. Each running handler is cancelled at its next `await`, and [`run`](Self::run) returns.
    pub fn abort(&self) {
        self.core.stop();
    }
}

impl Core {
    pub fn in_use(&self) -> Vec<Arc<SharedInformer>> {
        let mut informers = self.kinds.wanted(|_| true);
        let child_watches = self.context.unowned().filter(|other| other.secondary.is_none());
        informers.extend(child_watches.map(|watch| watch.informer.clone()));
        informers.retain(|informer| informer.counts_for_readiness());
        informers
    }

    /// Warns if options were set for the whole objects of a kind but only its metadata is cached, or the reverse.
    fn warn_of_misplaced_options(&self) {
        let options = &self.context.options;
        let used = self.kinds.wanted(|_| true);
        for cache in &used {
            let kind = &cache.resource.api().kind;
            let partial = format!("PartialObjectMeta<{kind}>");
            let (other, set_for, read_as) = match cache.representation {
                Representation::Whole => (Representation::Metadata, &partial, kind),
                Representation::Metadata => (Representation::Whole, kind, &partial),
            };
            if options.own(&cache.resource, cache.representation).is_none()
                && options.own(&cache.resource, other).is_some()
                && !used.iter().any(|used| used.resource == cache.resource && used.representation == other)
            {
                announce(format_args!(
                    "the options for {set_for} do not hold for the cache of {read_as}; set its own with `kind::<{read_as}>`"
                ));
            }
        }
    }

    /// Waits until each cache is filled, failing or stalled, and logs those that are slow.
    pub async fn await_first_lists(&self) {
        let time_limit = self.context.options.timeouts.startup.max(Duration::from_millis(10));
        let started = Instant::now();

        loop {
            let informers = self.in_use();
            tokio::select! {
                _ = join_all(informers.iter().map(|informer| informer.wait_until(|informer| !informer.is_filling()))) => return,
                () = sleep(time_limit) => {}
            }
            let slow = self.kinds.wanted(SharedInformer::is_filling);
            slow.iter()
                .filter_map(|informer| informer.readiness().err())
                .for_each(|why| announce(format_args!("{why}")));
            let moving = slow.iter().any(|informer| informer.stalled_for() < time_limit / 2);
            if !moving || started.elapsed() >= time_limit.saturating_mul(LONGEST_START) {
                return;
            }
        }
    }

    pub(super) fn stop(&self) {
        self.context.workers.cancel();
        self.context.caches.cancel();
        self.context.background.cancel();
        self.context.draining.cancel();
        // The entries stay, so that `readiness` can say that they have stopped.
        self.kinds.controllers().iter().for_each(|controller| controller.stop());
        // Opening the gates drops the registrations that wait behind them, because stopped informers accept no
        // listener.
        self.context.working.open();
        self.context.leading.open();
    }
}
