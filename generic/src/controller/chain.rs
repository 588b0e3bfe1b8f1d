//! Runs one key through a controller's chain of handlers. Each handler may take the object as a different Rust type.
//!
//! Handlers run in the order of their registration. Two exceptions keep the resources that they manage from leaking:
//!
//! - A remove handler whose finalizer is missing runs first. If it cannot save the finalizer, no other handler runs.
//! - No further handler runs once the object has been deleted.
//!
//! The handler of `pause_on` comes first, and is the only one to get a paused object. That of `run_now_on` comes last.

use std::{any::Any, sync::Arc, time::Duration};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use remuda_rest::{DecodeError, Key};
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::FinalizerHooks;
use crate::{
    Handler, HandlerError, Object,
    cache::{ControlAnnotation, Entry, Run, SharedInformer, report_undecodable},
    support::{AnyObject, HandlerMetrics, Head, Overdue, Tasks, Verdict, Worker, guarded, guarded_async},
};

/// What the next handler gets.
struct Input {
    entry: Option<Arc<Entry>>,
    /// The entry as an earlier handler decoded it.
    decoded: Option<Arc<dyn AnyObject>>,
    /// What an earlier handler returned in its place.
    returned: Option<Arc<dyn AnyObject>>,
    /// Whether an earlier handler's update took the object out of the cache's selectors. The object still exists.
    has_left_filter: bool,
    /// Why an earlier handler could not take the object.
    undecodable: Option<DecodeError>,
}

impl Input {
    fn of(entry: Option<Arc<Entry>>) -> Self {
        Self { entry, decoded: None, returned: None, has_left_filter: false, undecodable: None }
    }

    /// The last handler gets the only reference, so that it can change the object without a copy.
    fn get<K: Object>(&mut self, last: bool) -> Result<Option<Arc<K>>, DecodeError> {
        let typed =
            |object: &Arc<dyn AnyObject>| (object.clone() as Arc<dyn Any + Send + Sync>).downcast::<K>().ok();
        let object = match (self.returned.as_ref().or(self.decoded.as_ref()).and_then(typed), &self.entry) {
            (Some(object), _) => object,
            (None, None) => return Ok(None),
            (None, Some(entry)) => match &self.returned {
                None => entry.decode()?,
                Some(returned) => Arc::new(entry.with_shown_json(|stored| returned.over(stored))?.decode()?),
            },
        };
        self.decoded = (!last).then(|| object.clone() as _);
        Ok(Some(object))
    }

    fn is(&self, object: &Arc<dyn AnyObject>) -> bool {
        self.decoded.as_ref().is_some_and(|given| std::ptr::addr_eq(Arc::as_ptr(given), Arc::as_ptr(object)))
    }
}

type Returned = Result<Option<Arc<dyn AnyObject>>, HandlerError>;
type Called = BoxFuture<'static, Returned>;
type LacksFinalizer = dyn Fn(&mut Input) -> Result<bool, DecodeError> + Send + Sync;
type Call = dyn Fn(Key, &mut Input, bool) -> Result<Called, DecodeError> + Send + Sync;

pub(crate) struct ChainedHandler {
    pub name: Arc<str>,
    call: Box<Call>,
    lacks_finalizer: Option<Box<LacksFinalizer>>,
    metrics: HandlerMetrics,
    pub hooks: Option<Arc<dyn FinalizerHooks>>,
    pub writes_status: bool,
    pub is_previewed: bool,
    pub control: Option<Arc<ControlAnnotation>>,
}

impl ChainedHandler {
    pub(super) fn new<K: Object>(name: &str, handler: Handler<K>, metrics: HandlerMetrics) -> Self {
        let hooks = handler.hooks.clone();
        let Handler { writes_status, is_previewed, .. } = handler;
        let control = handler.control.clone();
        let lacks_finalizer = handler.lacks_finalizer.clone().map(|lacks| {
            Box::new(move |input: &mut Input| {
                // If the user's `scope` function panics here, it also panics in the handler, where the failure is
                // reported.
                let lacks = |object: Arc<K>| guarded(|| Ok(lacks(&object))).unwrap_or(true);
                Ok(input.get::<K>(false)?.is_some_and(lacks))
            }) as Box<LacksFinalizer>
        });
        let call = move |key: Key, input: &mut Input, last: bool| {
            let object = input.get::<K>(last)?;
            let handler = handler.clone();
            let called = guarded_async(move || handler.call(key, object));
            Ok(called.map_ok(|returned| returned.map(|object| object as Arc<dyn AnyObject>)).boxed())
        };
        Self {
            name: name.into(),
            call: Box::new(call),
            lacks_finalizer,
            metrics,
            hooks,
            writes_status,
            is_previewed,
            control,
        }
    }

