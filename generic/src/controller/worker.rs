//! Takes keys off the queue, runs them, and decides when each runs next.

use std::{sync::Arc, time::Duration};

use remuda_rest::Key;
use tokio::time::{Instant, sleep};

use super::{
    SharedController,
    chain::{Outcome, pass},
    keys::{Departed, KeyState},
};
use crate::{
    ClientError,
    informer::SWEEP_EVERY,
    run::{Cause, Departure, Record, Run, Writes},
    wire::Query,
};

impl SharedController {
    pub(super) fn spawn_workers(self: &Arc<Self>) {
        let context = &self.informer.context;
        for _ in 0..self.informer.settings.workers {
            let (controller, draining) = (self.clone(), context.draining.clone());
            context.workers.spawn(async move {
                let filled = controller.informer.wait_until(|informer| informer.store.is_filled());
                draining.run_until_cancelled(filled).await;
                while let Some(Some(key)) = draining.run_until_cancelled(controller.queue().next()).await {
                    controller.run(&key).await;
                    drop(key);
                    // Handlers that never wait must still let the watch and the other tasks run.
                    tokio::task::coop::consume_budget().await;
                }
            });
        }
        let controller = self.clone();
        context.caches.spawn(async move {
            loop {
                sleep(SWEEP_EVERY).await;
                let (mut keys, now) = (controller.keys.lock(), Instant::now());
                keys.retain(|_, state| !state.is_idle(now));
                let room = keys.len() * 2;
                keys.shrink_to(room);
            }
        });
    }

    async fn run(self: &Arc<Self>, key: &Key) {
        let store = &self.informer.store;
        let (cause, departed, entry) = store.between_changes(|| {
            let entry = store.get(key);
            let mut keys = self.keys.lock();
            let state = keys.entry(key.clone()).or_default();
            (state.start(), state.departed.take(), entry)
        });
        let run = Run::new(self, key.clone(), cause, self.queue().num_requeues(key).saturating_add(1));
        let mut outcome = Outcome::default();
        let links = self.links.lock().clone().unwrap_or_default();
        let present = entry.is_some();

        // Handlers hear that an object went before they meet its successor of the same name. That pass is not
        // retried, since a handler that always fails without an object would keep the successor out for ever.
        let mut departed =
            departed.filter(|departed| entry.as_ref().is_none_or(|entry| entry.uid() != departed.uid));
        let passes = async {
            if let Some(departed) = &mut departed {
                match self.how_it_left(key, departed, present).await {
                    Ok(how) => run.set_departure(Some(how)),
                    Err(error) => {
                        return outcome
                            .note(format_args!("telling a delete from leaving the filter"), &error.into());
                    }
                }
                if present {
                    pass(&links, &self.informer, &run, None, &mut outcome).await;
                    run.set_departure(None);
                }
            }
            pass(&links, &self.informer, &run, entry, &mut outcome).await;
        };
        run.scope(passes).await;
        if !outcome.errors.is_empty() {
            let (kind, error) = (self.informer.resource.api().kind.as_str(), outcome.errors.join(", "));
            tracing::error!(kind, %key, attempt = run.attempt, cause = %run.cause, "{error}");
        }

        let mut record = run.end();
        let subscriptions =
            record.reads.drain().map(|(_, subscription)| subscription).filter(|_| present).collect();
        let mut keys = self.keys.lock();
        let state = keys.entry(key.clone()).or_default();
        let _replaced = std::mem::replace(&mut state.subscriptions, subscriptions);
        let runs_again = outcome.failed || outcome.retry_after.is_some();
        state.departed = state.departed.take().or(departed.filter(|_| runs_again && !present));
        self.plan_next(state, key, &outcome, &record);
        if state.is_idle(Instant::now()) {
            keys.remove(key);
        }
        drop(keys);
    }

    async fn how_it_left(
        &self,
        key: &Key,
        departed: &mut Departed,
        replaced: bool,
    ) -> Result<Departure, ClientError> {
        if let Some(how) = departed.how.or(replaced.then_some(Departure::Deleted)) {
            return Ok(how);
        }
        let resource = &self.informer.resource;
        let lives = match Query::live_uid(self.informer.rest(), resource, key).await {
            Err(error) if error.is_not_served() => false,
            live => live?.is_some_and(|uid| uid == departed.uid),
        };
        if lives {
            tracing::info!(kind = resource.api().kind, %key, "the object left the cache's filter, and keeps its children and finalizers");
        }
        Ok(*departed.how.insert(if lives { Departure::LeftFilter } else { Departure::Deleted }))
    }

    fn plan_next(&self, state: &mut KeyState, key: &Key, outcome: &Outcome, record: &Record) {
        let kind = self.informer.resource.api().kind.as_str();
        if record.writes != Writes::Nothing && state.pace.wrote(Instant::now()) {
            tracing::warn!(kind, %key, "this key keeps writing, so it now runs once a second; another writer may be undoing its work");
        }
        if outcome.backs_off {
            state.expect(&Cause::Retry, self.queue().add_rate_limited(key.clone()));
        } else if !outcome.failed {
            self.queue().forget(key);
        }
        if let Some(delay) = outcome.retry_after {
            self.schedule(state, key.clone(), &Cause::Retry.into(), delay);
        }

        let wakes = state.wakes.take().unwrap_or_default();
        let foreign =
            wakes.iter().filter(|wake| !wake.sighting.is_some_and(|sighting| record.made(&sighting)));
        // An enqueue is not paced, so it counts before a change that is.
        if let Some(wake) = foreign.min_by_key(|wake| wake.sighting.is_some()) {
            state.pace.end_echoes();
            return self.schedule(state, key.clone(), wake, Duration::ZERO);
        }
        // What is left is the echo of the run's own writes, which must not cut a backoff short.
        match wakes.first().filter(|_| !outcome.failed) {
            Some(echo) if record.writes == Writes::OwnStatus => {
                let (delay, first) = state.pace.echoed();
                if first {
                    tracing::warn!(kind, %key, "the status differs on every run, so the key is slowed down; is there a clock or a counter in it?");
                }
                self.schedule(state, key.clone(), echo, delay);
            }
            echo => {
                state.pace.end_echoes();
                echo.into_iter().for_each(|echo| self.schedule(state, key.clone(), echo, Duration::ZERO));
            }
        }
    }
}
