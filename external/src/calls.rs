//! What surrounds each call to a provider: its deadline, its metrics, and turning its error into a [`CallError`].

use std::{fmt, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use remuda_generic::{
    HandlerError, SharedControllerFactory, fault_point,
    prometheus_client::metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
};
use tokio::time::{Instant, timeout};

use crate::{CreateError, Details, Provider, provider::THROTTLED};

const READ_TIMEOUT: Duration = Duration::from_secs(30);

type Labels = Vec<(&'static str, String)>;

/// A method of `External`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Observe,
    Find,
    Create,
    Update,
    Delete,
}

impl Call {
    fn name(self) -> &'static str {
        match self {
            Self::Observe => "observe",
            Self::Find => "find",
            Self::Create => "create",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }

    /// The reason for the condition `Synced` when the call has failed, and the note for an explanation.
    pub fn failure(self) -> (&'static str, &'static str) {
        match self {
            Self::Observe | Self::Find => {
                ("ObserveFailed", "the provider could not be asked about the resource")
            }
            Self::Create => ("CreateFailed", "the provider did not confirm the create of the resource"),
            Self::Update => ("UpdateFailed", "the provider did not update the resource"),
            Self::Delete => ("DeleteFailed", "the provider did not delete the resource"),
        }
    }
}

/// The error of a call, without secret values. Unlike a `HandlerError`, it can be reported by several runs.
#[derive(Debug, Clone)]
pub(crate) struct CallError {
    pub call: Call,
    pub reason: String,
    pub text: String,
    /// For a create: it is certain that nothing was created.
    pub is_refusal: bool,
    pub is_terminal: bool,
    pub is_not_yet: bool,
    pub delay: Option<Duration>,
}

impl CallError {
    pub fn to_error(&self) -> HandlerError {
        let error = match self.delay {
            Some(delay) if self.is_not_yet => HandlerError::retry_after(delay).with_message(&self.text),
            Some(delay) => HandlerError::from(&*self.text).with_retry_after(delay),
            None if self.is_terminal => HandlerError::terminal(&*self.text),
            None => HandlerError::from(&*self.text),
        };
        error.with_reason(&self.reason)
    }
}

/// Makes the calls of one handler.
pub(crate) struct Caller {
    pub provider: Provider,
    call_timeout: Duration,
    calls: Arc<Family<Labels, Counter>>,
    durations: Arc<Family<Labels, Histogram>>,
}

impl Caller {
    pub fn new(factory: &SharedControllerFactory, provider: Provider, call_timeout: Duration) -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.004, 4.0, 10));
        let calls = factory.metric("remuda_external_calls", "Calls to a provider", Family::default());
        let durations = factory.metric(
            "remuda_external_call_duration_seconds",
            "Time that a call to a provider took",
            Family::new_with_constructor(histogram),
        );
        Self { provider, call_timeout, calls, durations }
    }

    /// Awaits `request`. The values in `secret` are taken out of its error.
    pub async fn call<T, E: Into<CreateError>>(
        &self,
        call: Call,
        secret: &Details,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T, CallError> {
        let is_read = matches!(call, Call::Observe | Call::Find);
        let deadline = if is_read { self.call_timeout.min(READ_TIMEOUT) } else { self.call_timeout };
        let started = Instant::now();
        let answer = async {
            match timeout(deadline, AssertUnwindSafe(request).catch_unwind()).await {
                Ok(Ok(answer)) => Ok(answer.map_err(Into::into)),
                Ok(Err(_)) => Err("the call panicked; the panic's message is on standard error".to_owned()),
                Err(_) => Err(format!("the provider did not answer within {deadline:?}")),
            }
        };
        let name = fmt::from_fn(|f| write!(f, "{} {}", self.provider.name(), call.name()));
        let answer = match is_read {
            true => fault_point::read(name, answer).await,
            false => fault_point::write(name, answer).await,
        };
        let result = answer.unwrap_or_else(|unanswered| Err(CreateError::Unknown(unanswered)));
        let result = result.map_err(|error| self.problem(call, secret, error));

        let mut labels =
            vec![("provider", self.provider.name().to_owned()), ("call", call.name().to_owned())];
        self.durations.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
        let outcome = match &result {
            Ok(_) => "ok",
            Err(problem) if problem.reason == THROTTLED => "throttled",
            Err(problem) if call == Call::Create && !problem.is_refusal => "unknown",
            Err(_) => "failed",
        };
        labels.push(("result", outcome.to_owned()));
        self.calls.get_or_create(&labels).inc();
        result
    }

    fn problem(&self, call: Call, secret: &Details, error: CreateError) -> CallError {
        let is_refusal = matches!(error, CreateError::Refused(_));
        let (CreateError::Refused(error) | CreateError::Unknown(error)) = error;
        let is_not_yet = error.is_not_yet();
        let is_unknown = call == Call::Create && !is_refusal;
        let usual = if is_unknown { "CreateUnanswered" } else { call.failure().0 };
        let reason = error.reason().unwrap_or(if is_not_yet { "Waiting" } else { usual });
        if let Some(delay) = error.retry_delay().filter(|_| reason == THROTTLED) {
            self.provider.throttle(delay);
        }
        let text = match error.message() {
            Some(message) => message.to_owned(),
            None if is_not_yet => "not done yet".to_owned(),
            None if is_unknown => format!("the create gave no clear answer: {error}"),
            None => format!("cannot {} the resource: {error}", call.name()),
        };
        CallError {
            call,
            reason: reason.to_owned(),
            text: secret.hide_in(text),
            is_refusal,
            is_terminal: error.is_terminal(),
            is_not_yet,
            delay: error.retry_delay(),
        }
    }
}
