//! [`RunObserver`], through which explanations and previews see what a run does, and the counter of a factory's requests.

use std::{
    any::Any,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use remuda_apply::ObjectSet;
use remuda_rest::{
    __private::{Exchange, RequestObserver},
    DecodeError, ResourceType, Verb,
};
use serde::Serialize;
use serde_json::Value;

use super::{CacheQuery, PlannedChange, Run};
use crate::{
    HandlerError,
    support::{Metrics, RequestSeriesOwner},
};

/// Records one run of a key, for explanations or for a preview. Some methods are called under the run's lock, so none may use
/// the run.
#[allow(unused_variables, reason = "the names say what an observer is told")]
pub(crate) trait RunObserver: Any + Send + Sync {
    /// The run has made this query to a cache for the first time.
    fn read(&self, resource: &ResourceType, topic: &CacheQuery) {}
    fn requested(&self, exchange: &Exchange<'_>);
    fn handler_started(&self, name: &Arc<str>) {}
    fn noted(&self, text: &'static str) {}
    fn handler_ended(&self, took: Duration, error: Option<&HandlerError>) {}
    /// A handler was not called, because the object does not fit its Rust type.
    fn undecodable(&self, handler: &Arc<str>, cause: &DecodeError) {}
    fn applied(&self, pass: &ApplyPass<'_>) {}
    /// A handler has changed the status of a key that may be in a loop.
    fn status_changed(&self, old: &Value, new: &Value) {}
    /// `is_troubled` says that the key is failing, is slowed down, or is being deleted.
    fn ended(&self, is_present: bool, is_troubled: bool) {}
    /// Where the handler notes what it would change. `None` unless the run is part of a preview.
    fn planned_changes(&self) -> Option<&Mutex<Vec<PlannedChange>>> {
        None
    }
}

/// One apply of a generating handler's children.
pub(crate) struct ApplyPass<'a> {
    pub phase: Phase,
    pub desired: &'a ObjectSet,
    /// The namespace for a child that names none, if that is not the parent's.
    pub default_namespace: Option<&'a str>,
    pub result: &'a remuda_apply::Result<remuda_apply::Report>,
    /// Whether apply also checked the readiness of the last stage.
    pub judges_all: bool,
    /// Whether the children are in the cluster of the factory that runs their parent.
    pub is_local: bool,
}

/// What a parent does with a child.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Phase {
    /// The parent keeps the child as desired.
    Rollout,
    /// The parent runs the child before it is deleted itself.
    Teardown,
    /// The parent deletes the child, in the reverse order of the stages.
    Deletion,
}

/// Counts a factory's requests, and tells each to the observer of the run that made it.
pub(crate) struct RequestCounter {
    pub metrics: Metrics,
    /// Set for the informer and the clients of one kind, which may outlive the kind's place in the factory.
    pub kind: Option<(ResourceType, Weak<RequestSeriesOwner>)>,
}

impl RequestObserver for RequestCounter {
    fn requested(&self, verb: Verb, resource: Option<&ResourceType>, code: Option<u16>, took: Duration) {
        // The owner is held while the request is counted, so that removing the kind at that moment still removes the
        // series.
        let owner =
            self.kind.as_ref().filter(|(kind, _)| resource == Some(kind)).map(|(_, owner)| owner.upgrade());
        if owner.as_ref().is_none_or(Option::is_some) {
            self.metrics.requested(verb, resource, code, took);
        }
    }

    fn exchanged(&self, exchange: &Exchange<'_>) {
        Run::observe(|observer| observer.requested(exchange));
    }
}
