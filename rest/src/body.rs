//! [`BodyStream`], which reads the body of a successful response chunk by chunk, with a deadline.

use std::{fmt, pin::Pin, time::Duration};

use bytes::Bytes;
use http::Response;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use crate::{
    Error, ErrorKind, RawObject, Result,
    action::Action,
    span,
    transport::{Pinged, ResponseBody, connection_error},
};

/// Longer timeouts are cut to this, so that adding one to an `Instant` cannot overflow.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(86_400);
const LONGEST_LINE: usize = 1 << 20;

/// A request that the server has accepted.
pub(crate) enum Accepted {
    Response(Response<ResponseBody>),
    /// A watch whose response headers a proxy is holding back.
    Held(Pin<Box<dyn Future<Output = Result<Response<ResponseBody>>> + Send>>),
}

/// The body of a list, a watch or a log, as it arrives.
pub struct BodyStream {
    pub(crate) response: Accepted,
    pub(crate) action: Action,
    pub(crate) deadline: Instant,
    pub(crate) allowed: Duration,
    pub(crate) warnings: Vec<String>,
    /// What [`line`](Self::line) has left of the last chunk.
    pub(crate) unread: Bytes,
    /// The request's span, which lasts until the body is dropped.
    pub(crate) span: tracing::Span,
}

impl BodyStream {
    /// Gives the rest of the body `allowed` from now to arrive.
    pub fn allow(&mut self, allowed: Duration) {
        self.allowed = allowed.min(LONGEST_TIMEOUT);
        self.deadline = Instant::now() + self.allowed;
    }

    /// Whether this is a watch whose headers are still held back, as some proxies do until its first event.
    pub fn is_held(&self) -> bool {
        matches!(self.response, Accepted::Held(_))
    }

    /// Whether HTTP/2 pings reach the API server, so that the body fails within 30 s if its connection dies.
    pub fn is_pinged(&self) -> bool {
        matches!(&self.response, Accepted::Response(response) if response.extensions().get::<Pinged>().is_some())
    }

    /// The next chunk, or `None` at the end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let chunk = timeout_at(self.deadline, self.next_chunk()).await;
        chunk.unwrap_or_else(|_| Err(self.fail(ErrorKind::TimedOut(self.allowed))))
    }

    /// The next line of text, without its line break, or `None` at the end. A line over 1 MiB comes in pieces, and bytes
    /// that are not UTF-8 become U+FFFD. Each wait for more of the body may take as long as is [allowed](Self::allow).
    pub async fn line(&mut self) -> Result<Option<String>> {
        let mut line = Vec::new();
        while !line.ends_with(b"\n") && line.len() < LONGEST_LINE + 4 {
            match self.unread.first() {
                None => {
                    self.allow(self.allowed);
                    let Some(chunk) = self.chunk().await? else { break };
                    self.unread = chunk;
                }
                // A piece does not end inside a character, or just before the line break.
                Some(next) if line.len() >= LONGEST_LINE && !matches!(next, 0x80..0xC0 | b'\r' | b'\n') => {
                    break;
                }
                Some(_) => {
                    let room = LONGEST_LINE.saturating_sub(line.len()).clamp(1, self.unread.len());
                    let end =
                        self.unread[..room].iter().position(|byte| *byte == b'\n').map_or(room, |at| at + 1);
                    line.extend_from_slice(&self.unread.split_to(end));
                }
            }
        }
        Ok(String::from_utf8_lossy(&line).lines().next().map(String::from))
    }

    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            match &mut self.response {
                Accepted::Held(headers) => {
                    let arrived = headers.await;
                    // A finished future must not be polled again, even if it has failed.
                    self.response = Accepted::Response(Response::new(ResponseBody::default()));
                    self.response = Accepted::Response(arrived?);
                }
                Accepted::Response(response) => {
                    let Some(frame) = response.body_mut().frame().await else { return Ok(None) };
                    if let Ok(data) = frame.map_err(|error| self.fail(connection_error(&error)))?.into_data()
                    {
                        return Ok(Some(data));
                    }
                }
            }
        }
    }

    pub(crate) async fn collect(mut self) -> Result<RawObject> {
        let mut chunks = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            chunks.push(chunk);
        }
        Ok(RawObject::with_warnings(chunks.concat().into(), self.warnings))
    }

    /// Makes an error that names this request.
    pub fn fail(&self, kind: ErrorKind) -> Error {
        span::record_failure(&self.span, &kind);
        self.action.fail(kind)
    }
}

impl fmt::Debug for BodyStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyStream").field("action", &self.action).finish_non_exhaustive()
    }
}
