//! The `tracing` spans of a request. Their fields follow OpenTelemetry's conventions for an HTTP client.
//!
//! A span holds no query, header, body or message, since any of those may hold a secret or a user's text.

use std::time::Duration;

use http::Request;
use tracing::{Instrument, Span, field::Empty};

use crate::{ErrorKind, action::Action};

/// The span of one call, with its waits and retries.
pub(crate) fn of_request(action: &Action, request: &Request<Vec<u8>>) -> Span {
    tracing::debug_span!(
        "request",
        otel.name = name(action),
        otel.kind = "client",
        otel.status_code = Empty,
        http.request.method = request.method().as_str(),
        http.request.resend_count = Empty,
        http.response.status_code = Empty,
        url.path = request.uri().path(),
        "error.type" = Empty,
    )
}

/// Names no object, so that a tracing backend can group spans by it.
fn name(action: &Action) -> String {
    let resource = action.resource.as_ref().map_or("discovery", |resource| &resource.api().plural);
    format!("{} {resource}", action.verb)
}

/// OpenTelemetry has only signed integers, and would get an unsigned one as text.
pub(crate) fn record_status(span: &Span, code: u16) {
    span.record("http.response.status_code", i64::from(code));
}

pub(crate) fn record_attempts(span: &Span, attempts: u32) {
    if attempts > 1 {
        span.record("http.request.resend_count", i64::from(attempts - 1));
    }
}

pub(crate) fn record_failure(span: &Span, failure: &ErrorKind) {
    if span.is_disabled() {
        return;
    }
    let refused = |code: u16| {
        record_status(span, code);
        code.to_string()
    };
    let error_type = match failure {
        ErrorKind::Refused(status) => refused(status.code),
        ErrorKind::NotServed => refused(404),
        ErrorKind::TimedOut(_) => "timeout".to_owned(),
        ErrorKind::Connection(_) => "connection".to_owned(),
        ErrorKind::Decode(_) | ErrorKind::Invalid(_) => "_OTHER".to_owned(),
    };
    span.record("otel.status_code", "error").record("error.type", error_type);
}

/// Sleeps, in a span with this name.
pub(crate) async fn wait(name: &'static str, time: Duration) {
    tokio::time::sleep(time).instrument(tracing::debug_span!("wait", otel.name = name)).await;
}
