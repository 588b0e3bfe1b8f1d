//! Carries one request to the server and its response back, through the faults that hit it.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use futures::stream;
use http::{HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Fault, ProxiedRequest, opaque::Disguise, rules::OpenRequest, server::Shared};

/// Well above the 3 MB that the API server accepts, so that its own refusal gets through.
const REQUEST_LIMIT: usize = 64 << 20;
/// How many pieces of a response may wait behind a delay or a stall before the server is made to wait.
const BACKLOG: usize = 16_384;

/// Any failure drops the client's connection.
pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Body = UnsyncBoxBody<Bytes, Failure>;
/// A piece of a response, or its end, and when the server sent it.
type Piece = (Instant, Option<Result<Bytes, Failure>>);

pub(super) struct Forwarder {
    pub(super) shared: Arc<Shared>,
    pub(super) upstream: kube::Client,
    pub(super) disguise: Disguise,
}

impl Forwarder {
    pub(super) async fn exchange(
        self: Arc<Self>,
        request: Request<Incoming>,
        connection: CancellationToken,
    ) -> Result<Response<Body>, Failure> {
        let (mut head, body) = request.into_parts();
        let token = head.headers.remove(header::AUTHORIZATION);
        if !token.is_some_and(|token| self.shared.authorizes(token.as_bytes())) {
            return status(401, "the fault proxy's token is missing or wrong", None);
        }
        let mut body = Limited::new(body, REQUEST_LIMIT).collect().await?.to_bytes();
        let request = ProxiedRequest {
            method: head.method.clone(),
            path: head.uri.path().to_owned(),
            query: head.uri.query().unwrap_or_default().to_owned(),
            user_agent: head
                .headers
                .get(header::USER_AGENT)
                .map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned()),
            is_metadata_only: head.headers.get(header::ACCEPT).is_some_and(|types| {
                types.to_str().is_ok_and(|types| types.contains("as=PartialObjectMetadata"))
            }),
            at: Instant::now(),
        };
        self.shared.history.lock().record(request.clone());
        let open = self.shared.rules.admit(request, connection);

        let mut replacement = None;
        let mut holds_headers = false;
        for rule in open.rules() {
            match rule.fault() {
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
                Fault::Stall => rule.removed().await,
                Fault::Status { code, retry_after } => return status(code, INJECTED, retry_after),
                Fault::StatusAfterForwarding { code } => replacement = Some(code),
            }
        }
        unstalled(&open).await;

        let opaque = self.shared.opaque_versions.load(Ordering::SeqCst);
        // Only the path and the query are taken from the client: the upstream's host is not its to choose.
        let mut target =
            Bytes::from(head.uri.path_and_query().map_or("/", |target| target.as_str()).to_owned());
        if opaque {
            (target, body) = (self.disguise.reveal(&target), self.disguise.reveal(&body));
            head.headers.remove(header::ACCEPT_ENCODING);
        }
        head.uri = Uri::from_maybe_shared(target)?;
        head.headers.remove(header::HOST);
        remove_framing(&mut head.headers);
        let (mut head, body) = self.upstream.send(Request::from_parts(head, body.into())).await?.into_parts();
        unstalled(&open).await;

        if let Some(code) = replacement {
            return status(code, INJECTED, None);
        }
        remove_framing(&mut head.headers);
        let (pieces, mut backlog) = mpsc::channel(BACKLOG);
        let reader = AbortOnDropHandle::new(tokio::spawn(self.read(body, opaque, pieces)));
        let first = if holds_headers { backlog.recv().await } else { None };
        let frames =
            stream::unfold((first, backlog, open, reader), |(first, mut backlog, open, reader)| async {
                let (sent, piece) = match first {
                    Some(first) => first,
                    None => backlog.recv().await?,
                };
                due(&open, sent).await;
                Some((piece?.map(Frame::data), (None, backlog, open, reader)))
            });
        Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
    }

    /// Reads ahead of the client, so that each piece is timed from when the server sent it.
    async fn read(self: Arc<Self>, mut body: kube::client::Body, opaque: bool, pieces: mpsc::Sender<Piece>) {
        let send = async |piece| drop(pieces.send((Instant::now(), piece)).await);
        let mut unfinished_line = BytesMut::new();
        while let Some(frame) = body.frame().await {
            let data = match frame {
                Ok(frame) => frame.into_data().unwrap_or_default(),
                Err(error) => return send(Some(Err(error.into()))).await,
            };
            if !opaque {
                send(Some(Ok(data))).await;
                continue;
            }
            // A version may be split between pieces, but never between lines.
            unfinished_line.extend_from_slice(&data);
            if let Some(after) = data.iter().rev().position(|&byte| byte == b'\n') {
                let lines = unfinished_line.split_to(unfinished_line.len() - after);
                send(Some(Ok(self.disguise.hide(&lines)))).await;
            }
        }
        if !unfinished_line.is_empty() {
            send(Some(Ok(self.disguise.hide(&unfinished_line)))).await;
        }
        send(None).await;
    }
}

const INJECTED: &str = "injected by the fault proxy";
const JSON: &str = "application/json";

fn accepts_plain_json(accept: &HeaderValue) -> bool {
    accept.to_str().unwrap_or_default().split(',').any(|choice| matches!(choice.trim(), JSON | "*/*"))
}

/// Waits until a piece that the server sent at `sent` may be delivered.
async fn due(open: &OpenRequest, sent: Instant) {
    for rule in open.rules() {
        if let Fault::DelayEvents(delay) = rule.fault() {
            let _ = tokio::time::timeout(delay.saturating_sub(sent.elapsed()), rule.removed()).await;
        }
    }
    unstalled(open).await;
}

async fn unstalled(open: &OpenRequest) {
    while let Some(rule) =
        open.rules().into_iter().find(|rule| rule.fault() == Fault::Stall && !rule.is_removed())
    {
        rule.removed().await;
    }
}

/// These describe one connection, and hyper writes its own.
pub(crate) fn remove_framing(headers: &mut http::HeaderMap) {
    for name in [header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
        headers.remove(name);
    }
}

pub(crate) fn status(
    code: u16,
    message: &str,
    retry_after: Option<Duration>,
) -> Result<Response<Body>, Failure> {
    let reason = match code {
        400 => "BadRequest",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "NotFound",
        405 => "MethodNotAllowed",
        406 => "NotAcceptable",
        409 => "Conflict",
        410 => "Expired",
        413 => "RequestEntityTooLarge",
        422 => "Invalid",
        429 => "TooManyRequests",
        500 => "InternalError",
        503 => "ServiceUnavailable",
        504 => "Timeout",
        _ => "",
    };
    let mut body = json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {},
        "status": "Failure", "code": code, "reason": reason, "message": message,
    });
    let mut response =
        Response::builder().status(StatusCode::from_u16(code)?).header(header::CONTENT_TYPE, JSON);
    if let Some(wait) = retry_after {
        let seconds = wait.as_secs().saturating_add(u64::from(wait.subsec_nanos() > 0));
        body["details"] = json!({ "retryAfterSeconds": seconds });
        response = response.header(header::RETRY_AFTER, seconds);
    }
    Ok(response.body(Full::from(body.to_string()).map_err(Failure::from).boxed_unsync())?)
}
