//! Reads the current state of a key from its controller: running, queued, backing off, and so on.
//!
//! The controller keeps this state anyway, so it is known even for a key whose runs the journal has forgotten.

use std::{any::Any, time::Duration};

use k8s_openapi::jiff::Timestamp;
use remuda_rest::Key;
use tokio::time::Instant;

use super::{Awaited, Journal, RunRecord, State, Urgency, trace::Trace};
use crate::{
    cache::{Cause, NamespaceState},
    controller::{KeyState, SharedController, Slowdown},
    support::Position,
};

/// A run needs attention after this long, or once it counts as stuck if that is sooner.
const LONG_RUN: Duration = Duration::from_secs(10);

/// A key as its controller has it now.
pub(super) struct KeyNow {
    pub state: State,
    pub running: Option<RunRecord>,
    pub is_long_run: bool,
    pub failures: u32,
    pub slowdown: Option<Slowdown>,
    pub is_parked: bool,
}

impl KeyNow {
    pub fn of(controller: &SharedController, key: &Key) -> KeyNow {
        let obstacle = obstacle(controller, key);
        let is_parked = controller.parked.lock().contains(key);
        let keys = controller.keys.lock();
        let idle = KeyState::default();
        let known = keys.get(key).map_or(&idle, |state| state);
        let running = trace_of(known).map(|trace| trace.so_far());
        let state = match &running {
            Some(run) => State::Running {
                since: run.started,
                handler: run.handlers.last().map(|handler| handler.name.to_string()),
            },
            None => obstacle.unwrap_or_else(|| place_in_queue(controller, key, known)),
        };
        KeyNow {
            state,
            running,
            is_long_run: trace_of(known).is_some_and(|trace| is_long(controller, trace)),
            failures: known.limiter.failures(),
            slowdown: known.slowdown(),
            is_parked,
        }
    }
}

/// What keeps the key from running here, wherever it is in the queue.
fn obstacle(controller: &SharedController, key: &Key) -> Option<State> {
    let context = &controller.context;
    let informer = &controller.informer;
    let waiting = |awaited| State::Waiting { awaited, until: None };
    let replica = || {
        let replicas = Journal::of(context)?.replicas.lock().clone();
        replicas.iter().find(|replica| (replica.has)(key)).map(|replica| replica.identity.clone())
    };
    let namespace = key.namespace().filter(|_| informer.store.has_separate_namespaces());
    let namespace_state = namespace.map(|namespace| informer.namespace_state(namespace));
    Some(if informer.is_stopped() || context.draining.is_cancelled() {
        State::Stopped
    } else if !controller.has_handlers() {
        State::NoHandler
    } else if namespace_state == Some(NamespaceState::Outside) {
        State::OutOfScope
    } else if !context.working.is_open() {
        replica().map_or(waiting(Awaited::Start), |replica| State::Elsewhere { replica: Some(replica) })
    } else if !controller.owns(key) {
        State::Elsewhere { replica: replica() }
    } else if !informer.is_open() {
        waiting(Awaited::Cache)
    } else if namespace_state == Some(NamespaceState::Unreadable) {
        waiting(Awaited::Namespace)
    } else {
        return None;
    })
}

fn place_in_queue(controller: &SharedController, key: &Key, state: &KeyState) -> State {
    match controller.queue().position(key) {
        None => State::Idle,
        Some(Position::Running(since)) => State::Running { since: timestamp(since), handler: None },
        Some(Position::Ready(since)) => State::Queued {
            since: timestamp(since),
            cause: state.causes().last().cloned().unwrap_or(Cause::Backlog),
            depth: controller.queue().len().max(1),
        },
        Some(Position::Delayed(due)) => {
            let until = timestamp(due);
            match state.slowdown().filter(|_| state.is_held()) {
                Some(why) => State::Held { until, why },
                None if state.limiter.is_failing() => {
                    State::BackingOff { until, failures: state.limiter.failures() }
                }
                None => State::Waiting { awaited: Awaited::Timer, until: Some(until) },
            }
        }
    }
}

/// The keys whose present state needs attention. A key may come more than once.
pub(super) fn troubled_keys(controller: &SharedController) -> Vec<(Key, Urgency)> {
    let mut troubled: Vec<_> =
        controller.parked.lock().iter().map(|key| (key.clone(), Urgency::Stuck)).collect();
    for (key, state) in controller.keys.lock().iter() {
        let urgency = if state.limiter.is_failing() {
            Urgency::Failing
        } else if trace_of(state).is_some_and(|trace| is_long(controller, trace)) {
            Urgency::Stuck
        } else if state.slowdown().is_some() {
            Urgency::Hot
        } else {
            continue;
        };
        troubled.push((key.clone(), urgency));
    }
    let all = controller.informer.store.all();
    let deleting = all.iter().filter(|entry| entry.is_deleting());
    troubled.extend(deleting.map(|entry| (entry.key().clone(), Urgency::Stuck)));
    troubled.retain(|(key, _)| controller.owns(key));
    troubled
}

fn trace_of(state: &KeyState) -> Option<&Trace> {
    (state.observer.as_deref()? as &dyn Any).downcast_ref()
}

fn is_long(controller: &SharedController, trace: &Trace) -> bool {
    trace.elapsed() >= LONG_RUN.min(controller.context.options.timeouts.stuck)
}

fn timestamp(moment: Instant) -> Timestamp {
    let instant = Instant::now();
    let now = Timestamp::now();
    let shifted =
        if moment > instant { now.checked_add(moment - instant) } else { now.checked_sub(instant - moment) };
    shifted.unwrap_or(now)
}
