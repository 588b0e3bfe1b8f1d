//! A controller's workers. Each takes a key off the queue, runs it through the handlers, and decides when it runs next.

use std::{sync::Arc, time::Duration};

use remuda_rest::Key;
use tokio::time::{Instant, sleep};

use super::{
    Departed, KeyState, SharedController,
    chain::{ChainOutcome, ChainRun},
};
use crate::{
    ClientError, Registration,
    cache::{Cause, Departure, Run, SWEEP_EVERY, SharedInformer, Wakeup, Writes},
    support::{Pool, Query, Worker, jittered, report, report_key},
};

/// The most that is added at random to the delay of a `retry_after`.
const RETRY_JITTER: Duration = Duration::from_secs(10);

impl SharedController {
    pub(super) fn spawn_workers(self: &Arc<Self>) -> Registration {
        let SharedInformer { resource, settings, .. } = &*self.informer;
        self.informer.scope.observe(Arc::<Self>::downgrade(self));
        let context = &self.context;
        let stuck = context.options.timeouts.stuck;
        let pool = Pool::new(&resource.api().kind, settings.workers, stuck, context.turns.clone());
        let controller = self.clone();
        let supervise = pool.supervise(move |worker| {
            controller.context.workers.spawn(controller.clone().work(worker));
        });
        let supervisor = context.caches.spawn(async move { match supervise.await {} });
        let controller = self.clone();
        let sweeper = context.caches.spawn(async move {
            loop {
                sleep(SWEEP_EVERY).await;

                let mut keys = controller.keys.lock();
                let now = Instant::now();
                keys.retain(|_, state| !state.is_idle(now));
                let room = keys.len() * 2;
                keys.shrink_to(room);
            }
        });
        supervisor.and(sweeper)
    }

    async fn work(self: Arc<Self>, worker: Worker<Key>) {
        let draining = &self.context.draining;
        let _turn = draining.run_until_cancelled(self.wait_until_ready_to_work()).await;
        while !self.informer.is_stopped() {
            // Check for a shutdown first, because one may have begun while the worker yielded.
            let key = tokio::select! {
                biased;
                () = draining.cancelled() => None,
                key = worker.next(self.queue()) => key,
            };
            let Some(key) = key else { return };
            // The admission keeps another replica from taking the key until the run ends.
            let admission = self.context.gate.get().map(|gate| gate.admit(&self, &key));
            if admission.as_ref().is_none_or(Option::is_some) {
                self.run(&key, &worker).await;
            }
        }
    }

