//! Serves reviews over TLS and HTTP/1.1.
//!
//! The API server does not repeat a review whose connection broke, so a connection that it may use is not closed under
//! it: an answer says that it is the last, and idle ones outlast the server's own 90 s.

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
use remuda_operator::__private::{Connections, Limits};
use remuda_rest::Rest;
use rustls::{ServerConfig, server::ResolvesServerCert};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Webhooks,
    admission::{self, Hook},
    certificates::provider,
    conversion::{self, Conversions},
    metrics::{Metrics, Outcome, Series},
    registration::CONVERT,
};

const LIMITS: Limits =
    Limits { connections: 2048, headers: Duration::from_secs(120), lifetime: Duration::from_secs(900) };
/// From this age a connection's next answer is its last. It then ends, by that or by idling, within its lifetime.
const RETIREMENT: Duration = Duration::from_secs(600);
const HANDSHAKE: Duration = Duration::from_secs(10);
/// The longest that the API server waits for a webhook.
const LONGEST_REVIEW: Duration = Duration::from_secs(30);
const LONGEST_BODY: usize = 64 << 20;
/// Bodies beyond this size share [`LONGEST_BODY`] bytes, and wait for their turn. Each connection can hold a smaller
/// one, which makes as much again.
const LARGE_BODY: usize = LONGEST_BODY / LIMITS.connections;
/// A review takes up to about this many times the size of its body.
const MEMORY_FACTOR: usize = 10;

/// An answer, which counts against the limit on all bodies until the client has taken it.
struct Answer {
    json: Vec<u8>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

enum Route {
    Admit(Arc<Hook>),
    Convert(Conversions),
}

pub(crate) struct Routes {
    by_name: HashMap<String, (Route, Series)>,
    /// A permit for each byte.
    large_bodies: Arc<Semaphore>,
    /// Set at shutdown, so that the API server opens its next connection to another replica.
    pub is_leaving: AtomicBool,
}

impl Routes {
    pub fn new(webhooks: &Webhooks, metrics: &Metrics, rest: &Rest) -> Self {
        let hooks = webhooks.all_hooks(Some(rest));
        let mut routes: Vec<_> = hooks.iter().map(|hook| (&*hook.name, Route::Admit(hook.clone()))).collect();
        if !webhooks.conversions.crds().is_empty() {
            routes.push((CONVERT, Route::Convert(webhooks.conversions.clone())));
        }
        Self {
            by_name: routes
                .into_iter()
                .map(|(name, route)| (name.to_owned(), (route, metrics.series(name))))
                .collect(),
            large_bodies: Arc::new(Semaphore::new(LONGEST_BODY)),
            is_leaving: AtomicBool::new(false),
        }
    }

    async fn respond(&self, request: Request, connected: Instant) -> Response {
        // The API server keeps connections for each webhook, so its next one may reach a replica that has this one.
        let is_elsewhere = !self.by_name.contains_key(webhook_of(request.uri()));
        let mut response = match self.answer(request).await {
            Ok(answer) => {
                let json = Bytes::from_owner(answer);
                ([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))], Body::from(json))
                    .into_response()
            }
            Err(status) => status.into_response(),
        };
        if is_elsewhere || self.is_leaving.load(Ordering::Relaxed) || connected.elapsed() > RETIREMENT {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn answer(&self, request: Request) -> Result<Answer, StatusCode> {
        let started = Instant::now();
        let (head, body) = request.into_parts();
        let name = webhook_of(&head.uri);
        let found = self.by_name.get(name);
        if found.is_none() && !is_admission(name) {
            return Err(StatusCode::NOT_FOUND);
        }
        if head.method != Method::POST {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        let (body, permit) =
            timeout(LONGEST_REVIEW, self.read(body)).await.or(Err(StatusCode::REQUEST_TIMEOUT))??;
        let Some((route, series)) = found else {
            return self.hold(admission::review::answer_for_another_release(&body), permit);
        };
        let answer = match route {
            Route::Admit(hook) => {
                let patience = patience(&head.uri).saturating_sub(started.elapsed());
                admission::review::answer(hook, &body, patience).await
            }
            Route::Convert(conversions) => conversion::review::answer(conversions, &body),
        };
        series.count(answer.as_ref().map_or(Outcome::Failed, |(_, outcome)| *outcome), started.elapsed());
        self.hold(answer.map(|(json, _)| json), permit)
    }

    /// An answer that is larger than its review has allowed for needs a permit of its own.
    fn hold(
        &self,
        json: Option<Vec<u8>>,
        mut permit: Option<OwnedSemaphorePermit>,
    ) -> Result<Answer, StatusCode> {
        let json = json.ok_or(StatusCode::BAD_REQUEST)?;
        let needed = json.len() / MEMORY_FACTOR;
        if needed > permit.as_ref().map_or(LARGE_BODY, OwnedSemaphorePermit::num_permits) {
            let larger = self.large_bodies.clone().try_acquire_many_owned(needed as u32);
            permit = Some(larger.or(Err(StatusCode::SERVICE_UNAVAILABLE))?);
        }
        Ok(Answer { json, _permit: permit })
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

/// An endpoint's URL may have a path of its own.
fn webhook_of(uri: &Uri) -> &str {
    uri.path().rsplit('/').next().unwrap_or_default()
}

/// Whether some release may have a webhook of this name.
fn is_admission(name: &str) -> bool {
    name.split('.').count() > 3 && matches!(name.split(['.', '-']).next(), Some("default" | "validate"))
}

/// How long the API server says that it waits.
fn patience(uri: &Uri) -> Duration {
    let seconds =
        uri.query().and_then(|query| query.strip_prefix("timeout=")?.strip_suffix('s')?.parse().ok());
    seconds.map_or(LONGEST_REVIEW, Duration::from_secs)
}

pub(crate) fn acceptor(certificate: Arc<dyn ResolvesServerCert>) -> Result<TlsAcceptor, Error> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Certificate(error.to_string()))?
        .with_no_client_auth()
        .with_cert_resolver(certificate);
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    // The API server resumes no session.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// Serves until `stop`, and then answers the requests that have arrived.
pub(crate) async fn serve(
    listener: TcpListener,
    acceptor: TlsAcceptor,
    routes: Arc<Routes>,
    stop: CancellationToken,
) {
    let open = move |stream: TcpStream| async move {
        stream.set_nodelay(true).ok()?;
        let handshake = timeout(HANDSHAKE, acceptor.accept(stream)).await.ok()?;
        let stream =
            handshake.inspect_err(|error| tracing::debug!("a TLS handshake failed: {error}")).ok()?;
        let connected = Instant::now();
        let respond = move |request: Request| async move { routes.respond(request, connected).await };
        Some((stream, Router::new().fallback(respond).with_state(())))
    };
    let mut connections = Connections::new(LIMITS);
    stop.run_until_cancelled(connections.serve(listener, open)).await;
    drop(timeout(LONGEST_REVIEW, connections.drain()).await);
}
