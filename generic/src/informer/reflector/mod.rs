//! Lists and watches one source for ever, whatever the network and the server do.
//!
//! A list is the costly request, so a watch that fails is tried again from where it was. The source is listed again
//! only when the server cannot go on from there, or no longer has the history that led there.

mod failure;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::OptionFuture};
use prometheus_client::metrics::counter::Counter;
use remuda_rest::{ErrorKind, Result};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::Notify,
    task::block_in_place,
    time::{Instant, sleep},
};

use self::failure::{has_code, is_cut};
use super::{
    SharedInformer,
    goal::{Goal, REPLAY, Step},
    history::History,
    vigil::Vigil,
};
use crate::{
    metrics::Series,
    registration::Guard,
    report::announce,
    store::{Listing, Source, ordinal},
    wire::{EventType, Query, Watch},
};

/// A watch that lasted this long, or for its whole lifetime, resets the backoff.
const STEADY: Duration = Duration::from_secs(10);

/// A server takes less than this to send the first event that it has.
const SILENCE: Duration = Duration::from_secs(1);

/// No server is restored between two watches that are this close.
const SEAMLESS: Duration = Duration::from_secs(1);
/// The same, with the time that it takes to learn that a proxy holds the second one's headers.
const SEAMLESS_IF_HELD: Duration = Duration::from_secs(4);
/// A first list that waited longer for its watch is too old to start handlers on.
const OLDEST_LIST: Duration = Duration::from_secs(120);

pub(super) struct Reflector {
    informer: Arc<SharedInformer>,
    source: Source,
    relist: Arc<Notify>,
    goal: Arc<Goal>,
    query: Query,
    /// Where the next watch starts. `None` asks for a list.
    history: Option<History>,
    /// A first list that waits for its watch, and when it ended. It belongs to `history`, and goes with it.
    waiting: Option<(Listing, Instant)>,
    /// When the last watch ended, if it was brief, was heard from and ran its whole life.
    ended_well: Option<Instant>,
    /// Whether the server has been out of reach since a watch last opened.
    was_away: bool,
    /// Whether the last request failed for want of a connection.
    was_refused: bool,
    vigil: Vigil,
    failures: u32,
    doubts: u32,
    restarts: Counter,
    _series: Series,
}

/// Owns a reflector. Dropping it ends the task and its connection.
pub(super) struct ReflectorHandle {
    relist: Arc<Notify>,
    pub goal: Arc<Goal>,
    _task: Guard,
}

impl ReflectorHandle {
    /// The request is kept until the reflector takes it.
    pub fn request_list(&self) {
        self.relist.notify_one();
    }
}

impl Reflector {
    pub fn spawn(informer: Arc<SharedInformer>, source: Source) -> ReflectorHandle {
        let tasks = informer.context.caches.clone();
        let relist = Arc::new(Notify::new());
        let goal = Arc::<Goal>::default();
        let (series, restarts) = informer.context.metrics.watch_restarts(&informer.resource);
        let reflector = Self {
            relist: relist.clone(),
            goal: goal.clone(),
            query: informer.query(&source),
            informer,
            source,
            history: None,
            waiting: None,
            ended_well: None,
            was_away: false,
            was_refused: false,
            vigil: Vigil::default(),
            failures: 0,
            doubts: 0,
            restarts,
            _series: series,
        };
        ReflectorHandle { relist, goal, _task: tasks.spawn(reflector.run()).guard() }
    }

    async fn run(mut self) {
        *self.informer.progress.lock() = Instant::now();
        let patience = self.informer.clone().give_up_waiting_for(self.source.clone());
        let rounds = async {
            loop {
                if let Err(error) = self.round().await {
                    self.back_off(error).await;
                }
            }
        };
        // `patience` has a timer, so it must not be polled just after `commit`.
        let ((), ()) = tokio::join!(biased; patience, rounds);
    }

