//! The fault proxy's request handler: forwards each request to the API server and streams the response back, applying
//! the faults of the rules that match.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use futures::stream;
use http::{HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{net::TcpStream, sync::mpsc};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Fault, ProxiedRequest,
    history::History,
    opaque,
    rules::{OpenRequest, Rules},
};
use crate::error::BoxError;

/// Well above the 3 MB that the API server accepts, so that the client sees the API server's own refusal.
const REQUEST_LIMIT: usize = 64 << 20;
/// How many chunks of a response may wait behind a delay or a stall before the proxy stops reading from the server.
const BACKLOG: usize = 16_384;

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;
/// A response, or an error that drops the client's connection.
pub(crate) type Reply = Result<Response<Body>, BoxError>;
/// When the server sent a chunk of a response, and the chunk. `None` marks the end of the response.
type Chunk = (Instant, Option<Result<Bytes, BoxError>>);

/// The state that the proxy's thread shares with the [`FaultProxy`](super::FaultProxy) that controls it.
pub(super) struct Forwarder {
    pub upstream: kube::Client,
    pub tls: TlsAcceptor,
    /// The SHA-256 digest of the right `Authorization` header. The time to compare digests reveals nothing of the token.
    pub authorization: [u8; 32],
    pub rules: Mutex<Rules>,
    pub history: Mutex<History>,
    pub is_opaque: AtomicBool,
}

impl Forwarder {
    /// Serves one client connection, until it ends or a rule cuts it.
    pub(super) async fn serve(self: Arc<Self>, stream: TcpStream) -> Result<(), BoxError> {
        stream.set_nodelay(true)?;
        let stream = TokioIo::new(self.tls.accept(stream).await?);
        let cut = CancellationToken::new();
        let service = service_fn(|request| self.clone().exchange(request, cut.clone()));
        tokio::select! {
            biased;
            () = cut.cancelled() => Ok(()),
            ended = http1::Builder::new().serve_connection(stream, service) => Ok(ended?),
        }
    }

    async fn exchange(self: Arc<Self>, request: Request<Incoming>, connection: CancellationToken) -> Reply {
        let (mut head, body) = request.into_parts();
        let token = head.headers.remove(header::AUTHORIZATION);
        if token.is_none_or(|token| Sha256::digest(token.as_bytes())[..] != self.authorization) {
            return status(401, "the fault proxy's token is missing or wrong", None);
        }
        let mut body = Limited::new(body, REQUEST_LIMIT).collect().await?.to_bytes();
        let header = |name| head.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let request = ProxiedRequest {
            method: head.method.clone(),
            path: head.uri.path().to_owned(),
            query: head.uri.query().unwrap_or_default().to_owned(),
            user_agent: header(header::USER_AGENT).map(String::from),
            is_metadata_only: header(header::ACCEPT)
                .is_some_and(|it| it.contains("as=PartialObjectMetadata")),
            at: Instant::now(),
        };
        self.history.lock().record(request.clone());
        let open = self.rules.lock().admit(request, connection);

        let mut replacement = None;
        let mut holds_headers = false;
        for rule in open.rules() {
            match rule.fault {
                Fault::Delay(delay) => tokio::time::sleep(delay).await,
                Fault::DelayEvents(_) => {}
                Fault::HoldHeaders => holds_headers = true,
                Fault::PlainJsonOnly => {
                    let accept = head.headers.insert(header::ACCEPT, HeaderValue::from_static(JSON));
                    if !accept.as_ref().is_none_or(accepts_plain_json) {
                        return status(406, "only application/json is served", None);
                    }
                }
                Fault::Cut => return Err("cut by a rule".into()),
                Fault::Stall => rule.removed.cancelled().await,
                Fault::Status { code, retry_after } => return status(code, INJECTED, retry_after),
                Fault::StatusAfterForwarding { code } => replacement = Some(code),
            }
        }
        await_stalls(&open).await;

        let is_opaque = self.is_opaque.load(Ordering::SeqCst);
        // Only the path and the query are taken from the client, which must not choose the upstream host.
        let mut target =
            Bytes::from(head.uri.path_and_query().map_or("/", |target| target.as_str()).to_owned());
        if is_opaque {
            (target, body) = (opaque::reveal(&target), opaque::reveal(&body));
            head.headers.remove(header::ACCEPT_ENCODING);
        }
        head.uri = Uri::from_maybe_shared(target)?;
        head.headers.remove(header::HOST);
        remove_framing(&mut head.headers);
        let (mut head, body) = self.upstream.send(Request::from_parts(head, body.into())).await?.into_parts();
        await_stalls(&open).await;

        if let Some(code) = replacement {
            return status(code, INJECTED, None);
        }
        remove_framing(&mut head.headers);
        let (chunks, mut backlog) = mpsc::channel(BACKLOG);
        let reader = AbortOnDropHandle::new(tokio::spawn(read_ahead(body, is_opaque, chunks)));
        let first = if holds_headers { backlog.recv().await } else { None };
        let frames =
            stream::unfold((first, backlog, open, reader), |(first, mut backlog, open, reader)| async {
                let (sent, chunk) = match first {
                    Some(first) => first,
                    None => backlog.recv().await?,
                };
                await_delays(&open, sent).await;
                Some((chunk?.map(Frame::data), (None, backlog, open, reader)))
            });
        Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
    }
}

