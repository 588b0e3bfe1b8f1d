//! The task that lists and watches one namespace, or all. It performs what a [`Reflector`] decides.

use std::{sync::Arc, time::Duration};

use futures::future::OptionFuture;
use prometheus_client::metrics::counter::Counter;
use remuda_rest::{__private::EventType, Result};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::block_in_place,
    time::{Instant, sleep},
};

use super::{CacheContext, SharedInformer, restore::RestoreCheck};
use crate::{
    cache::{
        Cause, Listing, Partition, Reflector, ReflectorEffect, ReflectorEvent, ReflectorRequest,
        ReflectorStep, Severity,
    },
    support::{Guard, Query, Watch, announce},
};

/// Owns a list-and-watch task. Dropping the handle ends the task and its connection.
pub(super) struct ListWatchHandle {
    pub commands: UnboundedSender<ReflectorEvent<'static>>,
    _task: Guard,
}

pub(super) struct ListWatch {
    informer: Arc<SharedInformer>,
    partition: Partition,
    query: Query,
    reflector: Reflector,
    commands: UnboundedReceiver<ReflectorEvent<'static>>,
    /// The last list, until it is committed.
    listing: Option<Listing>,
    watch: Option<Watch>,
    restore_check: RestoreCheck,
    restarts: Arc<Counter>,
}

impl ListWatch {
    pub fn spawn(informer: &Arc<SharedInformer>, partition: Partition) -> (Partition, ListWatchHandle) {
        let CacheContext { options, metrics, caches, .. } = &*informer.context;
        let is_dynamic = informer.store.has_dynamic_namespaces();
        let (commands, receiver) = unbounded_channel();
        let task = Self {
            informer: informer.clone(),
            partition: partition.clone(),
            query: informer.settings.query(partition.namespace()),
            reflector: Reflector::new(options.timeouts.clone(), is_dynamic, fastrand::u64(..)),
            commands: receiver,
            listing: None,
            watch: None,
            restore_check: RestoreCheck::default(),
            restarts: metrics.watch_restarts(&informer.resource),
        };
        (partition, ListWatchHandle { commands, _task: caches.spawn(task.run()).guard() })
    }

    async fn run(mut self) {
        *self.informer.progress.lock() = Instant::now();
        let slow_list_timer = self.informer.clone().stop_waiting_if_slow(self.partition.clone());
        let steps = async {
            let mut next = self.answer(ReflectorEvent::Woke);
            while let Some(ReflectorStep { effects, request }) = next {
                for effect in effects {
                    self.apply(effect).await;
                }
                next = self.perform(request).await;
            }
        };
        // The timer goes first, because no timer may be polled right after `commit`.
        let ((), ()) = tokio::join!(biased; slow_list_timer, steps);
    }

    /// Gives the reflector the commands that came during a request, and then the result of the request.
    fn answer(&mut self, result: ReflectorEvent<'_>) -> Option<ReflectorStep> {
        while let Ok(command) = self.commands.try_recv() {
            self.reflector.note_command(&command);
        }
        self.reflector.handle(result, Instant::now())
    }

    async fn perform(&mut self, request: ReflectorRequest) -> Option<ReflectorStep> {
        let result = match request {
            ReflectorRequest::List => self.list().await,
            ReflectorRequest::CheckForRestore { version, count } => {
                let checked =
                    self.restore_check.was_restored(&self.informer, &self.partition, version, count).await;
                if let Ok(true) = checked {
                    let resource = &self.query.resource;
                    announce(format_args!(
                        "the API server has gone back in time, so {resource} is listed again"
                    ));
                }
                checked.map(|was_restored| ReflectorEvent::RestoreChecked { was_restored })
            }
            ReflectorRequest::OpenWatch { version, lifetime, is_replay } => {
                self.open(&version, lifetime, is_replay).await
            }
            ReflectorRequest::ReadWatch { max_silence, had_events } => {
                return self.read(max_silence, had_events).await;
            }
            ReflectorRequest::SkipTo(version) => {
                let is_skipped = self.informer.store.skip_to(&self.partition, version);
                self.informer.observed.notify_waiters();
                Ok(ReflectorEvent::Skipped(is_skipped))
            }
            ReflectorRequest::Sleep(duration) => {
                self.watch = None;
                sleep(duration).await;
                Ok(ReflectorEvent::Woke)
            }
        };
        self.answer(result.unwrap_or_else(ReflectorEvent::Failed))
    }

