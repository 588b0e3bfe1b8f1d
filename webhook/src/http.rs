//! The HTTPS server that receives the API server's reviews, routes each to its webhook, and bounds their memory.
//!
//! The API server does not retry a review whose connection broke. So this server never closes a connection that may be
//! in use: it sends `Connection: close` with a response, and keeps idle connections for longer than the API server's 90
//! s.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Router,
    body::{Body, HttpBody, to_bytes},
    extract::Request,
    http::{HeaderValue, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use remuda_operator::__private::{Connections, Limits, handshake};
use remuda_rest::Rest;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    Webhooks,
    admission::{self, AdmissionHook},
    conversion::{self, Conversions},
    metrics::{Metrics, Outcome, Series},
    registration::CONVERT,
};

const LIMITS: Limits =
    Limits { connections: 2048, headers: Duration::from_secs(120), lifetime: Duration::from_secs(900) };
/// A connection of this age is closed with its next response. So it ends, by that or by idling, before `LIMITS` cuts it
/// off.
const CLOSE_AFTER: Duration = Duration::from_secs(600);
/// The longest that the API server waits for a webhook.
const LONGEST_REVIEW: Duration = Duration::from_secs(30);
const LONGEST_BODY: usize = 64 << 20;
/// Larger bodies share a budget of [`LONGEST_BODY`] bytes, and wait until there is room. Smaller ones need no permit:
/// with one on every connection, they add up to the same amount.
const LARGE_BODY: usize = LONGEST_BODY / LIMITS.connections;
/// Handling a review takes up to about this many times the size of its body in memory.
const MEMORY_FACTOR: usize = 10;