    /// Lists if need be, and follows one watch to its end.
    async fn round(&mut self) -> Result<()> {
        if self.list_is_requested() {
            self.forget();
        }
        if let Some(history) = &mut self.history {
            skip_to_snapshot(&self.informer, &self.source, &self.goal, history);
        }
        let step = self.goal.next_step(self.history.as_ref().and_then(|history| ordinal(&history.version)));
        if step == Step::List {
            self.forget();
        }
        let timeouts = self.informer.context.options.timeouts.clone();
        let lifetime = if step == Step::Replay { REPLAY } else { self.vigil.lifetime(&timeouts) };
        let resumed = self.history.is_some();
        if !resumed {
            self.list().await?;
        }
        let asked = Instant::now();
        let Some(mut watch) = self.open(lifetime, resumed).await? else {
            self.forget();
            return Ok(());
        };
        if step == Step::Replay {
            // On a path that delays every watch it ends late, which is not to be taken for silence.
            watch.allow(REPLAY.saturating_add(self.informer.rest().timeout()));
        }
        if let Some((listing, _)) = self.waiting.take() {
            self.commit(listing).await;
        }
        self.was_away = false;
        if self.informer.set_problem(&self.source, None) {
            tracing::info!(resource = %self.query.resource, namespace = self.source.namespace(), "the watch has recovered");
        }
        let silence = timeouts.silence.max(SILENCE);
        let silence = (step != Step::Replay && lifetime > silence).then_some(silence);
        self.follow(watch, asked + STEADY.min(lifetime.mul_f64(0.9)), silence).await
    }

    /// Takes the request, which the caller must answer by forgetting the history.
    fn list_is_requested(&self) -> bool {
        self.relist.notified().now_or_never().is_some()
    }

    /// Makes the next round list.
    fn forget(&mut self) {
        self.history = None;
        self.waiting = None;
        self.was_refused = false;
        self.doubts = 0;
    }

    async fn list(&mut self) -> Result<()> {
        let informer = &self.informer;
        let begin = || (informer.store.begin_listing(&self.source), History::default());
        let listed =
            self.query.pages(informer.rest(), informer.settings.page_size, begin, |list, head, json| {
                let (listing, history) = list;
                informer.store.stage(listing, head, json);
                history.note_listed(head);
                *informer.progress.lock() = Instant::now();
            });
        let ((listing, mut history), version) = listed.await?;
        history.version = version;
        self.history = Some(history);
        self.was_away = false;
        // A cache that cannot watch would be stale from its first moment, so it does not count as filled.
        if self.is_readable() {
            self.commit(listing).await;
        } else {
            self.waiting = Some((listing, Instant::now()));
        }
        Ok(())
    }

    fn is_readable(&self) -> bool {
        self.informer.store.is_readable(&self.source)
    }