/// Reads the response ahead of the client, so that each chunk's delay counts from when the server sent it.
async fn read_ahead(mut body: kube::client::Body, is_opaque: bool, chunks: mpsc::Sender<Chunk>) {
    let send = async |chunk| drop(chunks.send((Instant::now(), chunk)).await);
    let mut unfinished_line = BytesMut::new();
    while let Some(frame) = body.frame().await {
        let data = match frame {
            Ok(frame) => frame.into_data().unwrap_or_default(),
            Err(error) => return send(Some(Err(error.into()))).await,
        };
        if !is_opaque {
            send(Some(Ok(data))).await;
            continue;
        }
        // A resource version may be split between chunks, but never between lines.
        unfinished_line.extend_from_slice(&data);
        if let Some(after) = data.iter().rev().position(|&byte| byte == b'\n') {
            let lines = unfinished_line.split_to(unfinished_line.len() - after);
            send(Some(Ok(opaque::hide(&lines)))).await;
        }
    }
    if !unfinished_line.is_empty() {
        send(Some(Ok(opaque::hide(&unfinished_line)))).await;
    }
    send(None).await;
}

const INJECTED: &str = "injected by the fault proxy";
const JSON: &str = "application/json";

fn accepts_plain_json(accept: &HeaderValue) -> bool {
    accept.to_str().unwrap_or_default().split(',').any(|choice| matches!(choice.trim(), JSON | "*/*"))
}

/// Waits until a chunk that the server sent at `sent` may be delivered.
async fn await_delays(open: &OpenRequest, sent: Instant) {
    for rule in open.rules() {
        if let Fault::DelayEvents(delay) = rule.fault {
            let _ =
                tokio::time::timeout(delay.saturating_sub(sent.elapsed()), rule.removed.cancelled()).await;
        }
    }
    await_stalls(open).await;
}

/// Waits until no `Stall` rule holds the request.
async fn await_stalls(open: &OpenRequest) {
    while let Some(rule) =
        open.rules().into_iter().find(|rule| rule.fault == Fault::Stall && !rule.removed.is_cancelled())
    {
        rule.removed.cancelled().await;
    }
}

/// Removes the headers that describe one connection. hyper writes its own.
pub(crate) fn remove_framing(headers: &mut http::HeaderMap) {
    for name in [header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
        headers.remove(name);
    }
}

/// A response with a Kubernetes `Status`, as the API server would send for this code.
pub(crate) fn status(code: u16, message: &str, retry_after: Option<Duration>) -> Reply {
    let status = StatusCode::from_u16(code)?;
    let reason: &str = match code {
        400 | 401 | 403..=406 | 409 | 429 | 503 => {
            &status.canonical_reason().unwrap_or_default().replace(' ', "")
        }
        410 => "Expired",
        413 => "RequestEntityTooLarge",
        422 => "Invalid",
        500 => "InternalError",
        504 => "Timeout",
        _ => "",
    };
    let mut body = json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {},
        "status": "Failure", "code": code, "reason": reason, "message": message,
    });
    let mut response = Response::builder().status(status).header(header::CONTENT_TYPE, JSON);
    if let Some(wait) = retry_after {
        let seconds = wait.as_secs().saturating_add(u64::from(wait.subsec_nanos() > 0));
        body["details"] = json!({ "retryAfterSeconds": seconds });
        response = response.header(header::RETRY_AFTER, seconds);
    }
    Ok(response.body(Full::from(body.to_string()).map_err(BoxError::from).boxed_unsync())?)
}
