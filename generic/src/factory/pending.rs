//! Tells a test tool whether a factory has anything left to do.

use super::SharedControllerFactory;
use crate::{CacheError, controller::Pending, metrics::resource_label};

impl SharedControllerFactory {
    /// Caches that are not watching, and keys that are queued, running or waiting for a time.
    #[doc(hidden)]
    pub fn pending(&self) -> Vec<Pending> {
        let context = &self.core.context;
        let controllers = self.core.kinds.controllers();
        let mut pending: Vec<_> = controllers.iter().flat_map(|controller| controller.pending()).collect();
        if let Err(unready) = self.readiness() {
            pending.push(Pending { error: Some(unready.to_string()), ..Pending::now("a cache".into()) });
        }
        // `readiness` passes over a cache that was added late and is still filling.
        let filling =
            self.core.kinds.wanted(|cache| matches!(cache.readiness(), Err(CacheError::NotFilled { .. })));
        pending.extend(filling.iter().map(|cache| Pending::now(format!("the list of {}", cache.resource))));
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
}