    async fn commit(&self, listing: Listing) {
        let Some(history) = &self.history else { return };
        let informer = &self.informer;
        let first = !self.is_readable();
        let is_long = listing.is_long();
        let commit = || informer.store.commit(listing, &history.version);
        // While this thread is busy, it may be that no other looks at the sockets.
        if is_long && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
            block_in_place(commit);
        } else {
            commit();
        }
        if first {
            *informer.progress.lock() = Instant::now();
            informer.note_filled(&self.source);
        }
        informer.health.send_modify(|_| {});
        if is_long {
            // After `block_in_place` a runtime that shuts down no longer waits for this poll, in which a timer would panic.
            tokio::task::yield_now().await;
        }
    }

    /// Opens a watch from the history's version. `None` if only a new list will do.
    async fn open(&mut self, lifetime: Duration, resumed: bool) -> Result<Option<Watch>> {
        let mut vouched = self.ended_well.take();
        // A watch is the costlier way to learn whether the server is back, and may be of no use if it is.
        if std::mem::take(&mut self.was_refused) {
            if !self.may_resume().await? {
                return Ok(None);
            }
            vouched = Some(Instant::now());
        }
        let Some(history) = &self.history else { return Ok(None) };
        let watch = match self.query.watch(self.informer.rest(), &history.version, lifetime).await {
            Ok(watch) => watch,
            Err(error) => {
                self.note_failure(&error);
                return Err(self.judge(error));
            }
        };
        let gap = if watch.is_held() { SEAMLESS_IF_HELD } else { SEAMLESS };
        let is_continuous = !resumed
            || vouched.is_some_and(|vouched| vouched.elapsed() < gap)
            || (self.waiting.is_some() && !self.was_away);
        if !is_continuous && !self.may_resume().await? {
            return Ok(None);
        }
        // While a first list waited, whoever asked for a newer one was told that this cache answers no read.
        let is_outdated =
            |(_, listed): &(Listing, Instant)| listed.elapsed() >= OLDEST_LIST || self.list_is_requested();
        let was_passed_over = resumed || self.informer.is_set_aside(&self.source);
        Ok((!was_passed_over || !self.waiting.as_ref().is_some_and(is_outdated)).then_some(watch))
    }

    /// Whether the server still has the history that we have followed.
    async fn may_resume(&mut self) -> Result<bool> {
        let Some(history) = &self.history else { return Ok(false) };
        // Versions with no order give no way to tell what came back.
        let Some(version) = ordinal(&history.version) else { return Ok(!self.was_away) };
        match history.was_rewritten(&self.informer, &self.source, version).await {
            Ok(false) => Ok(true),
            Ok(true) => {
                let resource = &self.query.resource;
                announce(format_args!("the API server has gone back in time, so {resource} is listed again"));
                Ok(false)
            }
            Err(error) => {
                self.note_failure(&error);
                Err(if is_cut(&error) || has_code(&error, &[429]) { error } else { self.doubt(error) })
            }
        }
    }

    /// Takes events until the watch ends. One that lasts until `steady` resets the backoff. Only a watch that is not
    /// brief has a bound on its `silence`.
    async fn follow(&mut self, mut watch: Watch, steady: Instant, silence: Option<Duration>) -> Result<()> {
        let Some(history) = &mut self.history else { return Ok(()) };
        let informer = &self.informer;
        let source = &self.source;
        let mut heard = false;
        let ended = loop {
            // A write of ours ends the excuse, since its event is due.
            let may_be_quiet =
                !heard && watch.is_pinged() && informer.store.unconfirmed_write(source).is_none();
            let next_look = silence.filter(|_| may_be_quiet).map(|silence| silence / 5);
            if let (Some(silence), None) = (silence, next_look) {
                watch.expect_within(silence);
            }
            let event = watch.next(|kind, head, json| {
                match kind {
                    EventType::Bookmark => informer.store.bookmark(source, head.version()),
                    _ => informer.store.observe(source, head, (kind != EventType::Deleted).then_some(json)),
                }
                history.note_event(kind, head);
                informer.observed.notify_waiters();
            });
            tokio::select! {
                biased;
                () = self.relist.notified() => break None,
                () = self.goal.raised() => return Ok(()),
                event = event => match event {
                    Ok(Some(())) => heard = true,
                    other => break Some(other),
                },
                Some(()) = OptionFuture::from(next_look.map(sleep)) => continue,
            }
            informer.store.delivered().await;
            if skip_to_snapshot(informer, source, &self.goal, history) {
                return Ok(());
            }
            tokio::task::coop::consume_budget().await;
        };
        let Some(ended) = ended else {
            self.forget();
            return Ok(());
        };

        let steady = Instant::now() >= steady;
        if steady {
            self.failures = 0;
        }
        if steady || heard {
            self.doubts = 0;
        }
        let timed_out = ended.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::TimedOut(_)));
        if !timed_out {
            self.vigil.note_end(&watch, heard);
        }
        match ended {
            // A restored server is silent on a watch from its own future, so the next watch looks for a restore.
            Err(error) if timed_out => {
                if !self.vigil.excuses_silence(heard) {
                    self.forget();
                    return Err(error);
                }
                tracing::debug!(resource = %self.query.resource, "starting a silent watch again");
            }
            Err(error) => return Err(self.judge(error)),
            Ok(_) if !steady => self.pause(Duration::ZERO).await,
            // A long watch may have been heard from before a restore, so the next one always looks.
            Ok(_) => self.ended_well = (heard && silence.is_none()).then(Instant::now),
        }
        Ok(())
    }
}

/// Moves the history on to the goal's snapshot if the cache equals that, and tells whether it did. The next watch must
/// start from there, so that it brings no object that came and went in between.
fn skip_to_snapshot(informer: &SharedInformer, source: &Source, goal: &Goal, history: &mut History) -> bool {
    let version = ordinal(&history.version).and_then(|reached| goal.skip_from(reached, history.count));
    let Some(version) = version.filter(|version| informer.store.skip_to(source, *version)) else {
        return false;
    };
    history.version = version.to_string();
    informer.observed.notify_waiters();
    true
}
