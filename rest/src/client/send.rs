//! Sends one call to the API server: waits for the rate limit, keeps the deadline, renews refused credentials, and
//! retries where that is safe.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};
use kube::client::Body;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{Instrument, Span};

use super::{Pending, Rest, response::error_of, warning};
use crate::{
    BodyStream, Error, ErrorKind, RawObject, Result, Verb,
    action::Action,
    body::{Accepted, LONGEST_TIMEOUT},
    observer::Exchange,
    refusal::{advice, message::blocking_budget},
    retry::doubled,
    span,
    transport::{ResponseBody, connection_error, refuses_credentials},
};

const MOST_ATTEMPTS: u32 = 5;
/// If a watch has no response headers after this long, or after a quarter of the timeout, a proxy may be holding them.
const PROBE_AFTER: Duration = Duration::from_secs(2);
/// A probe watch lasts a second, so it gets this long however short the timeout is.
const SHORTEST_PROBE: Duration = Duration::from_secs(2);

impl Rest {
    /// Sends a request and reads the whole response.
    pub(super) fn call(&self, action: Action, request: Request<Vec<u8>>) -> Pending<'_, RawObject> {
        Box::pin(async move { self.send(action, request, None).await?.collect().await })
    }

    /// Sends a request and returns once the server has accepted it. For `probe`, see
    /// [`attempt_watch`](Self::attempt_watch).
    pub(super) fn open(
        &self,
        action: Action,
        request: Request<Vec<u8>>,
        probe: Option<Request<Vec<u8>>>,
    ) -> Pending<'_, BodyStream> {
        Box::pin(async move {
            let mut body = self.send(action, request, probe).await?;
            // A watch or a log may last for hours, and its span would keep the caller's span open that long.
            if body.action.verb != Verb::List {
                body.span = Span::none();
            }
            Ok(body)
        })
    }

    async fn send(
        &self,
        action: Action,
        request: Request<Vec<u8>>,
        probe: Option<Request<Vec<u8>>>,
    ) -> Result<BodyStream> {
        let span = span::of_request(&action, &request);
        let mut attempts = 0;
        let sent =
            self.send_with_retries(action, request, probe, &mut attempts).instrument(span.clone()).await;
        span::record_attempts(&span, attempts);
        let body = sent.inspect_err(|error| span::record_failure(&span, error.kind()))?;
        if let Accepted::Response(response) = &body.response {
            span::record_status(&span, response.status().as_u16());
        }
        Ok(BodyStream { span, ..body })
    }

    async fn send_with_retries(
        &self,
        action: Action,
        request: Request<Vec<u8>>,
        probe: Option<Request<Vec<u8>>>,
        attempts: &mut u32,
    ) -> Result<BodyStream> {
        if let Some(time) = self.limit.as_ref().map(|limit| limit.reserve()).filter(|time| !time.is_zero()) {
            span::wait("wait for the rate limit", time).await;
        }
        let deadline = Instant::now() + self.timeout;
        let request = request.map(Bytes::from);
        let probe = probe.map(|probe| probe.map(Bytes::from));
        let mut renewed = false;
        let response = loop {
            *attempts += 1;
            let credentials =
                self.connection.renewable().map(|transport| (transport, transport.generation()));
            let outcome = match &probe {
                Some(probe) => self.attempt_watch(&action, request.clone(), probe.clone(), deadline).await,
                None => self.attempt(&action, request.clone(), deadline).await.map(Accepted::Response),
            };
            let error = match outcome {
                Ok(response) => break response,
                Err(error) => error,
            };
            // The server authenticates a request before it acts on it, so even a write is safe to send again.
            if refuses_credentials(error.kind()) && !renewed {
                renewed = true;
                let Some((transport, generation)) = credentials else { return Err(error) };
                let renewal = timeout_at(deadline, transport.renew(generation)).await;
                match renewal.unwrap_or_else(|_| Err("they did not come in time".to_owned())) {
                    Ok(true) if *attempts < MOST_ATTEMPTS => {}
                    Ok(_) => return Err(error),
                    Err(why) => return Err(error.with_advice(format!("cannot get new credentials: {why}"))),
                }
            } else {
                match retry_delay(action.verb, &error, *attempts) {
                    Some(delay) if Instant::now() + delay < deadline => {
                        span::wait("wait to retry", delay).await
                    }
                    _ => return Err(error),
                }
            }
        };
        let warnings = match &response {
            Accepted::Response(response) => warning::read(response.headers(), action.writes_a_secret()),
            Accepted::Held(_) => Vec::new(),
        };
        warnings.iter().for_each(|text| self.warnings.once(action.resource.as_ref(), text));
        Ok(BodyStream {
            response,
            action,
            deadline,
            allowed: self.timeout,
            warnings,
            unread: Bytes::new(),
            span: Span::none(),
        })
    }

    /// Some proxies hold a watch's headers until its first event, so a quiet watch looks like a lost request. If the
    /// headers are late, this sends `probe`, which is the same watch with a timeout of one second. The proxy releases
    /// the probe's headers when it ends, and they tell whether the server accepts the real watch.
    async fn attempt_watch(
        &self,
        action: &Action,
        request: Request<Bytes>,
        probe: Request<Bytes>,
        deadline: Instant,
    ) -> Result<Accepted> {
        let mut headers = Box::pin({
            let rest = self.clone();
            let action = action.clone();
            async move { rest.attempt(&action, request, Instant::now() + LONGEST_TIMEOUT).await }
        });
        let probed = async {
            sleep(PROBE_AFTER.min(self.timeout / 4)).await;
            self.attempt(action, probe, deadline.max(Instant::now() + SHORTEST_PROBE)).await
        };
        tokio::select! {
            biased;
            response = &mut headers => response.map(Accepted::Response),
            probed = probed => probed.map(|_| Accepted::Held(headers)),
        }
    }

    /// Sends a request once, and returns as soon as the headers of a successful response have arrived.
    async fn attempt(
        &self,
        action: &Action,
        mut request: Request<Bytes>,
        deadline: Instant,
    ) -> Result<Response<ResponseBody>> {
        if let Some(headers) = &self.impersonation {
            request.headers_mut().extend(HeaderMap::clone(headers));
        }
        let started = Instant::now();
        let uri = request.uri().clone();
        let mut code = None;
        let exchange = async {
            let response = self
                .connection
                .send(request.map(Body::from))
                .await
                .map_err(|error| connection_error(&error))?;
            code = Some(response.status().as_u16());
            let is_accepted =
                response.status().is_success() || response.status() == StatusCode::SWITCHING_PROTOCOLS;
            if is_accepted { Ok(response) } else { Err(error_of(action, response).await) }
        };
        let outcome = timeout_at(deadline, exchange).await.unwrap_or(Err(ErrorKind::TimedOut(self.timeout)));
        if let Some(observer) = &self.requests {
            observer.requested(action.verb, action.resource.as_ref(), code, started.elapsed());
            if let Some(resource) = &action.resource {
                let key = action.key.as_ref();
                observer.exchanged(&Exchange { verb: action.verb, resource, key, code, uri: &uri });
            }
        }
        outcome.map_err(|kind| match &action.resource {
            // If the impersonated user was denied, the program's own roles are not at fault.
            Some(resource) if self.impersonation.is_none() => action
                .fail(kind)
                .with_rbac_advice(|text| advice::declare(text, resource, self.home.as_deref())),
            _ => action.fail(kind),
        })
    }
}

/// How long to wait before a retry, or `None` for no retry. After a 429 the server has not acted on the request. After
/// a 503 or 504 it may have, so only gets and lists are retried.
fn retry_delay(verb: Verb, error: &Error, attempt: u32) -> Option<Duration> {
    let repeatable = match error.status()?.code {
        // A disruption budget may block an eviction for hours.
        429 => error.status().and_then(blocking_budget).is_none(),
        503 | 504 => !verb.is_write() && verb != Verb::Watch,
        _ => false,
    };
    let backoff = doubled(Duration::from_millis(100), attempt).mul_f64(1.0 + fastrand::f64() / 2.0);
    (repeatable && attempt < MOST_ATTEMPTS).then(|| error.retry_after().unwrap_or_default() + backoff)
}
