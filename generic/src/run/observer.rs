//! How a run tells whoever keeps its history what it reads and sends.

use std::{any::Any, time::Duration};

use remuda_rest::{Exchange, RequestObserver, ResourceType, Verb};

use super::{Run, Topic};
use crate::metrics::Metrics;

/// Hears of one run. It is called under the run's lock, and so must not come back to the run.
pub(crate) trait Observer: Any + Send + Sync {
    /// The run has put this question to a cache for the first time.
    fn read(&self, resource: &ResourceType, topic: &Topic);

    fn requested(&self, exchange: &Exchange<'_>);
}

/// Counts a factory's requests, and tells each to the observer of the run that made it.
pub(crate) struct Requests(pub Metrics);

impl RequestObserver for Requests {
    fn requested(&self, verb: Verb, resource: Option<&ResourceType>, code: Option<u16>, took: Duration) {
        self.0.requested(verb, resource, code, took);
    }

    fn exchanged(&self, exchange: &Exchange<'_>) {
        Run::with(|run| run.observer.iter().for_each(|observer| observer.requested(exchange)));
    }
}
