//! Takes keys off the queue, runs them, and decides when each runs next.

use std::sync::Arc;

use remuda_rest::Key;
use tokio::time::{Instant, sleep};

use super::{
    SharedController,
    chain::{Outcome, Pass},
    keys::{Departed, KeyState},
};
use crate::{
    ClientError, Registration,
    informer::{SWEEP_EVERY, SharedInformer},
    queue::{Pool, Worker},
    report::report,
    run::{Cause, Departure, Run, Wakeup, Writes},
    wire::Query,
};

impl SharedController {
    pub(super) fn spawn_workers(self: &Arc<Self>) -> Registration {
        let SharedInformer { resource, settings, .. } = &*self.informer;
        self.informer.scope.observe(Arc::<Self>::downgrade(self));
        let context = self.context();
        let stuck = context.options.timeouts.stuck;
        let pool = Pool::new(&resource.api().kind, settings.workers, stuck, context.turns.clone());
        let controller = self.clone();
        let supervise = pool.supervise(move |worker| {
            controller.context().workers.spawn(controller.clone().work(worker));
        });
        let supervisor = context.caches.spawn(async move { match supervise.await {} });
        let controller = self.clone();
        let sweeper = context.caches.spawn(async move {
            loop {
                sleep(SWEEP_EVERY).await;
                controller.sweep_foreign_keys();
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
        let draining = &self.context().draining;
        let _turn = draining.run_until_cancelled(self.await_turn()).await;
        while !self.informer.is_stopped() {
            // The drain is looked at first, since it may have begun while the worker gave way.
            let key = tokio::select! {
                biased;
                () = draining.cancelled() => None,
                key = worker.next(self.queue()) => key,
            };
            let Some(key) = key else { return };
            match self.division().map(|division| division.admit(&key)) {
                Some(None) => self.turn_away(&key),
                // It keeps the key's bucket from moving until the run ends.
                _admission => self.run(&key, &worker).await,
            }
        }
    }

    async fn run(self: &Arc<Self>, key: &Key, worker: &Worker<Key>) {
        let store = &self.informer.store;
        // The object and the news of its predecessor are taken together, so that neither is ahead of the other.
        let start = store.between_changes(key, || {
            if !self.is_in_scope(key) {
                return None;
            }
            let entry = store.get(key);
            let mut keys = self.keys.lock();
            let state = keys.entry(key.clone()).or_default();
            let observer = self.begin_trace(key, state);
            Some((state.start(), state.departed.take(), entry, observer))
        });
        let Some(((cause, history), departed, entry, observer)) = start.await else { return };
        let attempt = self.queue().num_requeues(key).saturating_add(1);
        let resource = self.informer.resource.clone();
        let run =
            Run::new(Arc::<Self>::downgrade(self), resource, key.clone(), cause, attempt, history, observer);
        let mut outcome = Outcome::default();
        let links = self.links.lock().clone().unwrap_or_default();
        let present = entry.is_some();
        let is_deleting = entry.as_ref().is_some_and(|entry| entry.is_deleting());
        let pass = Pass {
            links: &links,
            informer: &self.informer,
            workers: &self.context().workers,
            run: &run,
            worker,
        };

        // Handlers hear that an object went before they meet its successor of the same name. That pass is not
        // retried, since a handler that always fails without an object would keep the successor out for ever.
        let mut departed =
            departed.filter(|departed| entry.as_ref().is_none_or(|entry| entry.uid() != departed.last.uid()));
        let passes = async {
            if let Some(departed) = &mut departed {
                match self.how_it_left(key, departed, present).await {
                    Ok(how) => run.set_departure(Some((how, departed.last.clone()))),
                    Err(error) => {
                        return outcome
                            .note(format_args!("telling a delete from leaving the filter"), &error.into());
                    }
                }
                if present {
                    pass.call_handlers(None, &mut outcome).await;
                    run.set_departure(None);
                }
            }
            pass.call_handlers(entry, &mut outcome).await;
        };
        run.scope(passes).await;
        if !outcome.errors.is_empty() {
            let kind = self.informer.resource.api().kind.as_str();
            let error = outcome.errors.join(", ");
            report!(ERROR, format_args!("{kind} {key}"), { kind, %key, attempt, cause = %run.cause, }, "{error}");
        }

        let mut record = run.end();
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
        let runs_again = outcome.failed || outcome.retry_after.is_some();
        state.departed = state.departed.take().or(departed.filter(|_| runs_again && !present));
        self.plan_next(state, &run, &outcome, record.writes);
        self.end_trace(key, state, present, is_deleting);
        if state.is_idle(Instant::now()) {
            keys.remove(key);
        }
        drop(keys);
        if !outcome.failed {
            record.on_recovery.iter().for_each(Wakeup::as_outside_cause);
        }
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
            live => live?.is_some_and(|uid| uid == departed.last.uid()),
        };
        if lives {
            tracing::info!(kind = resource.api().kind, %key, "the object left the cache's filter, and keeps its children and finalizers");
        }
        Ok(*departed.how.insert(if lives { Departure::LeftFilter } else { Departure::Deleted }))
    }

    fn plan_next(&self, state: &mut KeyState, run: &Run, outcome: &Outcome, writes: Writes) {
        let key = &run.key;
        let kind = self.informer.resource.api().kind.as_str();
        state.pace.end(writes, outcome.failed);
        state.error = outcome.failed.then(|| outcome.errors.join(", ").into());
        if writes != Writes::Nothing && state.pace.wrote(Instant::now()) {
            report!(
                WARN,
                format_args!("{kind} {key}"),
                { kind, %key, },
                "this key keeps writing, so it now runs once a second; another writer may be undoing its work"
            );
        }
        if !outcome.failed {
            self.queue().forget(key);
        }
        if let Some(delay) = outcome.retry_after {
            self.schedule(state, key.clone(), &Cause::Retry.into(), delay);
        }

        let wakes = state.wakes.take().unwrap_or_default();
        let (echoes, others): (Vec<_>, Vec<_>) =
            wakes.iter().partition(|wake| wake.trigger.revision.is_some_and(|revision| run.made(&revision)));
        others.iter().for_each(|wake| state.pace.wake(wake.lineage));
        if !echoes.is_empty() {
            state.pace.echo();
        }
        self.note_wakes(key, &others, false);
        self.note_wakes(key, if outcome.failed { &[] } else { &echoes }, true);
        // An enqueue is not paced, so it counts before a change that is.
        let other = others.iter().min_by_key(|wake| wake.trigger.revision.is_some());
        // The echo of the run's own writes must not cut a backoff short.
        if let Some(wake) = other.or(echoes.first().filter(|_| !outcome.failed)) {
            self.schedule_woken(state, key.clone(), &wake.trigger);
        }
    }
}
