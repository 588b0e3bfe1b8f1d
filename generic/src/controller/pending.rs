//! The keys that a controller is not done with.

use tokio::time::Instant;

use super::SharedController;
use crate::run::Cause;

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
    pub(crate) fn now(what: String) -> Self {
        Self { what, due: None, is_paced: false, error: None }
    }
}

impl SharedController {
    /// The keys that run, and those that wait for a time.
    pub fn pending(&self) -> Vec<Pending> {
        if !self.has_handlers() {
            return Vec::new();
        }
        let keys = self.keys.lock();
        let running =
            keys.iter().filter(|(_, state)| state.wakes.is_some()).map(|(key, _)| (key.clone(), None));
        let delayed = self.queue().delayed().into_iter().map(|(key, due)| (key, Some(due)));
        let describe = |(key, due)| {
            let state = keys.get(&key);
            let timer = state.and_then(|state| state.timer.as_ref());
            Pending {
                what: format!("{} {key}", self.informer.resource.api().kind),
                due,
                is_paced: timer.is_some_and(|(_, cause)| !matches!(cause, Cause::Retry | Cause::Enqueued)),
                error: state.and_then(|state| state.error.as_deref()).map(str::to_owned),
            }
        };
        running.chain(delayed).map(describe).collect()
    }
}
