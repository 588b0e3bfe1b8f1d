//! Lists the work that a factory has not finished, so that a test tool can wait until the factory is idle.

use std::sync::atomic::Ordering;

use tokio::time::Instant;

use crate::{
    SharedControllerFactory, cache::SharedInformer, controller::SharedController, support::resource_label,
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
    /// Why it failed last time.
    pub error: Option<String>,
}

impl Pending {
    fn now(what: String) -> Self {
        Self { what, due: None, is_paced: false, error: None }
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
            pending.push(Pending { what, due: load.next_due, is_paced: false, error });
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
            what: format!("{} {key}", controller.informer.resource.api().kind),
            due,
            is_paced: state.is_some_and(|state| state.is_held()),
            error: state.and_then(|state| state.error.as_deref()).map(str::to_owned),
        }
    };
    running.chain(delayed).map(describe).collect()
}
