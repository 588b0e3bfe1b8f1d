//! What all the informers and controllers of one factory share.

mod finalizers;

use std::{
    any::Any,
    sync::{Arc, OnceLock, Weak},
};

use finalizers::RemoveFinalizers;
use parking_lot::Mutex;
use remuda_rest::{__private::RestInternals, Rest};
use tokio_util::sync::CancellationToken;

use crate::{
    division::Division,
    explain::Journal,
    metrics::Metrics,
    options::Options,
    queue::Turns,
    recorder::{Recorder, Sink},
    registration::Gate,
    rights::{Needs, place_of},
    run::{Requests, WritesInFlight},
    tasks::Tasks,
};

/// What informers and controllers need of their factory. It holds neither, so it makes no cycle.
pub(crate) struct Context {
    pub options: Options,
    /// Makes the informers' own requests. It tells no cache of a write.
    pub reader: Rest,
    pub metrics: Metrics,
    /// Tasks that run from `start`.
    pub caches: Tasks,
    /// Tasks that run only while this process does the work.
    pub workers: Tasks,
    /// Users' tasks that run from `start`, and that are drained with the workers.
    pub background: Tasks,
    /// Opens just before the workers start, so that they find every key queued.
    pub working: Gate,
    /// Opens when the leader's tasks may start: with the workers, unless the work is divided.
    pub leading: Gate,
    /// Set if replicas share the work.
    pub division: OnceLock<Arc<Division>>,
    /// Tells workers to take no new key.
    pub draining: CancellationToken,
    pub turns: Arc<Turns>,
    pub writes: Arc<WritesInFlight>,
    pub remove_finalizers: Arc<RemoveFinalizers>,
    /// Where the informers that select namespaces by label find the watch that they share.
    pub namespace_watch: Mutex<Option<Weak<dyn Any + Send + Sync>>>,
    /// The watches that generating handlers keep of children for which the factory has no cache.
    pub child_watches: Mutex<Vec<Weak<dyn Any + Send + Sync>>>,
    /// What the program has declared. `None` unless the factory is offline.
    pub declared: Option<Mutex<Needs>>,
    /// Made with the first recorder.
    pub events: OnceLock<Arc<Sink>>,
    /// Made with the first explainer. Without it no run is recorded.
    pub journal: OnceLock<Arc<Journal>>,
}

impl Context {
    pub fn new(rest: Rest, options: Options) -> Arc<Self> {
        let metrics = options.metrics.clone().unwrap_or_else(Metrics::new);
        let home = place_of(&options.default_scope());
        let namespaces = home.as_ref().map(|home| home.iter().cloned().collect());
        let reader = rest.with_timeout(options.timeouts.request).with_home_namespaces(namespaces);
        Arc::new(Self {
            declared: options.offline.then(|| Mutex::new(Needs::new(home))),
            options,
            reader: reader.with_request_observer(Arc::new(Requests { metrics: metrics.clone(), kind: None })),
            metrics,
            caches: Tasks::default(),
            workers: Tasks::default(),
            background: Tasks::default(),
            working: Gate::default(),
            leading: Gate::default(),
            division: OnceLock::new(),
            draining: CancellationToken::new(),
            turns: Arc::default(),
            writes: Arc::default(),
            remove_finalizers: Arc::default(),
            namespace_watch: Mutex::default(),
            child_watches: Mutex::default(),
            events: OnceLock::new(),
            journal: OnceLock::new(),
        })
    }

    pub fn recorder(&self, component: &str) -> Recorder {
        let sink = self.events.get_or_init(|| Sink::spawn(&self.caches, &self.reader, &self.metrics));
        Recorder::of(sink.clone(), component)
    }
}