    /// Calls the handler outside the chain. The outer error says that the object does not fit the handler's type.
    pub async fn call_alone(
        &self,
        informer: &SharedInformer,
        entry: Arc<Entry>,
    ) -> Result<Result<(), HandlerError>, DecodeError> {
        let (kind, key) = (informer.resource.api().kind.as_str(), entry.key().clone());
        let span = tracing::info_span!("run", kind, %key, handler = &*self.name);
        let called = (self.call)(key, &mut Input::of(Some(entry)), true)?;
        Ok(within(informer.settings.handler_timeout, called).instrument(span).await.map(drop))
    }

    /// Whether this is a remove handler that would put its finalizer on the object.
    pub fn would_add_finalizer(&self, entry: &Arc<Entry>) -> bool {
        self.lacks_finalizer(&mut Input::of(Some(entry.clone())))
    }

    pub(super) fn reports_pause(&self) -> bool {
        matches!(self.control.as_deref(), Some(ControlAnnotation::Pause(_)))
    }

    pub(super) fn gives_receipt(&self) -> bool {
        matches!(self.control.as_deref(), Some(ControlAnnotation::RunNow(_)))
    }

    /// Whether this is a remove handler whose finalizer should be on the object, and is not.
    fn lacks_finalizer(&self, input: &mut Input) -> bool {
        let Some((lacks, hooks)) = self.lacks_finalizer.as_ref().zip(self.hooks.as_ref()) else {
            return false;
        };
        let Some(entry) = input.entry.clone().filter(|entry| !entry.is_deleting()) else { return false };
        // `scope` cannot be called on an object that does not decode, so such an object may need the finalizer.
        let is_held =
            |json: &[u8]| Head::parse(json).is_ok_and(|head| head.finalizers().any(|name| hooks.owns(name)));
        lacks(input).unwrap_or_else(|_| !entry.with_json(is_held))
    }
}

/// A conflict or an unfilled cache is logged only after this many attempts, since it usually clears by itself.
const QUIET_ATTEMPTS: u32 = 10;

/// The combined result of the handlers, which decides when the key runs next.
#[derive(Default)]
pub(super) struct ChainOutcome {
    /// Some handler failed, or worked from stale data.
    pub failed: bool,
    /// Some handler failed in a way that a retry may cure, and did not ask for a specific delay.
    pub backs_off: bool,
    pub retry_after: Option<Duration>,
    /// Some handler has said that it waits for something.
    pub is_waiting: bool,
    /// The failures to log.
    pub errors: Vec<String>,
}

impl ChainOutcome {
    pub fn note(&mut self, what: std::fmt::Arguments<'_>, error: &HandlerError) {
        let verdict = error.verdict();
        self.retry_after = self.retry_after.into_iter().chain(error.retry_delay()).min();
        self.is_waiting |= verdict == Verdict::NotYet;
        if matches!(verdict, Verdict::Stale | Verdict::Failed) {
            self.failed = true;
            self.backs_off |= error.retry_delay().is_none() && !error.is_terminal();
        }
        match verdict {
            Verdict::Failed => self.errors.push(format!("{what}: {error}")),
            Verdict::Stale if crate::run::attempt() > Some(QUIET_ATTEMPTS) => {
                self.errors.push(format!("{what}: {error}"))
            }
            _ => tracing::debug!("{what}: {error}"),
        }
    }
}

/// One run of a key through the chain.
pub(super) struct ChainRun<'a> {
    pub links: &'a [Arc<ChainedHandler>],
    pub informer: &'a SharedInformer,
    pub workers: &'a Tasks,
    pub run: &'a Run,
    pub worker: &'a Worker<Key>,
    pub outcome: ChainOutcome,
}