    async fn run(self: &Arc<Self>, key: &Key, worker: &Worker<Key>) {
        let store = &self.informer.store;
        // Read the object and any deletion of an earlier object of that name in one step, so that they agree.
        let start = store.between_changes(key, || {
            if !self.is_in_scope(key) {
                return None;
            }
            let entry = store.get(key);
            let mut keys = self.keys.lock();
            let state = keys.entry(key.clone()).or_default();
            state.observer = self.context.observer.get().cloned().map(|observer| {
                observer.run_started(
                    self.number,
                    key,
                    state,
                    self.queue().num_requeues(key).saturating_add(1),
                )
            });
            let observer = state.observer.clone();
            Some((state.start(), state.departed.take(), entry, observer))
        });
        let Some(((cause, history), departed, entry, observer)) = start.await else { return };
        let attempt = self.queue().num_requeues(key).saturating_add(1);
        let resource = self.informer.resource.clone();
        let run =
            Run::new(Arc::<Self>::downgrade(self), resource, key.clone(), cause, attempt, history, observer);

        let links = self.links.lock().clone().unwrap_or_default();
        let present = entry.is_some();
        let is_deleting = entry.as_ref().is_some_and(|entry| entry.is_deleting());
        let (informer, workers, outcome) = (&*self.informer, &self.context.workers, ChainOutcome::default());
        let mut pass = ChainRun { links: &links, informer, workers, run: &run, worker, outcome };

        // If the object was deleted and recreated, the handlers first run without an object. That call is not retried,
        // because a handler that always fails without an object would keep the new object from ever being handled.
        let mut departed =
            departed.filter(|departed| entry.as_ref().is_none_or(|entry| entry.uid() != departed.last.uid()));
        let passes = async {
            if let Some(departed) = &mut departed {
                match self.departure_of(key, departed, present).await {
                    Ok(how) => run.set_departure(Some((how, departed.last.clone()))),
                    Err(error) => {
                        let what = format_args!(
                            "cannot tell whether the object was deleted or left the cache's selectors"
                        );
                        return pass.outcome.note(what, &error.into());
                    }
                }
                if present {
                    pass.call_handlers(None).await;
                    run.set_departure(None);
                }
            }
            pass.call_handlers(entry).await;
        };
        run.scope(passes).await;
        let mut outcome = pass.outcome;
        if !outcome.errors.is_empty() {
            let kind = self.informer.resource.api().kind.as_str();
            let error = outcome.errors.join(", ");
            report!(ERROR, format_args!("{kind} {key}"), { kind, %key, attempt, cause = %run.cause, }, "{error}");
        }

        let mut record = run.end();
        // Only a terminal error is a failure with neither a backoff nor a delay.
        let is_retried = outcome.backs_off || outcome.retry_after.is_some();
        let retry_after = outcome.retry_after.map(|delay| jittered(delay, RETRY_JITTER));
        let again = record.again.map(|due| due.saturating_duration_since(Instant::now()));
        outcome.retry_after = retry_after.into_iter().chain(again).min();
        let subscriptions =
            record.reads.drain().map(|(_, subscription)| subscription).filter(|_| present).collect();
        // The backoff may be a user's function, so it is asked before the lock is taken.
        let ended = Instant::now();
        let backoff = outcome.backs_off.then(|| self.queue().add_rate_limited(key.clone()));
        let mut keys = self.keys.lock();
        let state = keys.entry(key.clone()).or_default();
        if let Some(delay) = backoff {
            state.expect(&Cause::Retry, delay.saturating_sub(ended.elapsed()));
        }
        if state.departed.is_some() {
            self.queue().forget(key);
        }
        let _replaced = std::mem::replace(&mut state.subscriptions, subscriptions);
        state.departed = state.departed.take().or(departed.filter(|_| is_retried && !present));
        state.awaits_retry = outcome.failed && is_retried;
        state.is_waiting = outcome.is_waiting || record.is_polling;
        self.plan_next(state, &run, &outcome, record.writes);
        // Under the same lock, so that an explanation never misses the run.
        if let Some(observer) = state.observer.take() {
            observer.ended(present, is_deleting || state.limiter.is_troubled());
        }
        if state.is_idle(Instant::now()) {
            keys.remove(key);
        }
        drop(keys);
        if !outcome.failed {
            record.on_recovery.iter().for_each(Wakeup::as_outside_cause);
        }
    }

    async fn departure_of(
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
            live => live?.is_some_and(|uid| uid == departed.last.uid()),
        };
        if lives {
            tracing::info!(kind = resource.api().kind, %key, "the object left the cache's filter, and keeps its children and finalizers");
        }
        Ok(*departed.how.insert(if lives { Departure::LeftFilter } else { Departure::Deleted }))
    }

    fn plan_next(&self, state: &mut KeyState, run: &Run, outcome: &ChainOutcome, writes: Writes) {
        let key = &run.key;
        state.limiter.end(writes, outcome.failed);
        state.error = outcome.failed.then(|| outcome.errors.join(", ").into());
        if writes != Writes::Nothing && state.limiter.wrote(Instant::now()) {
            report_key!(
                WARN,
                self.informer.resource,
                key,
                "this key keeps writing, so it now runs once a second; another writer may be undoing its work"
            );
        }
        if !state.awaits_retry {
            self.queue().forget(key);
        }
        if let Some(delay) = outcome.retry_after {
            self.schedule(state, key.clone(), &Cause::Retry.into(), delay);
        }

        let wakes = state.wakes.take().unwrap_or_default();
        let (echoes, others): (Vec<_>, Vec<_>) =
            wakes.iter().partition(|wake| wake.trigger.revision.is_some_and(|revision| run.made(&revision)));
        others.iter().for_each(|wake| state.limiter.wake(wake.lineage));
        if !echoes.is_empty() {
            state.limiter.echo();
        }
        if let Some(observer) = self.context.observer.get() {
            let echoes = echoes.iter().filter(|_| !outcome.failed).map(|wake| (wake, true));
            for (wake, is_own_write) in others.iter().map(|wake| (wake, false)).chain(echoes) {
                observer.note_cause(self.number, key, &wake.trigger.cause, is_own_write);
            }
        }
        // Prefer an `enqueue` to an object's change, because only changes are slowed down.
        let other = others.iter().min_by_key(|wake| wake.trigger.revision.is_some());
        // The echo of the run's own writes must not cut a backoff short.
        if let Some(wake) = other.or(echoes.first().filter(|_| !outcome.failed)) {
            self.schedule_woken(state, key.clone(), &wake.trigger);
        }
    }
}
