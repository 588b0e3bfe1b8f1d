//! How a run tells whoever keeps its history what it reads and sends.

use std::{any::Any, sync::Weak, time::Duration};

use remuda_rest::{
    __private::{Exchange, RequestObserver},
    ResourceType, Verb,
};

use super::{Run, Topic};
use crate::metrics::{Metrics, RequestSeriesOwner};

/// Hears of one run. It is called under the run's lock, and so must not come back to the run.
pub(crate) trait Observer: Any + Send + Sync {
    /// The run has put this question to a cache for the first time.
    fn read(&self, resource: &ResourceType, topic: &Topic);

    fn requested(&self, exchange: &Exchange<'_>);
}

/// Counts a factory's requests, and tells each to the observer of the run that made it.
pub(crate) struct Requests {
    pub metrics: Metrics,
    /// Set for the informer and the clients of one kind, which may outlive the kind's place in the factory.
    pub kind: Option<(ResourceType, Weak<RequestSeriesOwner>)>,
}

impl RequestObserver for Requests {
    fn requested(&self, verb: Verb, resource: Option<&ResourceType>, code: Option<u16>, took: Duration) {
        // The owner is held while the request is counted, so a removal at that moment still takes the series out.
        let owner =
            self.kind.as_ref().filter(|(kind, _)| resource == Some(kind)).map(|(_, owner)| owner.upgrade());
        if owner.as_ref().is_none_or(Option::is_some) {
            self.metrics.requested(verb, resource, code, took);
        }
    }

    fn exchanged(&self, exchange: &Exchange<'_>) {
        Run::with(|run| run.observer.iter().for_each(|observer| observer.requested(exchange)));
    }
}
