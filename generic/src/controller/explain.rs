//! What a controller tells its factory's journal, and what it says of a key's present state.
//!
//! The state comes from what the controller keeps anyway, so it is known also for a key whose runs are forgotten.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{
    SharedController,
    keys::{KeyState, Wake},
};
use crate::{
    explain::{Awaited, Journal, RunRecord, Slowdown, State, Trace, Urgency},
    informer::Presence,
    queue::Position,
    run::{Cause, Observer},
};

/// A run needs attention after this long, or once it counts as stuck if that is sooner.
const LONG_RUN: Duration = Duration::from_secs(10);

/// A key as its controller has it now.
pub(crate) struct KeyNow {
    pub state: State,
    pub running: Option<RunRecord>,
    pub is_long_run: bool,
    pub failures: u32,
    pub slowdown: Option<Slowdown>,
    pub is_parked: bool,
}

impl SharedController {
    fn journal(&self) -> Option<&Journal> {
        self.context().journal.get().map(|journal| &**journal)
    }

    /// Notes a wake of a key that is not running, unless the key's state is about to remember it as its cause.
    pub(super) fn note_wake(&self, key: &Key, state: &KeyState, cause: &Cause) {
        if let Some(journal) = self.journal()
            && (state.causes().next().is_some() || state.pace.is_failing() || state.pace.slowdown().is_some())
        {
            journal.woken(self.number, key, [cause], false);
        }
    }

    /// Notes what woke a key while it ran.
    pub(super) fn note_wakes(&self, key: &Key, wakes: &[&Wake], are_echoes: bool) {
        if let Some(journal) = self.journal().filter(|_| !wakes.is_empty()) {
            journal.woken(self.number, key, wakes.iter().map(|wake| &wake.trigger.cause), are_echoes);
        }
    }

    /// Call it just before the state [starts](KeyState::start) its run.
    pub(super) fn begin_trace(&self, key: &Key, state: &mut KeyState) -> Option<Arc<dyn Observer>> {
        let causes = self.journal()?.take_causes(self.number, key, state.causes());
        let trace = Trace::begin(causes, self.queue().num_requeues(key).saturating_add(1));
        state.trace = Some(trace.clone());
        Some(trace)
    }

    /// Call it once the key's next run is planned, and under the same lock, so that the run is never missing.
    pub(super) fn end_trace(&self, key: &Key, state: &mut KeyState, is_present: bool, is_deleting: bool) {
        if let Some((trace, journal)) = state.trace.take().zip(self.journal()) {
            let is_troubled = is_deleting || state.pace.is_failing() || state.pace.slowdown().is_some();
            journal.ran(self.number, key, trace.end(), is_present, is_troubled);
        }
    }

    fn is_long(&self, trace: &Trace) -> bool {
        trace.elapsed() >= LONG_RUN.min(self.context().options.timeouts.stuck)
    }

    pub fn key_now(&self, key: &Key) -> KeyNow {
        let obstacle = self.obstacle(key);
        let is_parked = self.parked.lock().contains(key);
        let keys = self.keys.lock();
        let idle = KeyState::default();
        let known = keys.get(key).map_or(&idle, |state| state);
        let running = known.trace.as_ref().map(|trace| trace.so_far());
        let state = match &running {
            Some(run) => State::Running {
                since: run.started,
                handler: run.handlers.last().map(|handler| handler.name.to_string()),
            },
            None => obstacle.unwrap_or_else(|| self.place_in_queue(key, known)),
        };
        KeyNow {
            state,
            running,
            is_long_run: known.trace.as_ref().is_some_and(|trace| self.is_long(trace)),
            failures: known.pace.failures(),
            slowdown: known.slowdown(),
            is_parked,
        }
    }

    /// What keeps the key from running here, wherever it is in the queue.
    fn obstacle(&self, key: &Key) -> Option<State> {
        let context = self.context();
        let informer = &self.informer;
        let waiting = |awaited| State::Waiting { awaited, until: None };
        let replica = || {
            let replicas = self.journal()?.replicas();
            replicas.iter().find(|replica| (replica.has)(key)).map(|replica| replica.identity.clone())
        };
        let namespace = key.namespace().filter(|_| informer.store.is_split());
        let presence = namespace.map(|namespace| informer.presence(namespace));
        Some(if informer.is_stopped() || context.draining.is_cancelled() {
            State::Stopped
        } else if !self.has_handlers() {
            State::NoHandler
        } else if presence == Some(Presence::Outside) {
            State::OutOfScope
        } else if !context.working.is_open() {
            replica().map_or(waiting(Awaited::Start), |replica| State::Elsewhere { replica: Some(replica) })
        } else if !self.owns(key) {
            State::Elsewhere { replica: replica() }
        } else if !informer.is_open() {
            waiting(Awaited::Cache)
        } else if presence == Some(Presence::Unreadable) {
            waiting(Awaited::Namespace)
        } else {
            return None;
        })
    }

    fn place_in_queue(&self, key: &Key, state: &KeyState) -> State {
        match self.queue().position(key) {
            None => State::Idle,
            Some(Position::Running(since)) => State::Running { since: timestamp(since), handler: None },
            Some(Position::Ready(since)) => State::Queued {
                since: timestamp(since),
                cause: state.causes().last().cloned().unwrap_or(Cause::Backlog),
                depth: self.queue().len().max(1),
            },
            Some(Position::Delayed(due)) => {
                let until = timestamp(due);
                match state.slowdown().filter(|_| state.is_held()) {
                    Some(why) => State::Held { until, why },
                    None if state.pace.is_failing() => {
                        State::BackingOff { until, failures: state.pace.failures() }
                    }
                    None => State::Waiting { awaited: Awaited::Timer, until: Some(until) },
                }
            }
        }
    }

    /// The keys whose present state needs attention. A key may come more than once.
    pub fn troubled_keys(&self) -> Vec<(Key, Urgency)> {
        let mut troubled: Vec<_> =
            self.parked.lock().iter().map(|key| (key.clone(), Urgency::Stuck)).collect();
        for (key, state) in self.keys.lock().iter() {
            let urgency = if state.pace.is_failing() {
                Urgency::Failing
            } else if state.trace.as_ref().is_some_and(|trace| self.is_long(trace)) {
                Urgency::Stuck
            } else if state.slowdown().is_some() {
                Urgency::Hot
            } else {
                continue;
            };
            troubled.push((key.clone(), urgency));
        }
        let all = self.informer.store.all();
        let deleting = all.iter().filter(|entry| entry.is_deleting());
        troubled.extend(deleting.map(|entry| (entry.key().clone(), Urgency::Stuck)));
        troubled.retain(|(key, _)| self.owns(key));
        troubled
    }

    /// The handler that takes `finalizer` off.
    pub fn owner_of(&self, finalizer: &str) -> Option<Arc<str>> {
        let links = self.links.lock().clone()?;
        let owner =
            links.iter().find(|link| link.hooks.as_ref().is_some_and(|hooks| hooks.owns(finalizer)))?;
        Some(owner.name.clone())
    }
}

fn timestamp(moment: Instant) -> Timestamp {
    let instant = Instant::now();
    let now = Timestamp::now();
    let shifted =
        if moment > instant { now.checked_add(moment - instant) } else { now.checked_sub(instant - moment) };
    shifted.unwrap_or(now)
}