/// A response body, which counts against the budget for large bodies until the client has read it.
struct ResponseBody {
    json: Vec<u8>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for ResponseBody {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

enum Route {
    Admit(Arc<AdmissionHook>),
    Convert(Conversions),
}

pub(crate) struct Routes {
    by_name: HashMap<String, (Route, Series)>,
    /// The budget for large bodies, with one permit for each byte.
    large_bodies: Arc<Semaphore>,
    /// Set at shutdown, so that the API server opens its next connection to another replica.
    pub is_shutting_down: AtomicBool,
}

impl Routes {
    pub fn new(webhooks: &Webhooks, metrics: &Metrics, rest: &Rest) -> Self {
        let mut by_name = HashMap::new();
        let mut add = |name: &str, route| by_name.insert(name.to_owned(), (route, metrics.series(name)));
        for hook in webhooks.all_hooks(Some(rest)) {
            add(&hook.name, Route::Admit(hook.clone()));
        }
        if !webhooks.conversions.crds().is_empty() {
            add(CONVERT, Route::Convert(webhooks.conversions.clone()));
        }
        Self {
            by_name,
            large_bodies: Arc::new(Semaphore::new(LONGEST_BODY)),
            is_shutting_down: AtomicBool::new(false),
        }
    }

    async fn respond(&self, request: Request, connected: Instant) -> Response {
        // Only another release has this webhook. Closing the connection lets the API server's next call reach that
        // release.
        let is_unknown = !self.by_name.contains_key(webhook_of(request.uri()));
        let mut response = match self.handle(request).await {
            Ok(response) => {
                let json = Bytes::from_owner(response);
                ([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))], Body::from(json))
                    .into_response()
            }
            Err(status) => status.into_response(),
        };
        if is_unknown || self.is_shutting_down.load(Ordering::Relaxed) || connected.elapsed() > CLOSE_AFTER {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn handle(&self, request: Request) -> Result<ResponseBody, StatusCode> {
        let started = Instant::now();
        let (head, body) = request.into_parts();
        let name = webhook_of(&head.uri);
        let found = self.by_name.get(name);
        if found.is_none() && !is_admission_name(name) {
            return Err(StatusCode::NOT_FOUND);
        }
        if head.method != Method::POST {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        let (body, permit) =
            timeout(LONGEST_REVIEW, self.read(body)).await.or(Err(StatusCode::REQUEST_TIMEOUT))??;
        let Some((route, series)) = found else {
            return self.with_permit(admission::review::admit_unknown_webhook(&body), permit);
        };
        let response = match route {
            Route::Admit(hook) => {
                let server_timeout = server_timeout(&head.uri).saturating_sub(started.elapsed());
                admission::review::respond(hook, &body, server_timeout).await
            }
            Route::Convert(conversions) => conversion::review::respond(conversions, &body),
        };
        series.count(response.as_ref().map_or(Outcome::Failed, |(_, outcome)| *outcome), started.elapsed());
        self.with_permit(response.map(|(json, _)| json), permit)
    }

    /// Attaches the request's permit to the response. A response that outgrows that permit needs a larger one.
    fn with_permit(
        &self,
        json: Option<Vec<u8>>,
        mut permit: Option<OwnedSemaphorePermit>,
    ) -> Result<ResponseBody, StatusCode> {
        let json = json.ok_or(StatusCode::BAD_REQUEST)?;
        let needed = json.len() / MEMORY_FACTOR;
        if needed > permit.as_ref().map_or(LARGE_BODY, OwnedSemaphorePermit::num_permits) {
            let larger = self.large_bodies.clone().try_acquire_many_owned(needed as u32);
            permit = Some(larger.or(Err(StatusCode::SERVICE_UNAVAILABLE))?);
        }
        Ok(ResponseBody { json, _permit: permit })
    }

    async fn read(&self, body: Body) -> Result<(Bytes, Option<OwnedSemaphorePermit>), StatusCode> {
        let permit = match body.size_hint().exact().unwrap_or(LONGEST_BODY as u64) {
            size if size <= LARGE_BODY as u64 => None,
            size if size > LONGEST_BODY as u64 => return Err(StatusCode::PAYLOAD_TOO_LARGE),
            size => self.large_bodies.clone().acquire_many_owned(size as u32).await.ok(),
        };
        Ok((to_bytes(body, LONGEST_BODY).await.or(Err(StatusCode::PAYLOAD_TOO_LARGE))?, permit))
    }
}

/// The webhook's name is the last segment of the path, since an endpoint's URL may have a path of its own.
fn webhook_of(uri: &Uri) -> &str {
    uri.path().rsplit('/').next().unwrap_or_default()
}

/// Whether the name has the form of an admission webhook's, so that another release may have registered it.
fn is_admission_name(name: &str) -> bool {
    name.split('.').count() > 3 && matches!(name.split(['.', '-']).next(), Some("default" | "validate"))
}

/// The API server's timeout, which it sends in the query.
fn server_timeout(uri: &Uri) -> Duration {
    let seconds =
        uri.query().and_then(|query| query.strip_prefix("timeout=")?.strip_suffix('s')?.parse().ok());
    seconds.map_or(LONGEST_REVIEW, Duration::from_secs)
}

/// Serves until `stop`, and then answers the requests that have arrived. If the server `requires_certificate`, a caller
/// that `acceptor` lets in without one may only ask for conversions.
pub(crate) async fn serve(
    listener: TcpListener,
    acceptor: TlsAcceptor,
    requires_certificate: bool,
    routes: Arc<Routes>,
    stop: CancellationToken,
) {
    let open = move |stream: TcpStream| async move {
        let stream = handshake(acceptor, stream).await?;
        let connected = Instant::now();
        let only_converts = requires_certificate && stream.get_ref().1.peer_certificates().is_none();
        let respond = move |request: Request| async move {
            if only_converts && webhook_of(request.uri()) != CONVERT {
                let text = "this webhook requires a client certificate, and the caller presented none";
                return (StatusCode::FORBIDDEN, text).into_response();
            }
            routes.respond(request, connected).await
        };
        Some((stream, Router::new().fallback(respond).with_state(())))
    };
    let mut connections = Connections::new(LIMITS);
    stop.run_until_cancelled(connections.serve(listener, open)).await;
    drop(timeout(LONGEST_REVIEW, connections.drain()).await);
}
