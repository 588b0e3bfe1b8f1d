//! The body of an answer, read against a deadline.

use std::{fmt, future::Future, pin::Pin, time::Duration};

use bytes::Bytes;
use http::Response;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use crate::{
    Error, ErrorKind, RawObject, Result,
    connection::{Incoming, Pinged},
    transport::{Action, LONGEST_TIMEOUT, connection},
};

/// A request that the server has accepted.
pub(crate) enum Answer {
    Begun(Response<Incoming>),
    /// A watch whose headers something on the way holds back.
    Held(Pin<Box<dyn Future<Output = Result<Response<Incoming>>> + Send>>),
}

/// The body of a list or a watch, as it arrives.
pub struct BodyStream {
    pub(crate) answer: Answer,
    pub(crate) action: Action,
    pub(crate) deadline: Instant,
    pub(crate) allowed: Duration,
    pub(crate) warnings: Vec<String>,
}

impl BodyStream {
    /// Gives the rest of the body `allowed` from now to arrive.
    pub fn allow(&mut self, allowed: Duration) {
        self.allowed = allowed.min(LONGEST_TIMEOUT);
        self.deadline = Instant::now() + self.allowed;
    }

    /// Whether this is a watch whose headers are still held back, as some proxies do until its first event.
    pub fn is_held(&self) -> bool {
        matches!(self.answer, Answer::Held(_))
    }

    /// Whether pings reach the server, so that the body fails within 30 s if its connection goes silent.
    pub fn is_pinged(&self) -> bool {
        matches!(&self.answer, Answer::Begun(answer) if answer.extensions().get::<Pinged>().is_some())
    }

    /// The next piece, or `None` at the end. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let piece = timeout_at(self.deadline, self.next_piece()).await;
        piece.unwrap_or_else(|_| Err(self.fail(ErrorKind::TimedOut(self.allowed))))
    }

    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        loop {
            match &mut self.answer {
                Answer::Held(headers) => {
                    let arrived = headers.await;
                    // A future that has ended must not be polled again.
                    self.answer = Answer::Begun(Response::new(Incoming::default()));
                    self.answer = Answer::Begun(arrived?);
                }
                Answer::Begun(answer) => {
                    let Some(frame) = answer.body_mut().frame().await else { return Ok(None) };
                    if let Ok(data) = frame.map_err(|error| self.fail(connection(&error)))?.into_data() {
                        return Ok(Some(data));
                    }
                }
            }
        }
    }

    pub(crate) async fn collect(self) -> Result<RawObject> {
        let Self { answer, action, deadline, allowed, warnings } = self;
        let whole = async {
            let answer = match answer {
                Answer::Begun(answer) => answer,
                Answer::Held(headers) => headers.await?,
            };
            let body = answer.into_body().collect().await;
            body.map(|body| body.to_bytes()).map_err(|error| action.fail(connection(&error)))
        };
        let bytes =
            timeout_at(deadline, whole).await.map_err(|_| action.fail(ErrorKind::TimedOut(allowed)))??;
        Ok(RawObject::answer(bytes, warnings))
    }

    /// An error about this request.
    pub fn fail(&self, kind: ErrorKind) -> Error {
        self.action.fail(kind)
    }
}

impl fmt::Debug for BodyStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyStream").field("action", &self.action).finish_non_exhaustive()
    }
}