    async fn list(&mut self) -> Result<ReflectorEvent<'static>> {
        (self.watch, self.listing) = (None, None);
        let informer = &self.informer;
        let begin = || (informer.store.begin_listing(&self.partition), RestoreCheck::default(), 0);
        let listed =
            self.query.pages(informer.rest(), informer.settings.page_size, begin, |list, head, json| {
                let (listing, restore_check, count) = list;
                informer.store.stage(listing, head, json);
                restore_check.note_listed(head);
                *count += 1;
                *informer.progress.lock() = Instant::now();
            });
        let ((listing, restore_check, count), version) = listed.await?;
        (self.listing, self.restore_check) = (Some(listing), restore_check);
        Ok(ReflectorEvent::Listed { version, count })
    }

    async fn open(
        &mut self,
        version: &str,
        lifetime: Duration,
        is_replay: bool,
    ) -> Result<ReflectorEvent<'static>> {
        self.watch = None;
        let rest = self.informer.rest();
        let watch = self.watch.insert(self.query.watch(rest, version, lifetime).await?);
        if is_replay {
            // On a connection that delays every event, a replay ends late. That does not mean that the watch is dead.
            watch.allow(lifetime.saturating_add(rest.timeout()));
        }
        let is_awaited = !self.informer.is_unavailable(&self.partition);
        Ok(ReflectorEvent::WatchOpened { is_held: watch.is_held(), is_awaited })
    }

    /// Puts watch events into the store until the reflector decides on something else.
    async fn read(&mut self, max_silence: Option<Duration>, mut had_events: bool) -> Option<ReflectorStep> {
        let Self { informer, partition, reflector, restore_check, commands, .. } = self;
        let watch = self.watch.as_mut()?;
        loop {
            // Pings show that a quiet watch is alive. But after our own write an event must arrive, so then silence means
            // that the watch is dead.
            let may_be_quiet = !had_events
                && watch.is_pinged()
                && informer.store.versions().unconfirmed_write(partition).is_none();
            let recheck = max_silence.filter(|_| may_be_quiet).map(|silence| silence / 5);
            if let (Some(silence), None) = (max_silence, recheck) {
                watch.expect_within(silence);
            }
            let event = watch.next(|kind, head, json| {
                if kind == EventType::Bookmark {
                    informer.store.versions().advance(partition, head.version());
                } else {
                    informer.store.observe(partition, head, (kind != EventType::Deleted).then_some(json));
                }
                restore_check.note_event(kind, head);
                informer.observed.notify_waiters();
                reflector.handle(ReflectorEvent::Received(kind, head.version()), Instant::now())
            });
            let interruption = tokio::select! {
                biased;
                command = commands.recv() => command?,
                event = event => match event {
                    Ok(Some(next)) => {
                        had_events = true;
                        informer.store.delivered().await;
                        tokio::task::coop::consume_budget().await;
                        if next.is_some() { return next } else { continue }
                    }
                    ended => ReflectorEvent::WatchEnded { error: ended.err(), is_pinged: watch.is_pinged() },
                },
                Some(()) = OptionFuture::from(recheck.map(sleep)) => continue,
            };
            return self.answer(interruption);
        }
    }

    async fn apply(&mut self, effect: ReflectorEffect) {
        let Self { informer, partition, .. } = self;
        match effect {
            ReflectorEffect::CommitList(version) => self.commit(&version).await,
            ReflectorEffect::NoteOutage => {
                self.restore_check.write_before_outage =
                    informer.store.versions().unconfirmed_write(partition)
            }
            ReflectorEffect::ReportWatching => {
                if informer.set_failure(partition, None) {
                    tracing::info!(resource = %informer.resource, namespace = partition.namespace(), "the watch has recovered");
                }
            }
            ReflectorEffect::ReportFailure(error, severity) => {
                self.restarts.inc();
                if severity == Severity::Routine || (error.is_not_served() && informer.usage().is_optional())
                {
                    tracing::debug!(%error, "starting the watch again");
                } else {
                    announce(format_args!("{error} (retrying)"));
                }
                if severity == Severity::Routine {
                    return;
                }
                informer.set_failure(partition, Some(error));
                if severity == Severity::Revoked {
                    informer.store.suspend(partition);
                    informer.health.send_modify(|_| {});
                    informer.wake_readers_in(partition, Cause::Unwatched(informer.resource.clone()));
                }
                informer.stop_waiting_for(partition);
            }
        }
    }

    async fn commit(&mut self, version: &str) {
        let Some(listing) = self.listing.take() else { return };
        let informer = &self.informer;
        let is_first = !informer.store.is_readable(&self.partition);
        let is_long = listing.is_long();
        let commit = || informer.store.commit(listing, version);
        // While this thread is busy, the runtime may have no other thread that polls the sockets.
        if is_long && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
            block_in_place(commit);
        } else {
            commit();
        }
        if is_first {
            *informer.progress.lock() = Instant::now();
            informer.note_filled(&self.partition);
        }
        informer.health.send_modify(|_| {});
        if is_long {
            // After `block_in_place`, a runtime that shuts down does not wait for this poll, and a timer in it would panic.
            tokio::task::yield_now().await;
        }
    }
}
