//! Lists the work that a factory has not finished, so that a test tool can wait until the factory is idle.

use std::{sync::atomic::Ordering, time::Duration};

use remuda_rest::Key;
use tokio::time::Instant;

use crate::{
    SharedControllerFactory,
    cache::{Cause, SharedInformer},
    controller::SharedController,
    support::resource_label,
};

/// Work that a factory has yet to do.
#[derive(Debug, Clone)]
pub struct Pending {
    /// A key with its kind, a queue, or a cache.
    pub what: String,
    /// When it is due. `None` if it is under way.
    pub due: Option<Instant>,
    /// Whether it waits because it keeps writing, rather than for a time that it asked for.
    pub is_paced: bool,
    /// Whether a handler has said that it waits for something.
    pub is_waiting: bool,
    /// Why it failed last time.
    pub error: Option<String>,
}

impl Pending {
    fn now(what: String) -> Self {
        Self { what, due: None, is_paced: false, is_waiting: false, error: None }
    }
}

/// The caches that are not watching, and the keys that are queued, running or waiting for a timer.
pub fn pending_work(factory: &SharedControllerFactory) -> Vec<Pending> {
    let context = &factory.core.context;
    let controllers = factory.core.kinds.controllers();
    let mut pending: Vec<_> = controllers.iter().flat_map(|controller| pending_keys(controller)).collect();
    if let Err(unready) = factory.readiness() {
        pending.push(Pending { error: Some(unready.to_string()), ..Pending::now("a cache".into()) });
    }
    // `readiness` passes over a cache that was added late and is still filling.
    let filling = factory.core.kinds.wanted(SharedInformer::is_filling);
    pending.extend(filling.iter().map(|cache| Pending::now(format!("the list of {}", cache.resource))));
    if context.background_runs.load(Ordering::Relaxed) > 0 {
        pending.push(Pending::now("a handler's work in the background".into()));
    }
    if !context.workers.is_running() {
        pending.push(Pending::now("the factory's start".into()));
    }
    for (name, load) in context.metrics.queue_loads() {
        let what = format!("the queue {name}");
        let is_own = !controllers.iter().any(|it| resource_label(&it.informer.resource) == name);
        if load.depth > 0 || !load.running.is_empty() {
            pending.push(Pending::now(what));
        } else if is_own && load.next_due.is_some() {
            let error = load.is_failing.then(|| "a key has failed".to_owned());
            pending.push(Pending {
                due: load.next_due,
                is_waiting: load.is_waiting,
                error,
                ..Pending::now(what)
            });
        }
    }
    pending
}

fn pending_keys(controller: &SharedController) -> Vec<Pending> {
    if !controller.has_handlers() {
        return Vec::new();
    }
    let keys = controller.keys.lock();
    let running = keys.iter().filter(|(_, state)| state.wakes.is_some()).map(|(key, _)| (key.clone(), None));
    let delayed = controller.queue().delayed().into_iter().map(|(key, due)| (key, Some(due)));
    let describe = |(key, due)| {
        let state = keys.get(&key);

        Pending {
            what: name_of(controller, &key),
            due,
            is_paced: state.is_some_and(|state| state.is_held()),
            is_waiting: state.is_some_and(|state| state.is_waiting),
            error: state.and_then(|state| state.error.as_deref()).map(str::to_owned),
        }
    };
    running.chain(delayed).map(describe).collect()
}

/// The keys whose last run has failed and is not retried.
pub fn terminal_errors(factory: &SharedControllerFactory) -> Vec<Pending> {
    let mut failed = Vec::new();
    for controller in factory.core.kinds.controllers() {
        for (key, state) in controller.keys.lock().iter().filter(|(_, state)| !state.awaits_retry) {
            let error = state.error.as_deref().map(str::to_owned);
            failed.extend(
                error.is_some().then(|| Pending { error, ..Pending::now(name_of(&controller, key)) }),
            );
        }
    }
    failed
}

/// Which keys' timers [`advance_timers`] moves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimersOf {
    /// Those of every key.
    AllKeys,
    /// Those of the keys whose handlers wait for something.
    WaitingKeys,
}

/// Makes timers fire within `delay`.
pub fn advance_timers(factory: &SharedControllerFactory, delay: Duration, timers: TimersOf) {
    for controller in factory.core.kinds.controllers().iter().filter(|controller| controller.has_handlers()) {
        let mut keys = controller.keys.lock();
        for (key, due) in controller.queue().delayed() {
            let Some(state) =
                keys.get_mut(&key).filter(|state| state.is_waiting || timers == TimersOf::AllKeys)
            else {
                continue;
            };
            if due > Instant::now() + delay {
                controller.schedule(state, key, &Cause::Retry.into(), delay);
            }
        }
    }
}

fn name_of(controller: &SharedController, key: &Key) -> String {
    format!("{} {key}", controller.informer.resource.api().kind)
}
