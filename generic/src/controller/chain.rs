//! One pass of a key through the handlers, which may each take another Rust type.

use std::{any::Any, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use remuda_rest::{DecodeError, Key};
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::{Handler, Hooks};
use crate::{
    HandlerError, Object,
    error::{Overdue, Verdict, guarded_async},
    explain::Trace,
    informer::{SharedInformer, report_undecodable},
    metrics::HandlerMetrics,
    object::Passed,
    queue::Worker,
    run::Run,
    store::Entry,
    tasks::Tasks,
};

/// What the next handler gets.
struct Input {
    entry: Option<Arc<Entry>>,
    /// The entry as an earlier handler decoded it.
    decoded: Option<Arc<dyn Passed>>,
    /// What an earlier handler returned in its place.
    returned: Option<Arc<dyn Passed>>,
}

impl Input {
    fn of(entry: Option<Arc<Entry>>) -> Self {
        Self { entry, decoded: None, returned: None }
    }

    /// The last handler gets the only reference, so that it can change the object without a copy.
    fn get<K: Object>(&mut self, last: bool) -> Result<Option<Arc<K>>, DecodeError> {
        let typed =
            |object: &Arc<dyn Passed>| (object.clone() as Arc<dyn Any + Send + Sync>).downcast::<K>().ok();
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

    fn is(&self, object: &Arc<dyn Passed>) -> bool {
        self.decoded.as_ref().is_some_and(|given| std::ptr::addr_eq(Arc::as_ptr(given), Arc::as_ptr(object)))
    }
}

type Called = BoxFuture<'static, Result<Option<Arc<dyn Passed>>, HandlerError>>;
type Call = dyn Fn(Key, &mut Input, bool) -> Result<Called, DecodeError> + Send + Sync;

pub(super) struct Link {
    pub name: Arc<str>,
    call: Box<Call>,
    metrics: HandlerMetrics,
    pub hooks: Option<Arc<dyn Hooks>>,
    pub writes_status: bool,
}

impl Link {
    pub fn new<K: Object>(name: &str, handler: Handler<K>, metrics: HandlerMetrics) -> Self {
        let hooks = handler.hooks.clone();
        let writes_status = handler.writes_status;
        let call = move |key: Key, input: &mut Input, last: bool| {
            let object = input.get::<K>(last)?;
            let handler = handler.clone();
            let called = guarded_async(move || handler.call(key, object));
            Ok(called
                .map(|result| result.map(|returned| returned.map(|object| object as Arc<dyn Passed>)))
                .boxed())
        };
        Self { name: name.into(), call: Box::new(call), metrics, hooks, writes_status }
    }
}

/// Stale data that is still stale at this attempt is not going to clear by itself.
const QUIET_ATTEMPTS: u32 = 10;

/// What a pass asks of the queue.
#[derive(Default)]
pub(super) struct Outcome {
    /// Some handler failed, or worked from stale data.
    pub failed: bool,
    /// Some failure named no time of its own.
    pub backs_off: bool,
    pub retry_after: Option<Duration>,
    /// The failures to log.
    pub errors: Vec<String>,
}

impl Outcome {
    pub fn note(&mut self, what: std::fmt::Arguments<'_>, error: &HandlerError) {
        let verdict = error.verdict();
        self.retry_after = self.retry_after.into_iter().chain(error.retry_delay()).min();
        if matches!(verdict, Verdict::Stale | Verdict::Failed) {
            self.failed = true;
            self.backs_off |= error.retry_delay().is_none();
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

pub(super) async fn pass(
    links: &[Arc<Link>],
    informer: &SharedInformer,
    workers: &Tasks,
    run: &Run,
    worker: &Worker<Key>,
    entry: Option<Arc<Entry>>,
    outcome: &mut Outcome,
) {
    let mut input = Input::of(entry);
    let mut undecodable = None;
    let trace = Trace::of(run);
    for (position, link) in links.iter().enumerate() {
        workers.checkpoint().await;
        let called = match (link.call)(run.key.clone(), &mut input, position + 1 == links.len()) {
            Ok(called) => called,
            Err(error) => {
                let deleted = input.entry.as_ref().filter(|entry| entry.is_deleting());
                let fallback = link
                    .hooks
                    .as_ref()
                    .zip(deleted)
                    .map(|(hooks, entry)| hooks.undecodable(informer, entry, &error));
                trace.inspect(|trace| trace.undecodable(&link.name, &error));
                undecodable = Some(error);
                let Some(fallback) = fallback else { continue };
                fallback.map(|result| result.map(|()| None)).boxed()
            }
        };
        let kind = informer.resource.api().kind.as_str();
        let handler = &*link.name;
        worker.enter(&link.name);
        trace.inspect(|trace| trace.enter(&link.name));
        let span = tracing::info_span!("run", kind, key = %run.key, handler, attempt = run.attempt, cause = %run.cause);
        let started = Instant::now();
        let saves = run.saves();
        let result = within(informer.settings.handler_timeout, called).instrument(span.clone()).await;
        let took = started.elapsed();
        trace.inspect(|trace| trace.leave(took, result.as_ref().err()));
        link.metrics.ran(took, result.as_ref().is_err_and(|error| error.verdict() == Verdict::Failed));

        let returned = result.unwrap_or_else(|mut error| {
            span.in_scope(|| outcome.note(format_args!("handler {handler}"), &error));
            error.take_passed()
        });
        let returned = returned.filter(|object| object.has_uid() && !input.is(object));
        if run.saves() > saves
            && let Some(saved) = run
                .cached()
                .filter(|saved| input.entry.as_ref().is_some_and(|entry| entry.uid() == saved.uid()))
        {
            input = Input::of(Some(saved));
        }
        input.returned = returned.or(input.returned);
    }
    if let Some(error) = undecodable {
        report_undecodable(&informer.resource, &run.key, &error);
    }
}

/// Ends a handler that passes its deadline.
async fn within(deadline: Option<Duration>, called: Called) -> Result<Option<Arc<dyn Passed>>, HandlerError> {
    let Some(deadline) = deadline else { return called.await };
    let result = timeout(deadline, called).await;
    result.unwrap_or_else(|_| Err(Overdue(deadline).into()))
}
