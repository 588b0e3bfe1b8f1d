//! What all the informers of one factory share.

use std::sync::{Arc, OnceLock, Weak};

use k8s_openapi::api::core::v1::ObjectReference;
use parking_lot::Mutex;
use remuda_rest::{__private::RestInternals, ResourceType, Rest};

use super::namespace_watch::NamespaceWatch;
use crate::{
    cache::{Entry, Options, RequestCounter, WritesInFlight},
    support::{EventType, Metrics, Recorder, Sink, StartGate, Tasks},
};

/// The context holds no informer strongly, so informers can hold the context.
pub(crate) struct CacheContext {
    pub options: Options,
    /// The client for the informers' own requests. Its writes do not reach the caches.
    pub reader: Rest,
    pub metrics: Metrics,
    /// The tasks that run from the factory's `start`, also on a standby replica.
    pub caches: Tasks,
    /// Opens just before the workers start, so that they find every key queued.
    pub working: StartGate,
    pub writes: Arc<WritesInFlight>,
    /// The one watch of Namespaces, for all the informers that select namespaces by label.
    pub(super) namespace_watch: Mutex<Weak<NamespaceWatch>>,
    /// Writes Kubernetes Events. It is made with the first recorder.
    pub events: OnceLock<Arc<Sink>>,
}

impl CacheContext {
    pub fn new(rest: Rest, options: Options) -> Self {
        let metrics = options.metrics.clone().unwrap_or_default();
        let namespaces = options.default_scope().fixed_names().map(Arc::from);
        let reader = rest.with_timeout(options.timeouts.request).with_home_namespaces(namespaces);
        Self {
            options,
            reader: reader
                .with_request_observer(Arc::new(RequestCounter { metrics: metrics.clone(), kind: None })),
            metrics,
            caches: Tasks::default(),
            working: StartGate::default(),
            writes: Arc::default(),
            namespace_watch: Mutex::default(),
            events: OnceLock::new(),
        }
    }

    pub fn recorder(&self, component: &str) -> Recorder {
        if self.options.is_preview {
            return Recorder::capturing().0;
        }
        let sink = self.events.get_or_init(|| Sink::spawn(&self.caches, &self.reader, &self.metrics));
        Recorder::of(sink.clone(), component)
    }

    /// Records a warning Event about a cached object, with Remuda itself as the source.
    pub fn record_warning(&self, resource: &ResourceType, object: &Entry, reason: &str, note: String) {
        let regarding = ObjectReference {
            api_version: Some(resource.api().api_version.clone()),
            kind: Some(resource.api().kind.clone()),
            namespace: object.key().namespace().map(str::to_owned),
            name: Some(object.key().name().to_owned()),
            uid: Some(object.uid().to_owned()),
            ..ObjectReference::default()
        };
        self.recorder("remuda").about(regarding, EventType::Warning, reason, &note);
    }
}