impl ChainRun<'_> {
    pub async fn call_handlers(&mut self, entry: Option<Arc<Entry>>) {
        let mut input = Input::of(entry.clone());
        if entry.as_ref().is_some_and(|entry| self.informer.control_annotations.is_paused(entry)) {
            for link in self.links.iter().filter(|link| link.reports_pause()) {
                self.call(link, &mut input, false).await;
            }
            return;
        }
        let mut called_early = Vec::new();
        let mut saves_at_last_check = None;
        for (position, link) in self.links.iter().enumerate() {
            // A handler's save can bring the object into the scope of a remove handler.
            if saves_at_last_check != Some(self.run.saves()) {
                if !self.save_missing_finalizers(&mut input, &mut called_early).await {
                    break;
                }
                saves_at_last_check = Some(self.run.saves());
            }
            if self.is_gone(&input) {
                break;
            }
            if link.gives_receipt() && !self.has_served_request(link, entry.as_deref(), &input) {
                continue;
            }
            if !called_early.contains(&position) {
                self.call(link, &mut input, position + 1 == self.links.len()).await;
            }
        }
        if let Some(error) = input.undecodable {
            report_undecodable(&self.informer.resource, &self.run.key, &error);
        }
    }

    /// Whether the handlers have served the "run now" request that `input` has. `first` is the object as the run began.
    /// A request that arrived since is not served, and neither is one whose handlers met a conflict and will run again.
    fn has_served_request(&self, link: &ChainedHandler, first: Option<&Entry>, input: &Input) -> bool {
        let is_stale = self.outcome.failed && self.outcome.errors.is_empty();
        !is_stale && link.control.iter().all(|it| it.value_on(first) == it.value_on(input.entry.as_deref()))
    }

    /// Calls, ahead of its turn, each remove handler whose finalizer is missing, and adds its position to `called`.
    /// Returns whether the other handlers may run.
    async fn save_missing_finalizers(&mut self, input: &mut Input, called: &mut Vec<usize>) -> bool {
        for (position, link) in self.links.iter().enumerate() {
            if !link.lacks_finalizer(input) {
                continue;
            }
            called.push(position);
            if !self.call(link, input, false).await {
                return false;
            }
            if link.lacks_finalizer(input) {
                let error =
                    "the API server did not store the finalizer; a mutating webhook may be removing it";
                self.outcome.note(format_args!("handler {}", link.name), &error.into());
                return false;
            }
        }
        true
    }

    /// Whether the object has left the cache since the pass began. That change runs the key again. An object that has left
    /// together with its namespace still exists.
    fn is_gone(&self, input: &Input) -> bool {
        let is_cached = |entry: &Entry| self.run.cached().is_some_and(|cached| cached.uid() == entry.uid());
        !input.has_left_filter
            && input.entry.as_ref().is_some_and(|entry| !is_cached(entry))
            && !self.run.key.namespace().is_some_and(|namespace| self.informer.has_left(namespace))
    }

    /// Calls one handler, leaves the next handler's input in `input`, and tells whether the handler succeeded.
    async fn call(&mut self, link: &ChainedHandler, input: &mut Input, is_last: bool) -> bool {
        let Self { informer, run, .. } = *self;
        let observer = run.observer.as_deref();
        self.workers.stop_if_cancelled().await;
        let called = match (link.call)(run.key.clone(), input, is_last) {
            Ok(called) => called,
            Err(error) => {
                let deleted = input.entry.as_ref().filter(|entry| entry.is_deleting());
                let hooks = link.hooks.as_ref().zip(deleted);
                let fallback = hooks.map(|(hooks, entry)| hooks.undecodable(informer, entry, &error));
                observer.inspect(|observer| observer.undecodable(&link.name, &error));
                input.undecodable = Some(error);
                let Some(fallback) = fallback else { return false };
                fallback.map(|result| result.map(|()| None)).boxed()
            }
        };
        let kind = informer.resource.api().kind.as_str();
        let handler = &*link.name;
        self.worker.enter(&link.name);
        observer.inspect(|observer| observer.handler_started(&link.name));
        let span = Arc::new(tracing::info_span!(
            "run",
            kind,
            key = %run.key,
            handler,
            attempt = run.attempt,
            cause = %run.cause,
            otel.status_code = tracing::field::Empty,
        ));
        *run.handler_span.lock() = Arc::downgrade(&span);
        let started = Instant::now();
        let saves = run.saves();
        let result =
            within(informer.settings.handler_timeout, called).instrument(tracing::Span::clone(&span)).await;
        let took = started.elapsed();
        observer.inspect(|observer| observer.handler_ended(took, result.as_ref().err()));
        link.metrics.ran(took, result.as_ref().is_err_and(|error| error.verdict() == Verdict::Failed));

        let has_succeeded = result.is_ok();
        let returned = result.unwrap_or_else(|mut error| {
            span.in_scope(|| self.outcome.note(format_args!("handler {handler}"), &error));
            if error.verdict() == Verdict::Failed {
                span.record("otel.status_code", "error");
            }
            error.take_passed()
        });
        let returned = returned.filter(|object| object.has_uid() && !input.is(object));
        if let Some(entry) = input.entry.as_ref().filter(|_| run.saves() > saves) {
            match run.cached().filter(|saved| entry.uid() == saved.uid()) {
                Some(saved) => {
                    *input = Input { undecodable: input.undecodable.take(), ..Input::of(Some(saved)) }
                }
                None => {
                    input.has_left_filter =
                        returned.is_some() && informer.store.is_filtered() && !entry.is_deleting()
                }
            }
        }
        input.returned = returned.or(input.returned.take());
        has_succeeded
    }
}

/// Ends a handler that passes its deadline.
async fn within(deadline: Option<Duration>, called: Called) -> Returned {
    let Some(deadline) = deadline else { return called.await };
    let result = timeout(deadline, called).await;
    result.unwrap_or_else(|_| Err(Overdue(deadline).into()))
}
